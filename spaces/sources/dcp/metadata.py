"""The `.metadata` file: DCP's pickle, and after it a trailer that stock readers never reach.

    pickle | msgpack | length of the msgpack, u64 | CRC-32 of all before, u32 | b"tspaces\\n"

docs/reference/checkpoint-format.md describes the fields.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgpack

from spaces.job.environment import find_launch
from spaces.sources.checksums import crc32
from spaces.sources.dcp import fields, table
from spaces.sources.dcp.fields import Check, Listing, Place
from spaces.sources.dcp.stock_index import pickled_metadata
from spaces.sources.formats import DCP_INDEX, DCP_RANK_INDEX
from spaces.sources.paths import Path
from spaces.sources.pickles.machine import Machine, RefusedError
from spaces.storage.base import Location, OversizeError, damaged, unreadable
from spaces_core.documents import parse_msgpack
from spaces_core.errors import CheckpointError, LimitError, ProtocolError
from spaces_core.geometry.boxes import Shape
from spaces_core.threads.collector import without_collector

FORMAT = 2
# About twenty million chunks, or 1,200 for each of 16,000 ranks. S3 takes 5 GiB in one request.
MAX_BYTES = 4 << 30

_MAGIC = b"tspaces\n"
_END = struct.Struct(f"<QI{len(_MAGIC)}s")


class Index(NamedTuple):
    """What a save writes."""

    save_id: str
    entries: list[table.Entry]
    # One for each record of the entries, in order.
    checks: list[Check]
    paths: dict[str, Path]
    models: dict[str, Mapping[str, str]]

    def encode(self) -> bytes:
        own = {"checks": self.checks, "paths": self.paths, "models": self.models}
        trailer = msgpack.packb({"format": FORMAT, **own, "table": table.table_of(self.entries)})
        pickled = pickled_metadata(self.save_id, self.entries, self.paths)
        data: bytes = pickled + trailer + struct.pack("<Q", len(trailer))
        if len(data) + 4 + len(_MAGIC) > MAX_BYTES:
            raise OversizeError(
                f"The index of {len(self.checks):,} chunks would have {len(data):,} bytes, and no "
                f'load reads more than {MAX_BYTES:,}. Save with policy="majority", which writes '
                "fewer chunks."
            )
        return data + struct.pack("<I", crc32(data)) + _MAGIC


def is_ours(folder: Location) -> bool:
    return (folder / DCP_INDEX).read_bytes(MAX_BYTES).endswith(_MAGIC)


def data_files(folder: Location) -> set[str]:
    """The names of the files that the folder's index refers to."""
    return set(read_index(folder).files)


def read_index(folder: Location) -> Listing:
    try:
        return decode(folder / DCP_INDEX, (folder / DCP_INDEX).read_bytes(MAX_BYTES))
    except (FileNotFoundError, NotADirectoryError) as error:
        missing = error
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(folder / DCP_INDEX, error) from None
    names = sorted(filter(DCP_RANK_INDEX.fullmatch, folder.names()))
    if not names:
        raise CheckpointError(
            f"{folder} holds no checkpoint: {missing}. Pass the folder of a finished DCP save."
        )
    # As in stock DCP, a rank gets its own copy of what several ranks have saved.
    names.sort(key=f"__{_own_rank()}.metadata".__ne__)
    listings, room = [], MAX_BYTES
    for name in names:
        data = (folder / name).read_bytes(room)
        room -= len(data)
        listings.append(decode(folder / name, data))
    return _merged(listings)


def _own_rank() -> int:
    # A process that has not imported torch has no process group.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_initialized():
        return int(dist.get_rank())
    return find_launch().rank or 0


def _merged(listings: list[Listing]) -> Listing:
    """Join the ranks' indexes. Where several have the same key or chunk, the first one counts."""
    places: dict[tuple[str, Shape], Place] = {}
    merged = Listing({}, places, {}, {}, {})
    for more in listings:
        for key, (info, chunks) in more.entries.items():
            known, known_chunks = merged.entries.setdefault(key, (info, []))
            merged.paths.setdefault(key, more.paths[key])
            if known == info:
                known_chunks += (box for box in chunks if (key, box.offset) not in places)
        for chunk, place in more.places.items():
            if chunk not in places:
                places[chunk] = place._replace(check=None)
                end = place.offset + place.length
                merged.files[place.file] = max(merged.files.get(place.file, 0), end)
    return merged


def decode(path: object, data: bytes) -> Listing:
    """What an index lists. It raises only `CheckpointError`, whatever the bytes are."""
    try:
        return without_collector(lambda: _parse(path, data))
    except (CheckpointError, MemoryError):
        raise
    except LimitError as error:
        raise OversizeError(f"{path} is refused. {error}") from None
    except RefusedError as error:
        raise OversizeError(f"{path} is refused: {error}. Use another checkpoint.") from None
    except ProtocolError:
        raise damaged(path, "its trailer is not msgpack") from None
    except ValueError as error:
        raise damaged(path, str(error)[:400].rstrip(".")) from None
    except Exception as error:
        cause = f"it was cut short, or is not DCP's metadata ({repr(error)[:200]})"
        raise damaged(path, cause) from None


def _parse(path: object, data: bytes) -> Listing:
    end, trailer = _split(path, data)
    if trailer is not None and "table" in trailer:
        return table.listing_of(trailer)
    machine = Machine(data)
    metadata = machine.run()
    if machine.end != end:
        raise ValueError("it was cut short, or has other data in it")
    return fields.stored_part(fields.listing_of(machine, metadata, trailer))


def _split(path: object, data: bytes) -> tuple[int, Any]:
    """Where the pickle ends, and the trailer if there is one."""
    if not data.endswith(_MAGIC) or len(data) <= _END.size:
        return len(data), None
    length, crc, _ = _END.unpack(data[-_END.size :])
    if crc32(memoryview(data)[: -len(_MAGIC) - 4]) != crc:
        raise ValueError("its checksum does not match")
    end = len(data) - _END.size - length
    trailer = parse_msgpack(memoryview(data)[end : -_END.size], "Its trailer", most_values=length)
    if trailer["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format {trailer['format']}, and this release reads up to {FORMAT}. "
            "Upgrade tensor-spaces, or load it with torch.distributed.checkpoint."
        )
    return end, trailer

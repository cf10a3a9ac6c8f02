"""The `.metadata` file: DCP's pickle, and after it a trailer that stock readers never reach.

    pickle | msgpack | length of the msgpack, u64 | CRC-32 of all before, u32 | b"tspaces\\n"

docs/reference/checkpoint-format.md describes the fields.
"""

from __future__ import annotations

import io
import pickle
import re
import struct
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgpack
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import metadata as dcp

from spaces.job.environment import find_launch
from spaces.sources.checksums import crc32
from spaces.sources.paths import Path
from spaces.storage.base import Location, damaged, unreadable
from spaces_core.errors import CheckpointError

NAME = ".metadata"
# In a stock save with `use_collectives=False`, each rank writes such a file in place of NAME.
RANK_NAME = re.compile(r"__(\d+)\.metadata")
FORMAT = 2

_MAGIC = b"tspaces\n"
_END = struct.Struct(f"<QI{len(_MAGIC)}s")
_ALLOWED = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("collections", "OrderedDict"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *((dcp.__name__, name) for name in (*dcp.__all__, "_MEM_FORMAT_ENCODING")),
}


class Check(NamedTuple):
    """Where in a record its data lies, the data's CRC, and the CRC of the bytes around it."""

    start: int
    size: int
    crc: int
    frame_crc: int
    # The data's CRC at the end of each block but the last. Format 1 has a single block.
    earlier: bytes = b""


class Index(NamedTuple):
    metadata: dcp.Metadata
    # One for each entry of `metadata.storage_data`, in order. A stock checkpoint has none.
    checks: list[Check]
    # Each key's place in the saved tree. A key that DCP does not list was an empty dict.
    paths: dict[str, Path]
    # For the prefix of each transformers model, the text of its config files by their names.
    models: dict[str, Mapping[str, str]]

    def encode(self) -> bytes:
        fields = {"checks": self.checks, "paths": self.paths, "models": self.models}
        trailer = msgpack.packb({"format": FORMAT, **fields})
        data: bytes = pickle.dumps(self.metadata, 4) + trailer + struct.pack("<Q", len(trailer))
        return data + struct.pack("<I", crc32(data)) + _MAGIC


class _MetadataUnpickler(pickle.Unpickler):
    """Builds DCP's own records and nothing else, so that listing a checkpoint runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not DCP's")
        return super().find_class(module, name)


def is_ours(folder: Location) -> bool:
    return (folder / NAME).read_bytes().endswith(_MAGIC)


def data_files(folder: Location) -> set[str]:
    """The names of the files that the folder's index refers to."""
    return {place.relative_path for place in read_index(folder).metadata.storage_data.values()}


def read_index(folder: Location) -> Index:
    try:
        return _decode(folder / NAME, (folder / NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        missing = error
    except CheckpointError:
        raise
    except OSError as error:
        raise unreadable(folder / NAME, error) from None
    names = sorted(filter(RANK_NAME.fullmatch, folder.names()))
    if not names:
        raise CheckpointError(
            f"{folder} holds no checkpoint: {missing}. Pass the folder of a finished DCP save."
        )
    # As in stock DCP, a rank gets its own copy of what several ranks have saved.
    rank = dist.get_rank() if dist.is_initialized() else find_launch().rank or 0
    names.sort(key=f"__{rank}.metadata".__ne__)
    return _merge([_decode(folder / name, (folder / name).read_bytes()) for name in names])


def _merge(indexes: list[Index]) -> Index:
    """Join the ranks' indexes. Where several have the same key or chunk, the first one counts."""
    merged = Index(dcp.Metadata({}, None, {}), [], {}, {})
    entries, places = merged.metadata.state_dict_metadata, merged.metadata.storage_data
    for metadata, _, paths, _ in indexes:
        for key, entry in metadata.state_dict_metadata.items():
            known = entries.setdefault(key, entry)
            merged.paths.setdefault(key, paths[key])
            if known is not entry and isinstance(known, dcp.TensorStorageMetadata):
                chunks = entry.chunks if getattr(entry, "size", None) == known.size else []  # type: ignore[union-attr]
                known.chunks += [chunk for chunk in chunks if chunk not in known.chunks]
        for index, place in metadata.storage_data.items():
            places.setdefault(index, place)
    return merged


def _decode(path: Location, data: bytes) -> Index:
    trailer = None
    if data.endswith(_MAGIC) and len(data) > _END.size:
        length, crc, _ = _END.unpack(data[-_END.size :])
        if crc32(data[: -len(_MAGIC) - 4]) != crc:
            raise damaged(path, "its checksum does not match")
        data, packed = data[: -_END.size - length], data[-_END.size - length : -_END.size]
        trailer = msgpack.unpackb(packed, use_list=False)
        if trailer["format"] > FORMAT:
            raise CheckpointError(
                f"{path} has format {trailer['format']}, and this release reads up to {FORMAT}. "
                "Upgrade tensor-spaces, or load it with torch.distributed.checkpoint."
            )
    stream = io.BytesIO(data)
    try:
        metadata = _MetadataUnpickler(stream).load()
    except Exception as error:
        raise damaged(path, error) from error
    if stream.read(1) or not isinstance(metadata, dcp.Metadata):
        raise damaged(path, "it was cut short, or has other data in it")
    if trailer is not None:
        checks = [Check(*fields) for fields in trailer["checks"]]
        return Index(metadata, checks, trailer["paths"], trailer.get("models", {}))
    known = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    return Index(metadata, [], {k: known.get(k, (k,)) for k in metadata.state_dict_metadata}, {})

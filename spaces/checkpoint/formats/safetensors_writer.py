"""Writes the folder of safetensors files that Hugging Face's `from_pretrained` opens.

The safetensors library needs all of a file's tensors in memory at once, so the format is written
here: a length, a JSON header, and the tensors' bytes with no gaps.
"""

from __future__ import annotations

import fnmatch
import itertools
import json
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from spaces.checkpoint.assignment import Assignment
from spaces.checkpoint.formats.leftovers import SAFETENSORS_INDEX
from spaces.checkpoint.formats.writer import CheckpointWriter, Write, WriteChunk
from spaces.checkpoint.state import tree
from spaces.checkpoint.storage import files
from spaces.checkpoint.storage.claim import Claim
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import CheckpointError, DtypeError, LayoutError
from spaces_core.wording import some

SHARD_BYTES = 5 * 10**9

_SINGLE = "model.safetensors"
_METADATA = "__metadata__"
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def _nbytes(write: Write) -> int:
    return write.box.volume * ITEMSIZE[write.meta.dtype]


def _header(writes: Sequence[Write]) -> bytes:
    entries: dict[str, Any] = {_METADATA: {"format": "pt"}}
    offsets = itertools.pairwise(itertools.accumulate(map(_nbytes, writes), initial=0))
    for (key, meta, _), span in zip(writes, offsets):
        entries[key] = {"dtype": _DTYPES[meta.dtype], "shape": meta.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


class SafetensorsWriter(CheckpointWriter):
    has_chunks = False

    def prepare(self, chosen: Assignment, save_id: str) -> None:
        if not chosen.contents or _METADATA in chosen.contents:
            raise LayoutError(f"safetensors needs at least one tensor, and none named {_METADATA}.")
        if unfit := [
            f"{key!r} ({'not a tensor' if meta.dtype == VALUE else meta.dtype})"
            for key, meta in chosen.contents.items()
            if meta.dtype not in _DTYPES
        ]:
            raise DtypeError(
                f"safetensors cannot hold {some(unfit)}. Leave them out, or use the DCP format."
            )
        # First, as it clears the shards of a save that was killed while it named them.
        super().prepare(chosen, save_id)
        self._refuse_to_overwrite()

    def order(self, writes: list[Write]) -> list[Write]:
        """The widest elements first, which aligns every tensor for a reader that maps the file."""
        return sorted(writes, key=lambda write: -ITEMSIZE[write.meta.dtype])

    def _write(
        self, save_id: str, rank: int, writes: Sequence[Write], batches: Iterator[list[WriteChunk]]
    ) -> list[tuple[int, list[str]]]:
        """Gives each file's size and keys."""
        shards: list[list[Write]] = []
        room = 0
        for write in writes:
            if not shards or _nbytes(write) > room:
                shards.append([])
                room = SHARD_BYTES
            shards[-1].append(write)
            room -= _nbytes(write)
        shard_of = [number for number, shard in enumerate(shards) for _ in shard]
        parts = (
            (number, [chunk.data for chunk in chunks])
            for batch in batches
            for number, chunks in itertools.groupby(batch, lambda chunk: shard_of[chunk.write])
        )
        report = []
        for number, group in itertools.groupby(parts, lambda part: part[0]):
            head: list[Sequence[files.Bytes]] = [[_header(shards[number])]]
            data = itertools.chain(head, (part for _, part in group))
            size = files.write_file(self._pending(save_id, rank, number), data)
            report.append((size, [write.key for write in shards[number]]))
        return report

    def _commit(
        self,
        claim: Claim,
        chosen: Assignment,
        paths: Mapping[str, tree.Path],
        reports: Sequence[Any],
    ) -> None:
        self._refuse_to_overwrite()
        count = sum(map(len, reports))
        shards: dict[Path, str] = {}
        weights: dict[str, str] = {}
        for rank, report in enumerate(reports):
            for number, (size, keys) in enumerate(report):
                path = self._pending(claim.save_id, rank, number)
                files.check_arrived(path, size, rank)
                shards[path] = f"model-{len(shards) + 1:05}-of-{count:05}.safetensors"
                weights |= dict.fromkeys(keys, shards[path])
        if count == 1:
            files.rename(path, _SINGLE)
            files.sync_folder(self.folder)
            return
        # The index is written first, so that it tells which shards to remove if this save dies. It
        # is named last: until then, no reader takes the folder for a model.
        listing = {"metadata": {"total_size": chosen.nbytes}, "weight_map": weights}
        claim.fill(json.dumps(listing, indent=2, sort_keys=True).encode())
        for path, name in shards.items():
            files.rename(path, name)
        claim.publish(SAFETENSORS_INDEX)

    def _pending(self, save_id: str, rank: int, number: int) -> Path:
        return self.folder / f".model-{rank}-{number}.{save_id}.tmp"

    def _refuse_to_overwrite(self) -> None:
        # A listing is fresh, where a look-up by name may be answered from this host's cache.
        names = os.listdir(self.folder)
        patterns = (_SINGLE, SAFETENSORS_INDEX, "model-*-of-*.safetensors")
        if found := sorted(name for one in patterns for name in fnmatch.filter(names, one)):
            raise CheckpointError(
                f"{self.folder} already holds {some(found)}, and safetensors files cannot be "
                "replaced atomically. Remove them, or choose another folder."
            )

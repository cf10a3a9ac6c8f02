"""Reads boxes of saved tensors into their targets, on any device.

A slab that is contiguous in its target goes straight there, and any other through a staging buffer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import mul
from typing import NamedTuple

import torch

from spaces.sources import ranges
from spaces.sources.ranges import ByteRange, Extent, Progress, RangeReader
from spaces.storage.base import OpenFiles
from spaces_core.device.copy_threads import Pipeline
from spaces_core.device.copying import queue_copies
from spaces_core.device.staging import staging_buffer
from spaces_core.geometry.boxes import Box, Shape, row_major
from spaces_core.geometry.strided import blocks
from spaces_core.host import libc, slabs
from spaces_core.host.tensors import is_plain_bytes, part_of


class _Staged(NamedTuple):
    """A box that is read into a staging buffer, and copied from there into these pieces."""

    pipeline: Pipeline
    box: Box
    dtype: torch.dtype
    pieces: slabs.Pieces
    # In elements. None if the box is stored in row-major order.
    strides: Shape | None = None

    def receive(self, nbytes: int, read: Callable[[memoryview], None]) -> None:
        pipeline, box, dtype, pieces, strides = self
        buffer = staging_buffer(pieces[0][1].device)[:nbytes]
        read(buffer.numpy().data)
        data = buffer.view(dtype).as_strided(box.length, strides or row_major(box.length))
        pairs = [
            (part_of(tensor, held, common), part_of(data, box, common))
            for held, tensor in pieces
            if (common := held.intersect(box))
        ]
        queue_copies(pairs, pipeline)


class ChunkReader(RangeReader):
    """A `RangeReader` whose targets may also be tensors."""

    def __init__(self, files: OpenFiles) -> None:
        super().__init__(files)
        self._pipeline = Pipeline()

    def add_chunk(
        self, key: str, extent: Extent, chunk: Box, dtype: torch.dtype, pieces: slabs.Pieces
    ) -> None:
        """Read boxes of a chunk, which `extent` holds in row-major order, into their tensors."""
        box, tensor = pieces[0]
        if len(pieces) == 1 and box == chunk and tensor.dtype is dtype and is_plain_bytes(tensor):
            self.add_bytes(key, extent, libc.memory_at(tensor.data_ptr(), tensor.nbytes))
            return
        strides, found = row_major(chunk.length, dtype.itemsize), list[ByteRange]()
        first = sum(map(mul, chunk.offset, strides))
        wanted = slabs.narrowed(chunk, pieces)
        for box, own, memory in slabs.cut(wanted, pieces, dtype, ranges.SLAB_BYTES):
            if own:
                box = box if memory else slabs.narrowed(box, own)
                start = sum(map(mul, box.offset, strides)) - first
                stop = start + box.volume * dtype.itemsize
                target = memory or _Staged(self._pipeline, box, dtype, own)
                found.append(ByteRange(start, stop, target))
        self.add_ranges(key, extent, found)

    def add_strided(
        self, key: str, extent: Extent, strides: Shape, dtype: torch.dtype, pieces: slabs.Pieces
    ) -> None:
        """`add_chunk` for a whole tensor with any strides. It reads the gaps within a slab too."""
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        steps = tuple(strides[dim] for dim in order)

        def nbytes_of(box: Box) -> int:
            return (sum(map(mul, box.length, steps)) - sum(steps) + 1) * dtype.itemsize

        for (offset, length), tensor in pieces:
            whole = Box.whole(tuple(length[dim] for dim in order))
            own, first = [(whole, tensor.detach().permute(order))], sum(map(mul, offset, strides))
            for box in blocks(whole.length, lambda box: nbytes_of(box) <= ranges.SLAB_BYTES):
                start = (first + sum(map(mul, box.offset, steps))) * dtype.itemsize
                staged = _Staged(self._pipeline, box, dtype, own, steps)
                self.add_ranges(key, extent, [ByteRange(start, start + nbytes_of(box), staged)])

    def run(self, threads: int, progress: Progress | None = None) -> int:
        return self._pipeline.run(partial(super().run, threads, progress))

"""Reads boxes of saved tensors into their targets, on any device.

A slab that is contiguous in its target goes straight there, and any other through a staging buffer.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter, mul, sub
from typing import NamedTuple

import torch

from spaces.sources import ranges
from spaces.sources.ranges import ByteRange, Extent, Progress, RangeReader
from spaces.storage.base import OpenFiles
from spaces_client.plan.views import PARTS_KEPT, Span, View
from spaces_core.device.copy_threads import Pipeline
from spaces_core.device.copying import queue_copies
from spaces_core.device.staging import Stage, staging_buffer
from spaces_core.geometry.boxes import Box, Shape, row_major
from spaces_core.geometry.strided import Strided, blocks
from spaces_core.host import libc, slabs
from spaces_core.host.openmp import without_team
from spaces_core.host.tensors import part_of, torch_dtype


class _Stages(threading.local):
    """A copy within the host ends before its thread reads on, so each thread keeps one buffer."""

    kept: Stage | None = None

    def get(self, pieces: slabs.Pieces) -> Stage:
        for _, tensor in pieces:
            if not tensor.is_cpu:
                return Stage(staging_buffer(tensor.device))
        self.kept = self.kept or Stage()
        return self.kept


class _Staged(NamedTuple):
    """A box that is read into a staging buffer, and copied from there into pieces inside it."""

    pipeline: Pipeline
    stages: _Stages
    box: Box
    dtype: torch.dtype
    pieces: slabs.Pieces
    # In elements. None if the box is stored in row-major order.
    strides: Shape | None = None

    def receive(self, nbytes: int, read: Callable[[memoryview], None]) -> None:
        pipeline, stages, box, dtype, pieces, strides = self
        stage = stages.get(pieces)
        read(libc.memory_at(stage.address, stage.buffer.nbytes)[:nbytes])
        data = stage.view(dtype, box.length, strides or row_major(box.length))
        pairs = [(piece[1], slabs.values_for(piece, data, box)) for piece in pieces]
        without_team(partial(queue_copies, pairs, pipeline))


class ChunkReader(RangeReader):
    """A `RangeReader` whose targets may also be tensors."""

    def __init__(self, files: OpenFiles) -> None:
        super().__init__(files)
        self._pipeline, self._stages = Pipeline(), _Stages()

    def add_runs(self, view: View, tensor: torch.Tensor, extents: Mapping[str, Extent]) -> bool:
        """Add a view whose parts are all contiguous on both sides, or else give False.

        This makes no tensor for a part, which costs more than the bytes of a small expert.
        `extents` has whole tensors in row-major order, without checksums.
        """
        if not slabs.is_memory((Box.whole(view.shape), tensor), torch_dtype(view.dtype)):
            return False
        runs, size = [], tensor.itemsize
        for (name, shape, _), spans, origin in view.parts:
            run = _run_of(spans, origin, shape, view.shape, size) if name in extents else None
            if run is None:
                return False
            runs.append(run)
        memory = libc.memory_at(tensor.data_ptr(), tensor.nbytes)
        for part, (stored_at, at, nbytes) in zip(view.parts, runs):
            name = part.info.name
            file, start, _, _ = extents[name]
            self.add_bytes(name, Extent(file, start + stored_at, nbytes), memory[at : at + nbytes])
        return True

    def add_chunk(
        self, key: str, extent: Extent, chunk: Box, dtype: torch.dtype, pieces: slabs.Pieces
    ) -> None:
        """Read boxes of a chunk, which `extent` holds in row-major order, into their tensors."""
        box, tensor = pieces[0]
        if len(pieces) == 1 and box == chunk and slabs.is_memory(pieces[0], dtype):
            self.add_bytes(key, extent, libc.memory_at(tensor.data_ptr(), tensor.nbytes))
        else:
            found = _as_ranges(chunk, dtype, pieces) or list(self._slabs(chunk, dtype, pieces))
            self.add_ranges(key, extent, found)

    def _slabs(self, chunk: Box, dtype: torch.dtype, pieces: slabs.Pieces) -> Iterator[ByteRange]:
        wanted = slabs.narrowed(chunk, pieces)
        for box, own, memory in slabs.cut(wanted, pieces, dtype, ranges.SLAB_BYTES):
            if memory is not None:
                yield ByteRange(*_bytes_of(box, chunk, dtype.itemsize), memory)
            elif inside := [part for piece in own if (part := slabs.crop(piece, box))]:
                box = slabs.narrowed(box, inside)
                staged = _Staged(self._pipeline, self._stages, box, dtype, inside)
                yield ByteRange(*_bytes_of(box, chunk, dtype.itemsize), staged)

    def add_strided(
        self, key: str, extent: Extent, strides: Shape, dtype: torch.dtype, pieces: slabs.Pieces
    ) -> None:
        """`add_chunk` for a whole tensor with any strides. It reads the gaps within a slab too."""
        order = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
        for piece in pieces:
            first = sum(map(mul, piece[0].offset, strides))
            tensor = piece[1].detach().permute(order)
            apart = tuple(map(mul, strides, slabs.steps_of(piece)))
            stored = Strided(first, tuple(tensor.shape), tuple(apart[dim] for dim in order), 1)
            self._add_blocks(key, extent, stored, dtype, tensor)

    def _add_blocks(
        self, key: str, extent: Extent, stored: Strided, dtype: torch.dtype, tensor: torch.Tensor
    ) -> None:
        """Fill the tensor from the elements that `stored` places in the extent."""
        size, whole = dtype.itemsize, Box.whole(stored.shape)
        most = max(1, ranges.SLAB_BYTES // size)
        for box in blocks(whole.length, lambda box: stored.block(box).extent <= most):
            block, own = stored.block(box), [(box, part_of(tensor, whole, box))]
            staged = _Staged(self._pipeline, self._stages, box, dtype, own, stored.strides)
            slab = ByteRange(block.offset * size, (block.offset + block.extent) * size, staged)
            self.add_ranges(key, extent, [slab])

    def run(self, threads: int, progress: Progress | None = None) -> int:
        return self._pipeline.run(partial(super().run, threads, progress))


@lru_cache(PARTS_KEPT)
def _run_of(
    spans: tuple[Span, ...], origin: Shape, saved: Shape, shape: Shape, itemsize: int
) -> tuple[int, int, int] | None:
    """Where a part's bytes start in its tensor and in its view, and their number, if in one run."""
    stored, placed, nbytes = row_major(saved, itemsize), row_major(shape, itemsize), itemsize
    for span, stride in zip(spans[::-1], stored[::-1]):
        if span.length > 1 and not span.step * stride == placed[span.axis] == nbytes:
            return None
        nbytes *= span.length
    stored_at = sum(span.start * stride for span, stride in zip(spans, stored))
    return stored_at, sum(map(mul, origin, placed)), nbytes


@lru_cache(PARTS_KEPT)
def _bytes_of(box: Box, chunk: Box, itemsize: int) -> tuple[int, int]:
    """Where in a chunk's bytes a box of it starts, and where it ends."""
    strides = row_major(chunk.length, itemsize)
    start = sum(map(mul, map(sub, box.offset, chunk.offset), strides))
    return start, start + sum(map(mul, box.length, strides)) - sum(strides) + itemsize


def _as_ranges(chunk: Box, dtype: torch.dtype, pieces: slabs.Pieces) -> list[ByteRange] | None:
    """A range for each piece, if all are contiguous on both sides and no two share a byte."""
    found = []
    for piece in pieces:
        (start, stop), tensor = _bytes_of(piece[0], chunk, dtype.itemsize), piece[1]
        if stop - start != tensor.nbytes or not slabs.is_memory(piece, dtype):
            return None
        found.append(ByteRange(start, stop, libc.memory_at(tensor.data_ptr(), stop - start)))
    found.sort(key=itemgetter(0))
    return found if all(one.stop <= other.start for one, other in pairwise(found)) else None

"""Copies that torch makes: between two views, or out of a staging buffer.

Staging is the way for devices, casts and short strides. Many small blocks share one trip through a
buffer, since a system call or a job for the device costs more than the bytes of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt
from spaces_core.device.copy_threads import CopyJob
from spaces_core.device.copying import Copier, Pair
from spaces_core.device.staging import ALIGNMENT, Stage, spans_of, staging_buffer
from spaces_core.dtypes import CARRIERS
from spaces_core.geometry.arrays import ints
from spaces_core.geometry.boxes import Shape
from spaces_core.geometry.strided import Strided
from spaces_core.host.iovec import Ranges, Vectors
from spaces_core.host.openmp import without_team
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import Geometry

# Writes the next bytes into the vectors that it is given.
Fill = Callable[[Vectors], None]
# The index of a block's destination, where the block starts in the buffer, and its pattern's index.
_Block = tuple[int, int, int]


def target_of(pattern: CopyPattern, destination: torch.Tensor) -> torch.Tensor:
    """The view of a destination that a copy writes."""
    offset, shape, strides, size = pattern.target
    start = destination.storage_offset() + offset // size
    return destination.detach().as_strided(shape, [step // size for step in strides], start)


def _fills(pattern: CopyPattern, destination: torch.Tensor) -> bool:
    """Whether the destination is itself the view that the copy writes."""
    offset, shape, strides, size = pattern.target
    if offset or shape != destination.shape:
        return False
    return strides == tuple([size * step for step in destination.stride()])


def pair_of(pattern: CopyPattern, destination: torch.Tensor, bits: torch.Tensor) -> Pair:
    """The target and the source for a `Copier`, given the source's elements as integers.

    The elements of a copy that is not exact may also have their own dtype.
    """
    # Making a view takes longer than copying a small tensor.
    target = destination if _fills(pattern, destination) else target_of(pattern, destination)
    geometry = pattern.geometry
    if pattern.exact:
        return target.view(bits.dtype), bits
    dtype = torch_dtype(geometry.dtype)
    return target, with_flags(bits if bits.dtype is dtype else bits.view(dtype), geometry)


def with_flags(values: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """Turn a piece's stored elements into its values, or the other way round."""
    values = values.conj() if geometry.conj else values
    # The negation is lazy, as the bytes may not be there yet.
    return torch._neg_view(values) if geometry.neg else values


def staged_bytes(nbytes: int) -> int:
    """The room that a block takes in the buffer."""
    return nbytes + -nbytes % ALIGNMENT


def spanned_cost(pattern: CopyPattern) -> tuple[int, int]:
    """The room and the vectors of a copy that is read together with its short gaps."""
    spans, layout = spans_of(pattern.source)
    return staged_bytes(max(layout.extent, layout.nbytes)), spans.number


def spanned_batch(copies: Copies) -> tuple[UnpackBatch, Ranges]:
    """A batch of copies that are read with their short gaps, and the ranges to read for each."""
    spans, layouts = zip(*(spans_of(pattern.source) for pattern in copies.patterns))
    return UnpackBatch(copies, layouts), Ranges.of(spans, copies.which)


class UnpackBatch:
    """The copies that share one filling of a buffer. It never changes, so threads may share it.

    For each pattern, `layouts` says how its elements lie among the bytes that will arrive.
    """

    def __init__(self, copies: Copies, layouts: Sequence[Strided]) -> None:
        sizes = ints([layout.extent for layout in layouts])[copies.which]
        rooms = sizes + -sizes % ALIGNMENT
        ends = rooms.cumsum()
        self.starts, self._end = ends - rooms, int(ends[-1])
        self._vectors = Vectors.of(self.starts, sizes)
        self._patterns = copies.patterns
        self._layouts = list(map(_staged_layout, copies.patterns, layouts))
        self._by_device: defaultdict[int, list[_Block]] = defaultdict(list)
        for block in zip(copies.dest_indices.tolist(), self.starts.tolist(), copies.which.tolist()):
            self._by_device[copies.patterns[block[2]].device].append(block)

    def receive(self, fill: Fill, attempt: ReadAttempt) -> None:
        """Have `fill` write a buffer. A device copies out of it while the next bytes arrive."""
        device_index = max(self._by_device)
        blocks = self._by_device[device_index]
        if device_index < 0:
            stage = attempt.stage()
            fill(self._vectors.shifted(stage.address))
            without_team(partial(self._copy, stage, blocks, attempt.tensors))
            return
        buffer = staging_buffer(attempt.tensors[blocks[0][0]].device, self._end)
        fill(self._vectors.shifted(buffer.data_ptr()))
        self.unpack(buffer, attempt)

    def unpack(self, buffer: torch.Tensor, attempt: ReadAttempt) -> list[CopyJob | None]:
        """Copy out of a buffer that has the bytes. It is free again once these jobs have ended."""
        tensors, buffer, jobs = attempt.tensors, buffer[: self._end], []

        def copy(device: torch.device, blocks: list[_Block]) -> None:
            # The bytes cross as they lie. Strides, flags and casts are the device's work.
            self._copy(Stage(buffer.to(device, non_blocking=True)), blocks, tensors)

        for _, blocks in sorted(self._by_device.items()):
            device = tensors[blocks[0][0]].device
            jobs.append(attempt.pipeline.add(device, partial(copy, device, blocks)))
        return jobs

    def _copy(self, stage: Stage, blocks: list[_Block], tensors: Sequence[torch.Tensor]) -> None:
        copier = Copier()
        for dest_index, start, which in blocks:
            source = stage.view(*self._layouts[which], start)
            copier.add(*pair_of(self._patterns[which], tensors[dest_index], source))
        copier()


def _staged_layout(pattern: CopyPattern, layout: Strided) -> tuple[torch.dtype, Shape, Shape]:
    """The dtype, shape and strides with which torch sees a block in the buffer."""
    size = layout.itemsize
    dtype = torch_dtype(CARRIERS[size] if pattern.exact else pattern.geometry.dtype)
    return dtype, layout.shape, tuple([stride // size for stride in layout.strides])

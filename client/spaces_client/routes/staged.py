"""Blocks that reach their destinations through a staging buffer, and torch's copy out of it.

That is the way for devices, casts and short strides. Many small blocks share one trip, since a
system call or a job for the device costs more than the bytes of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.pairs import pair_of
from spaces_core.device.copy_threads import Job
from spaces_core.device.copying import Copier
from spaces_core.device.staging import ALIGNMENT, spans_of, staging_buffer
from spaces_core.dtypes import CARRIERS
from spaces_core.geometry.arrays import ints
from spaces_core.geometry.strided import Strided
from spaces_core.host.iovec import Vectors
from spaces_core.host.tensors import torch_dtype

# A destination's dest_index, where the block starts in the buffer, and the number of its pattern.
_Block = tuple[int, int, int]


def staged_bytes(nbytes: int) -> int:
    """The room that a block takes in the buffer."""
    return nbytes + -nbytes % ALIGNMENT


def spanned_cost(copy: CopyPattern) -> tuple[int, int]:
    """The room and the vectors of a copy that is read with its short gaps."""
    spans, layout = spans_of(copy.source)
    return staged_bytes(max(layout.extent, layout.nbytes)), spans.number


class UnpackBatch:
    """One filling of a buffer. It never changes, so threads may share it."""

    def __init__(self, copies: Copies, layouts: Sequence[Strided]) -> None:
        """`layouts` has, for each pattern, that of its elements among the bytes that will come."""
        self._sizes = ints([layout.extent for layout in layouts])[copies.which]
        ends = (rooms := self._sizes + -self._sizes % ALIGNMENT).cumsum()
        self.starts, self._end = ends - rooms, int(ends[-1])
        self._patterns = copies.patterns
        self._layouts = [
            (s.shape, [n // s.itemsize for n in s.strides], s.itemsize) for s in layouts
        ]
        self._by_device: defaultdict[int, list[_Block]] = defaultdict(list)
        for block in zip(copies.dest_indices.tolist(), self.starts.tolist(), copies.which.tolist()):
            self._by_device[copies.patterns[block[2]].device].append(block)

    def receive(self, fill: Callable[[Vectors], None], attempt: ReadAttempt) -> None:
        """`fill` writes the bytes. A device takes them from there while the next ones come."""
        last = self._by_device[max(self._by_device)]
        buffer = staging_buffer(attempt.tensors[last[0][0]].device)
        fill(Vectors.of(self.starts + buffer.data_ptr(), self._sizes))
        self.spread(buffer, attempt)

    def spread(self, buffer: torch.Tensor, attempt: ReadAttempt) -> list[Job | None]:
        """Out of a buffer that has the bytes. It is free again after these jobs."""
        tensors, buffer = attempt.tensors, buffer[: self._end]
        groups = {tensors[some[0][0]].device: some for _, some in sorted(self._by_device.items())}
        return [
            attempt.pipeline.add(device, partial(self._spread, buffer, device, blocks, tensors))
            for device, blocks in groups.items()
        ]

    def _spread(
        self,
        buffer: torch.Tensor,
        device: torch.device,
        blocks: list[_Block],
        tensors: Sequence[torch.Tensor],
    ) -> None:
        # The bytes cross as they lie. Strides, flags and casts are the device's work.
        data, copier = buffer.to(device, non_blocking=True), Copier()
        typed = {size: data.view(torch_dtype(CARRIERS[size])) for _, _, size in self._layouts}
        for dest_index, start, which in blocks:
            shape, strides, size = self._layouts[which]
            bits = typed[size].as_strided(shape, strides, start // size)
            copier.add(*pair_of(self._patterns[which], tensors[dest_index], bits))
        copier()

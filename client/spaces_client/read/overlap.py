"""Catches a read that would overwrite its own source."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch

from spaces_client.plan.moves import ByteCopy
from spaces_core.errors import LayoutError
from spaces_core.strided import Strided


def _stays_put(copy: ByteCopy, address: int) -> bool:
    source, target = copy.source, copy.target
    return (
        copy.raw
        and copy.piece.address + source.offset == address + target.offset
        and all(n == 1 or a == b for n, a, b in zip(source.shape, source.strides, target.strides))
    )


def check_no_overlap(own_copies: Sequence[ByteCopy], tensors: Sequence[torch.Tensor]) -> None:
    """Refuse destinations that overlap this process's own sources, unless nothing would move."""
    sources = sorted(
        (start := copy.piece.address + copy.source.offset, start + copy.source.extent, copy.piece)
        for copy in own_copies
        if not _stays_put(copy, tensors[copy.slot].data_ptr())
    )
    starts = [start for start, _, _ in sources]
    reach = list(accumulate(((end, piece.info.name) for _, end, piece in sources), max))
    for tensor in tensors:
        size, start = tensor.itemsize, tensor.data_ptr()
        extent = Strided(0, tensor.shape, tensor.stride(), 1).extent * size
        before = bisect_left(starts, start + extent)
        if before and tensor.numel() and reach[before - 1][0] > start:
            raise LayoutError(
                f"A destination shares memory with {reach[before - 1][1]!r}, which this read takes "
                "from this process, so it would overwrite its own source. Read into a new tensor."
            )

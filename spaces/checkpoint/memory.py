"""Buffers that saves use again, and exact copies between boxes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch

from spaces_client.targets import allocate, torch_dtype
from spaces_protos.boxes import Box, Shape
from spaces_protos.dtypes import CARRIERS

ALIGNMENT = 64


def part_of(tensor: torch.Tensor, holds: Box, wanted: Box) -> torch.Tensor:
    """The box `wanted` of a global tensor, out of a tensor that is its box `holds`."""
    if wanted == holds:
        return tensor
    starts = (at - corner for at, corner in zip(wanted.offset, holds.offset))
    return tensor.detach()[tuple(slice(at, at + n) for at, n in zip(starts, wanted.length))]


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_` for any dtype, on any thread, and unseen by autograd."""
    with torch.inference_mode():
        if not (source.is_conj() or source.is_neg() or target.is_conj() or target.is_neg()):
            carrier = torch_dtype(CARRIERS[source.itemsize])
            target, source = target.view(carrier), source.view(carrier)
        target.copy_(source)


class Arena:
    """One buffer that is cut anew for each use, because fresh pages cost more than a copy."""

    def __init__(self, least: int = 0) -> None:
        self._least = least
        self._buffer = allocate((0,), torch.uint8)

    def divide(self, kinds: Sequence[tuple[Shape, torch.dtype]]) -> list[torch.Tensor]:
        """Contiguous tensors of these shapes and dtypes. Those of the last call become invalid."""
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in kinds]
        starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        if starts[-1] > len(self._buffer):
            # In two steps, so that the old and the new never take memory together.
            self._buffer = allocate((0,), torch.uint8)
            self._buffer = allocate((max(starts[-1], self._least),), torch.uint8)
        return [
            self._buffer[start : start + size].view(dtype).view(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, kinds)
        ]

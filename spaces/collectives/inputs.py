"""The tensors that go into a collective, and their ranges along one axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch

from spaces.adapters.shards import LocalShards
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.tensors import check_dense


def checked(tensor: torch.Tensor, label: str) -> torch.Tensor:
    check_dense(tensor, label)
    return tensor.detach()


def ranges(lengths: Iterable[int]) -> list[range]:
    """Consecutive ranges of these lengths."""
    edges = list(accumulate(lengths, initial=0))
    return [range(low, high) for low, high in pairwise(edges)]


def with_length(shape: Sequence[int], axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def whole(tensor: torch.Tensor) -> LocalShards:
    shape = tuple(tensor.shape)
    return LocalShards(shape, tensor.dtype, [(Box.whole(shape), tensor)] if all(shape) else [])


def slabs(
    shape: Shape, dtype: torch.dtype, axis: int, parts: Iterable[tuple[int, torch.Tensor]]
) -> LocalShards:
    """Shards from parts that are whole except along `axis`. Each part comes with its start."""
    zeros = (0,) * len(shape)
    boxes = [
        (Box(with_length(zeros, axis, start), tuple(part.shape)), part)
        for start, part in parts
        if part.numel()
    ]
    return LocalShards(shape, dtype, boxes)

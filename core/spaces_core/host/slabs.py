"""Cuts a box into slabs, which are consecutive ranges of its bytes in row-major order."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import mul, sub

import torch

from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host import libc
from spaces_core.host.tensors import is_plain_bytes, part_of

# A box of a global tensor, with the local tensor that holds that box's values. Along a dimension
# in which the tensor is shorter than the box, it holds evenly spaced values, from first to last.
Piece = tuple[Box, torch.Tensor]
Pieces = Sequence[Piece]


def steps_of(piece: Piece) -> Shape:
    """How far apart the piece's elements lie in the global tensor, along each dimension."""
    box, tensor = piece
    return tuple((n - 1) // (m - 1) if m > 1 else 1 for n, m in zip(box.length, tensor.shape))


def crop(piece: Piece, box: Box) -> Piece | None:
    """What a piece has inside a box, or None if that is nothing."""
    held, tensor = piece
    common = held.intersect(box)
    if common is None:
        return None
    if common == held or tensor.shape == held.length:
        return common, part_of(tensor, held, common)
    offset, length, index = [], [], []
    for corner, step, low, count in zip(held.offset, steps_of(piece), *common):
        first, last = -((corner - low) // step), (low + count - 1 - corner) // step
        if first > last:
            return None
        offset.append(corner + first * step)
        length.append((last - first) * step + 1)
        index.append(slice(first, last + 1))
    return Box(tuple(offset), tuple(length)), tensor.detach()[tuple(index)]


def values_for(piece: Piece, data: torch.Tensor, holds: Box) -> torch.Tensor:
    """A view of the piece's values in `data`, which has all of the box `holds`."""
    box, tensor = piece
    if tensor.shape == holds.length:
        return data
    strides = data.stride()
    start = data.storage_offset() + sum(map(mul, map(sub, box.offset, holds.offset), strides))
    if tensor.shape != box.length:
        strides = tuple(map(mul, strides, steps_of(piece)))
    return data.as_strided(tensor.shape, strides, start)


def is_memory(piece: Piece, dtype: torch.dtype) -> bool:
    """Whether the memory of the piece's tensor has all of its box's bytes, in row-major order."""
    box, tensor = piece
    return tensor.dtype is dtype and is_plain_bytes(tensor) and tensor.shape == box.length


def cut(
    box: Box, own: Pieces, dtype: torch.dtype, max_bytes: int
) -> Iterator[tuple[Box, Pieces, memoryview | None]]:
    """Yield each slab of `box`, the `own` pieces that reach into it, and its memory if it has any.

    A slab has memory if it is one contiguous range of a single piece on the host, in the right
    dtype. Such a slab needs no copy, and may have any size. Every other slab has at most
    `max_bytes`.
    """
    is_held = len(own) == 1 and own[0][0] == box and box.volume > 0
    own = own if is_held else [piece for piece in own if piece[0].intersect(box)]
    if is_held or (len(own) == 1 and own[0][0].intersect(box) == box):
        part = own[0] if is_held else crop(own[0], box)
        if part is not None and part[0] == box and is_memory(part, dtype):
            yield box, own, libc.memory_at(part[1].data_ptr(), part[1].nbytes)
            return
    nbytes = box.volume * dtype.itemsize
    if nbytes <= max_bytes:
        yield box, own, None
        return
    dim = next(dim for dim, length in enumerate(box.length) if length > 1)
    low, high = box.offset[dim], box.offset[dim] + box.length[dim]
    starts = [held.offset[dim] for held, _ in own]
    stops = [held.offset[dim] + held.length[dim] for held, _ in own]
    # Cut at the pieces' edges, so that a slab can be the memory of one piece. If none can be, a
    # piece and the one that follows it share a slab.
    may_be_memory = any(tensor.dtype is dtype and tensor.is_cpu for _, tensor in own)
    edges = {*starts, *stops} if may_be_memory else {*starts} ^ {*stops}
    step = max(1, max_bytes // (nbytes // box.length[dim]))
    inner = sorted(edge for edge in edges if low < edge < high) or range(low + step, high, step)
    shares: list[list[Piece]] = [[] for _ in range(len(inner) + 1)]
    for piece, start, stop in zip(own, starts, stops):
        for at in range(bisect_right(inner, start), bisect_left(inner, stop) + 1):
            shares[at].append(piece)
    for (start, stop), share in zip(itertools.pairwise([low, *inner, high]), shares):
        yield from cut(box.with_range(dim, start, stop - start), share, dtype, max_bytes)


def narrowed(box: Box, own: Pieces) -> Box:
    """The shortest slab of `box` that contains all that the `own` pieces hold of the box."""
    reached = [common for held, _ in own if (common := held.intersect(box))]
    for dim in range(len(box.length)):
        low = min(one.offset[dim] for one in reached)
        high = max(one.offset[dim] + one.length[dim] for one in reached)
        box = box.with_range(dim, low, high - low)
        if high - low > 1:
            break
    return box

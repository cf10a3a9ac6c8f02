"""Cuts a box into slabs, which are consecutive ranges of its bytes in row-major order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from spaces_core.geometry.boxes import Box
from spaces_core.host import libc
from spaces_core.host.tensors import is_plain_bytes, part_of

# Boxes of a global tensor, each with the local tensor that holds that box's values.
Pieces = Sequence[tuple[Box, torch.Tensor]]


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
        part = part_of(own[0][1], own[0][0], box)
        if part.dtype is dtype and is_plain_bytes(part):
            yield box, own, libc.memory_at(part.data_ptr(), part.nbytes)
            return
    nbytes = box.volume * dtype.itemsize
    if nbytes <= max_bytes:
        yield box, own, None
        return
    dim = next(dim for dim, length in enumerate(box.length) if length > 1)
    low, high = box.offset[dim], box.offset[dim] + box.length[dim]
    edges = {held.offset[dim] + end * held.length[dim] for held, _ in own for end in (0, 1)}
    step = max(1, max_bytes // (nbytes // box.length[dim]))
    # Cut at the pieces' edges if there are any, so that a slab can be the memory of one piece.
    inner = sorted(edge for edge in edges if low < edge < high) or range(low + step, high, step)
    for start, stop in itertools.pairwise([low, *inner, high]):
        yield from cut(box.with_range(dim, start, stop - start), own, dtype, max_bytes)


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

"""Copies lowered to bytes on both sides, and their division among threads. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spaces_client.plan.planner import RegionCopy
from spaces_client.plan.views import NO_AXIS
from spaces_core.boxes import Box, Shape
from spaces_core.manifest import Piece, Region
from spaces_core.strided import Strided, blocks

# Keeps a request well inside the limits, whatever the number of dimensions.
_COPIES_PER_TASK = 8192


class TargetLayout(NamedTuple):
    """What a plan depends on in a destination. Its address is not part of that."""

    strides: Shape
    itemsize: int
    # Whether the source's bytes, as they are, may be written at its address.
    raw: bool


class ByteCopy(NamedTuple):
    """A region and its place in destination number `slot`, both in the piece's memory order."""

    piece: Piece
    region: Region
    source: Strided
    slot: int
    target: Strided
    raw: bool

    @staticmethod
    def of(copy: RegionCopy, slot: int, layout: TargetLayout) -> ByteCopy:
        piece, size = copy.piece, layout.itemsize
        source = piece.locate(copy.region)
        axes = (copy.axes[dim] for dim in piece.memory_order())
        target = Strided(
            size * sum(i * stride for i, stride in zip(copy.origin, layout.strides)),
            source.shape,
            tuple(0 if axis == NO_AXIS else size * layout.strides[axis] for axis in axes),
            size,
        )
        raw = layout.raw and not piece.conj and not piece.neg
        return ByteCopy(piece, copy.region, source, slot, target, raw)

    def block(self, box: Box) -> ByteCopy:
        start, length = list(self.region.start), list(self.region.length)
        for dim, offset, count in zip(self.piece.memory_order(), box.offset, box.length):
            start[dim] += offset * self.region.step[dim]
            length[dim] = count
        return self._replace(
            region=self.region._replace(start=tuple(start), length=tuple(length)),
            source=self.source.block(box),
            target=self.target.block(box),
        )


def divide(moves: Sequence[ByteCopy], parts: int) -> Iterator[list[ByteCopy]]:
    """Cut moves into about so many lists of about equal bytes, keeping their order."""
    total = sum(move.source.nbytes for move in moves)
    part: list[ByteCopy] = []
    taken, filled = 0, 1
    for whole in moves:
        for move in _cut(whole, total // parts):
            nbytes = move.source.nbytes
            if part and (taken + nbytes // 2) * parts > filled * total:
                filled += 1
                yield part
                part = []
            elif len(part) == _COPIES_PER_TASK:
                yield part
                part = []
            part.append(move)
            taken += nbytes
    if part:
        yield part


def _cut(move: ByteCopy, share: int) -> Iterator[ByteCopy]:
    # The slack keeps a move of an odd length from being halved once more.
    limit = share + share // 8
    if move.source.nbytes <= limit:
        return iter((move,))
    size = move.source.itemsize
    return map(move.block, blocks(move.source.shape, lambda box: box.volume * size <= limit))

"""Copies lowered to bytes on both sides, and their division among threads. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from spaces_client.plan.planner import Copy
from spaces_client.plan.views import NO_AXIS
from spaces_core.boxes import Box, Shape
from spaces_core.manifest import Piece, Region
from spaces_core.strided import Strided, blocks

# Keeps a request well inside the limits, whatever the number of dimensions.
_MOVES_PER_LANE = 8192


class TargetLayout(NamedTuple):
    """What a plan depends on in a destination. Its address is not part of that."""

    strides: Shape
    itemsize: int
    # Whether the source's bytes, as they are, may be written at its address.
    raw: bool


class Move(NamedTuple):
    """A region and its place in destination number `slot`, both in the piece's memory order."""

    piece: Piece
    region: Region
    source: Strided
    slot: int
    target: Strided
    raw: bool

    @staticmethod
    def of(copy: Copy, slot: int, layout: TargetLayout) -> Move:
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
        return Move(piece, copy.region, source, slot, target, raw)

    def block(self, box: Box) -> Move:
        start, length = list(self.region.start), list(self.region.length)
        for dim, offset, count in zip(self.piece.memory_order(), box.offset, box.length):
            start[dim] += offset * self.region.step[dim]
            length[dim] = count
        return self._replace(
            region=self.region._replace(start=tuple(start), length=tuple(length)),
            source=self.source.block(box),
            target=self.target.block(box),
        )


def divide(moves: Sequence[Move], lanes: int) -> Iterator[list[Move]]:
    """Cut moves into about so many lists of about equal bytes, keeping their order."""
    total = sum(move.source.nbytes for move in moves)
    lane: list[Move] = []
    taken, filled = 0, 1
    for whole in moves:
        for move in _cut(whole, total // lanes):
            nbytes = move.source.nbytes
            if lane and (taken + nbytes // 2) * lanes > filled * total:
                filled += 1
                yield lane
                lane = []
            elif len(lane) == _MOVES_PER_LANE:
                yield lane
                lane = []
            lane.append(move)
            taken += nbytes
    if lane:
        yield lane


def _cut(move: Move, share: int) -> Iterator[Move]:
    # The slack keeps a move of an odd length from being halved once more.
    limit = share + share // 8
    if move.source.nbytes <= limit:
        return iter((move,))
    size = move.source.itemsize
    return map(move.block, blocks(move.source.shape, lambda box: box.volume * size <= limit))

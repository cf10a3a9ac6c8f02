"""The records in which a rank says what it holds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from spaces_core.boxes import Box, Shape
from spaces_core.dtypes import ITEMSIZE
from spaces_core.seqlock import State
from spaces_core.strided import Strided
from spaces_core.system.network import pid_namespace


class TensorInfo(NamedTuple):
    """A global tensor."""

    name: str
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype} {list(self.shape)}"


class Guard(NamedTuple):
    """Where a storage keeps its data pointer, and what it says while the memory is in place."""

    word: int = 0
    address: int = 0
    nbytes: int = 0


class Region(NamedTuple):
    """Evenly spaced elements of a piece, counted from the piece's own corner."""

    piece: int
    start: Shape
    step: Shape
    length: Shape


class Piece(NamedTuple):
    """A box of a global tensor and the strided memory behind it. See spaces.proto."""

    id: int
    info: TensorInfo
    box: Box
    strides: Shape = ()
    conj: bool = False
    neg: bool = False
    frozen_version: int | None = None
    address: int = 0
    guard: Guard = Guard()

    def memory_order(self) -> list[int]:
        """The dimensions, outermost first, in the order in which a region's bytes travel."""
        strides = self.strides
        return sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim]))

    def locate(self, region: Region) -> Strided:
        """The bytes of a region, counted from the piece's first element, in memory order."""
        size, order = ITEMSIZE[self.info.dtype], self.memory_order()
        return Strided(
            size * sum(start * stride for start, stride in zip(region.start, self.strides)),
            tuple(region.length[dim] for dim in order),
            # A step that is never taken may be of any size.
            tuple(
                size * self.strides[dim] * (region.step[dim] if region.length[dim] > 1 else 1)
                for dim in order
            ),
            size,
        )


class RouteInfo(NamedTuple):
    """How to use a rank's fast routes. See spaces.proto."""

    stream_port: int = 0
    pid: int = 0
    pid_namespace: str = ""
    words: int = 0
    size_word: int = 0

    @staticmethod
    def of_this_process(words: int, size_word: int) -> RouteInfo:
        return RouteInfo(0, os.getpid(), pid_namespace(), words, size_word)


class Numbering(NamedTuple):
    """Why a rank's versions may not mean the same steps as another's. See spaces.proto."""

    unsure_since: int = 0
    snapshot_raises: int = 0
    counted_at: int = 0


NUMBERING_ADVICE = (
    "Have every rank number its steps, with update(version=) or track(optimizer, version=)."
)


class Manifest(NamedTuple):
    """A rank's pieces, or the changes to them since some manifest version."""

    state: State
    complete: bool
    pieces: Sequence[Piece]
    removed: Sequence[int]
    access: RouteInfo
    numbering: Numbering = Numbering()


class Member(NamedTuple):
    """One rank of a space."""

    rank: int
    address: str
    incarnation: int
    host: str


class Roster(NamedTuple):
    """A space's ranks, as told by the one numbered `rank`."""

    name: str
    id: str
    members: tuple[Member, ...]
    rank: int

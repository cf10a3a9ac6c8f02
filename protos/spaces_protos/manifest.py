"""The records in which a rank says what it holds, and their protobuf forms."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from spaces_protos import spaces_pb2 as pb
from spaces_protos.boxes import Box, Shape
from spaces_protos.dtypes import ITEMSIZE
from spaces_protos.network import pid_namespace
from spaces_protos.strided import Strided
from spaces_protos.words import State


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


class Access(NamedTuple):
    """How to use a rank's fast routes. See spaces.proto."""

    stream_port: int = 0
    pid: int = 0
    pid_namespace: str = ""
    words: int = 0
    size_word: int = 0

    @staticmethod
    def of_this_process(words: int, size_word: int) -> Access:
        return Access(0, os.getpid(), pid_namespace(), words, size_word)


class Manifest(NamedTuple):
    """A rank's pieces, or the changes to them since some revision."""

    state: State
    complete: bool
    pieces: Sequence[Piece]
    removed: Sequence[int]
    access: Access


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


def encode_state(state: State) -> pb.State:
    return pb.State(stamp=state.stamp, epoch=state.epoch, revision=state.revision)


def decode_state(message: pb.State) -> State:
    return State(message.stamp, message.epoch, message.revision)


def encode_roster(roster: Roster) -> pb.Roster:
    members = [pb.Member(**member._asdict()) for member in roster.members]
    return pb.Roster(name=roster.name, id=roster.id, members=members, rank=roster.rank)


def decode_roster(message: pb.Roster) -> Roster:
    members = tuple(Member(m.rank, m.address, m.incarnation, m.host) for m in message.members)
    return Roster(message.name, message.id, members, message.rank)


def encode_manifest(manifest: Manifest) -> pb.Manifest:
    """The message for another process. Addresses stay out of it unless `direct` is open."""
    message = pb.Manifest(
        state=encode_state(manifest.state),
        complete=manifest.complete,
        removed=manifest.removed,
        access=pb.Access(**manifest.access._asdict()),
    )
    for piece in manifest.pieces:
        address, guard = (piece.address, piece.guard) if manifest.access.pid else (0, Guard())
        message.pieces.add(
            id=piece.id,
            name=piece.info.name,
            shape=piece.info.shape,
            dtype=piece.info.dtype,
            offset=piece.box.offset,
            length=piece.box.length,
            strides=piece.strides,
            conj=piece.conj,
            neg=piece.neg,
            frozen_version=piece.frozen_version,
            address=address,
            guard=guard.word,
            storage_address=guard.address,
            storage_bytes=guard.nbytes,
        )
    return message


# The pieces of a large job repeat a few values a million times, so they share those objects.
_shared = lru_cache(1 << 14)
_info, _box, _shape = _shared(TensorInfo), _shared(Box), _shared(tuple)


def decode_manifest(message: pb.Manifest) -> Manifest:
    # A repeated field gives a slice of itself faster than it iterates.
    pieces = [
        Piece(
            p.id,
            _info(p.name, tuple(p.shape[:]), p.dtype),
            _box(tuple(p.offset[:]), tuple(p.length[:])),
            _shape(tuple(p.strides[:])),
            p.conj,
            p.neg,
            p.frozen_version if p.HasField("frozen_version") else None,
            p.address,
            Guard(p.guard, p.storage_address, p.storage_bytes),
        )
        for p in message.pieces
    ]
    access = Access(*(getattr(message.access, field) for field in Access._fields))
    return Manifest(
        decode_state(message.state), message.complete, pieces, list(message.removed), access
    )

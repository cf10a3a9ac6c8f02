"""The protobuf forms of the manifest's records."""

from __future__ import annotations

from functools import lru_cache

from spaces_core.boxes import Box
from spaces_core.manifest import (
    Guard,
    Manifest,
    Member,
    Numbering,
    Piece,
    Roster,
    RouteInfo,
    TensorInfo,
)
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb


def encode_state(state: State) -> pb.State:
    return pb.State(stamp=state.sequence, epoch=state.free_count, revision=state.manifest_version)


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
        numbering=pb.Numbering(**manifest.numbering._asdict()),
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
    access = RouteInfo(*(getattr(message.access, field) for field in RouteInfo._fields))
    numbering = Numbering(*(getattr(message.numbering, field) for field in Numbering._fields))
    return Manifest(
        decode_state(message.state),
        message.complete,
        pieces,
        list(message.removed),
        access,
        numbering,
    )

"""Converts between the records of spaces_core.manifest and their protobuf messages.

A record has the same field names as its message.
"""

from __future__ import annotations

import zlib
from functools import lru_cache
from typing import Any, TypeVar

import msgpack
import numpy as np

from spaces_core.geometry.boxes import Box
from spaces_core.manifest import (
    ADDRESS,
    FIELDS,
    GUARD,
    Geometry,
    Manifest,
    Member,
    OldSnapshot,
    Relay,
    Roster,
    RouteInfo,
)
from spaces_core.numbering import CollectiveRate, Numbering
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb

Record = TypeVar("Record")

# The ranks of a large job repeat the same names, so their manifests share those strings.
_shared = lru_cache(1 << 14)(str)


def decode(kind: type[Record], message: object, **converted: object) -> Record:
    """Make a named tuple of a message. `converted` has the fields that are not taken as is."""
    names: tuple[str, ...] = kind._fields  # type: ignore[attr-defined]
    return kind(**{name: getattr(message, name) for name in names} | converted)


def encode_state(state: State) -> pb.State:
    return pb.State(**state._asdict())


def decode_state(message: pb.State) -> State:
    return State(message.sequence, message.free_count, message.manifest_version)


def encode_roster(roster: Roster) -> pb.Roster:
    fields = roster._asdict()
    fields["members"] = [member._asdict() for member in roster.members]
    return pb.Roster(**fields)


def decode_roster(message: pb.Roster) -> Roster:
    return decode(Roster, message, members=tuple(decode(Member, m) for m in message.members))


def decode_relay(message: pb.Relay) -> Relay:
    return decode(Relay, message)


def encode_geometry(geometry: Geometry) -> pb.Geometry:
    fields: dict[str, Any] = geometry._asdict()
    offset, length = fields.pop("box")
    return pb.Geometry(**fields, offset=offset, length=length)


def encode_manifest(manifest: Manifest, *, guards: bool, level: int = 1) -> pb.Manifest:
    """`guards` adds what only the routes within a host need. `level` is zlib's."""
    records = manifest.records
    if not (manifest.access.pid or manifest.access.export_socket):
        # No open route uses addresses, so they stay private.
        records = records.copy()
        records[ADDRESS:] = 0
    differences = records[:GUARD].astype("<i8", order="C")
    differences[:, 1:] -= records[:GUARD, :-1]
    rates = [rate._asdict() for rate in manifest.numbering.rates]
    message = pb.Manifest(
        state=encode_state(manifest.state),
        complete=manifest.complete,
        numbers=zlib.compress(differences.tobytes(), level),
        geometries=map(encode_geometry, manifest.geometries),
        removed=manifest.removed,
        access=manifest.access._asdict(),
        numbering=manifest.numbering._asdict() | {"rates": rates},
        old_snapshots=[old._asdict() for old in manifest.old_snapshots],
    )
    if guards:
        message.guards = records[GUARD:].astype("<i8", copy=False).tobytes()
    if manifest.names:
        described = msgpack.packb([manifest.names, manifest.geometry_of])
        message.described = zlib.compress(described, level)
    return message


def decode_manifest(message: pb.Manifest) -> Manifest:
    records = np.frombuffer(zlib.decompress(message.numbers), "<i8").reshape(GUARD, -1).cumsum(1)
    if message.HasField("guards"):
        guards = np.frombuffer(message.guards, "<i8").reshape(FIELDS - GUARD, -1)
        records = np.concatenate([records, guards])
    names, geometry_of = _decode_described(message.described)
    rates = tuple(decode(CollectiveRate, rate) for rate in message.numbering.rates)
    return Manifest(
        decode_state(message.state),
        message.complete,
        records,
        names,
        list(map(_decode_geometry, message.geometries)),
        geometry_of,
        message.removed[:],
        decode(RouteInfo, message.access),
        decode(Numbering, message.numbering, rates=rates),
        tuple(decode(OldSnapshot, old) for old in message.old_snapshots),
    )


def _decode_geometry(m: pb.Geometry) -> Geometry:
    # A repeated field gives a slice of itself faster than it iterates.
    shape, strides = tuple(m.shape[:]), tuple(m.strides[:])
    box = Box(tuple(m.offset[:]), tuple(m.length[:]))
    return Geometry(shape, m.dtype, box, strides, m.conj, m.neg, m.frozen, m.direct, m.export)


@lru_cache(4)
def _decode_described(data: bytes) -> tuple[list[str], list[int]]:
    """The result is cached because the ranks of a regular layout all send the same bytes."""
    names, geometry_of = msgpack.unpackb(zlib.decompress(data)) if data else ([], [])
    return list(map(_shared, names)), geometry_of

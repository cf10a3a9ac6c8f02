"""Converts between the records of spaces_core.manifest and their protobuf messages.

A record has the same field names as its message. A decoder raises a `ProtocolError` or a
`LimitError` for a message that no rank would send.
"""

from __future__ import annotations

import zlib
from functools import lru_cache
from typing import Any, TypeVar

import msgpack
import numpy as np

from spaces_core import limits
from spaces_core import manifest_checks as checks
from spaces_core.documents import check_form, malformed, parse_msgpack
from spaces_core.geometry.arrays import Ints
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
from spaces_core.manifest_checks import MANIFEST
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
    limits.check_amount(len(message.members), limits.MAX_RANKS, "The space", "ranks")
    members = tuple(decode(Member, member) for member in message.members)
    return checks.check_roster(decode(Roster, message, members=members))


def decode_relay(message: pb.Relay) -> Relay:
    relay = decode(Relay, message)
    checks.check_peer(relay)
    return relay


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
    records = _decode_records(message)
    longest = max(len(message.removed), len(message.old_snapshots), len(message.numbering.rates))
    limits.check_amount(longest, limits.MAX_TENSORS, MANIFEST, "items in a list")
    names, geometry_of, geometries = _decode_described(message.described)
    if geometries != len(message.geometries) or len(names) > records.shape[1]:
        raise malformed(MANIFEST, "its names, pieces and geometries do not match")
    removed = message.removed[:]
    if max(removed, default=0) >> 63:
        raise malformed(MANIFEST, "an id is out of range")
    rates = tuple(decode(CollectiveRate, rate) for rate in message.numbering.rates)
    return Manifest(
        decode_state(message.state),
        message.complete,
        records,
        names,
        list(map(_decode_geometry, message.geometries)),
        geometry_of,
        removed,
        checks.check_access(decode(RouteInfo, message.access)),
        decode(Numbering, message.numbering, rates=rates),
        tuple(decode(OldSnapshot, old) for old in message.old_snapshots),
    )


def _decode_records(message: pb.Manifest) -> Ints:
    column_bytes = 8 * GUARD
    numbers = checks.inflate(message.numbers, column_bytes * limits.MAX_TENSORS, MANIFEST)
    count, rest = divmod(len(numbers), column_bytes)
    guards = message.guards if message.HasField("guards") else None
    if rest or (guards is not None and len(guards) != 8 * (FIELDS - GUARD) * count):
        raise malformed(MANIFEST, "a table is not whole")
    records: Ints = np.frombuffer(numbers, "<i8").reshape(GUARD, count).cumsum(1)
    checks.check_records(records)
    if guards is None:
        return records
    return np.concatenate([records, np.frombuffer(guards, "<i8").reshape(FIELDS - GUARD, count)])


def _decode_geometry(m: pb.Geometry) -> Geometry:
    # A repeated field gives a slice of itself faster than it iterates.
    shape, strides = tuple(m.shape[:]), tuple(m.strides[:])
    box = Box(tuple(m.offset[:]), tuple(m.length[:]))
    flags = m.conj, m.neg, m.frozen, m.direct
    return checks.check_geometry(Geometry(shape, m.dtype, box, strides, *flags, m.export[:8]))


@lru_cache(4)
def _decode_described(data: bytes) -> tuple[list[str], tuple[int, ...], int]:
    """The names, the index of each name's geometry, and how many geometries that implies.

    The result is cached because the ranks of a regular layout all send the same bytes.
    """
    if not data:
        return [], (), 0
    packed = checks.inflate(data, limits.MAX_INDEX_BYTES, MANIFEST)
    described = parse_msgpack(packed, MANIFEST, most_values=2 * limits.MAX_TENSORS + 2)
    names, geometry_of = check_form(described, ([str], [int]), MANIFEST)
    used = set(geometry_of)
    if len(names) != len(geometry_of) or used != set(range(len(used))):
        raise malformed(MANIFEST, "its names and geometries do not match")
    limits.check_name(max(names, key=len, default=""))
    return list(map(_shared, names)), geometry_of, len(used)

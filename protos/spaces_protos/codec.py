"""The protobuf forms of the manifest's records."""

from __future__ import annotations

import zlib
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np

from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.arrays import Ints, ints, signed
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import Strided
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
from spaces_core.numbering import Numbering, Pace
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb

_Columns = tuple[Ints, list[str], list[Geometry], list[int]]

# The ranks of a large job repeat the same names, so they share those objects.
_shared = lru_cache(1 << 14)(str)


def encode_state(state: State) -> pb.State:
    return pb.State(stamp=state.sequence, epoch=state.free_count, revision=state.manifest_version)


def decode_state(message: pb.State) -> State:
    return State(message.stamp, message.epoch, message.revision)


def encode_roster(roster: Roster) -> pb.Roster:
    members = [pb.Member(**member._asdict()) for member in roster.members]
    name, run_id, _, rank, mutual = roster
    return pb.Roster(name=name, id=run_id, members=members, rank=rank, mutual_tls=mutual)


def decode_roster(message: pb.Roster) -> Roster:
    members = tuple(Member(m.rank, m.address, m.incarnation, m.host) for m in message.members)
    return Roster(message.name, message.id, members, message.rank, message.mutual_tls)


def decode_relay(message: pb.Relay) -> Relay:
    return Relay(message.address, message.incarnation, message.host, message.offer)


def encode_manifest(manifest: Manifest, *, guards: bool, level: int = 1) -> pb.Manifest:
    """With `columns`. `level` is zlib's."""
    message, records = _envelope(manifest)
    columns, numbers = message.columns, records[:GUARD].astype("<i8", order="C")
    numbers[:, 1:] -= records[:GUARD, :-1]
    columns.numbers = zlib.compress(numbers.tobytes(), level)
    if guards:
        columns.guards = records[GUARD:].astype("<i8", copy=False).tobytes()
    if manifest.names:
        columns.described = zlib.compress(
            msgpack.packb([manifest.names, manifest.geometry_of]), level
        )
    for geometry in manifest.geometries:
        flags = {"frozen": geometry.frozen, "direct": geometry.direct, "export": geometry.export}
        columns.geometries.add(**_fields(geometry), **flags)
    return message


def encode_pieces(manifest: Manifest) -> pb.Manifest:
    """With `pieces`, from a manifest that describes all its records and lists removed ids."""
    message, records = _envelope(manifest)
    fields = list(map(_fields, manifest.geometries))
    for name, at, record in zip(manifest.names, manifest.geometry_of, records.T.tolist()):
        _, piece_id, version, address, guard, storage_address, storage_bytes, _ = record
        message.pieces.add(
            **fields[at],
            id=piece_id,
            name=name,
            frozen_version=version if manifest.geometries[at].frozen else None,
            address=address if manifest.geometries[at].direct else 0,
            guard=guard if manifest.geometries[at].direct else 0,
            storage_address=storage_address % 2**64,
            storage_bytes=storage_bytes,
        )
    return message


def decode_manifest(message: pb.Manifest) -> Manifest:
    """Of either form."""
    decode = _decode_columns if message.HasField("columns") else _decode_pieces
    return Manifest(
        decode_state(message.state),
        message.complete,
        *decode(message),
        message.removed[:],
        RouteInfo(*(getattr(message.access, field) for field in RouteInfo._fields)),
        _decode_numbering(message.numbering),
        tuple(OldSnapshot(m.version, m.first_id, m.last_id, m.held) for m in message.old_snapshots),
    )


def _encode_numbering(numbering: Numbering) -> pb.Numbering:
    fields = numbering._asdict()
    fields["paces"] = [pb.Pace(**pace._asdict()) for pace in numbering.paces]
    return pb.Numbering(**fields)


def _decode_numbering(message: pb.Numbering) -> Numbering:
    fields = {field: getattr(message, field) for field in Numbering._fields}
    fields["paces"] = tuple(Pace(p.version, p.collectives, p.per_version) for p in message.paces)
    return Numbering(**fields)


def _envelope(manifest: Manifest) -> tuple[pb.Manifest, Ints]:
    """A message with no pieces yet, and their records. Those have addresses if a route uses any."""
    message = pb.Manifest(
        state=encode_state(manifest.state),
        complete=manifest.complete,
        removed=manifest.removed,
        access=pb.Access(**manifest.access._asdict()),
        numbering=_encode_numbering(manifest.numbering),
        old_snapshots=[pb.OldSnapshot(**old._asdict()) for old in manifest.old_snapshots],
    )
    records = manifest.records
    if not (manifest.access.pid or manifest.access.export_socket):
        records = records.copy()
        records[ADDRESS:] = 0
    return message, records


def _fields(geometry: Geometry) -> dict[str, Any]:
    shape, dtype, (offset, length), strides, conj, neg, *_ = geometry
    return {
        "shape": shape,
        "dtype": dtype,
        "offset": offset,
        "length": length,
        "strides": strides,
        "conj": conj,
        "neg": neg,
    }


def _geometry(m: pb.Geometry | pb.Piece, frozen: bool, direct: bool, export: str = "") -> Geometry:
    # A repeated field gives a slice of itself faster than it iterates.
    box, strides = Box(tuple(m.offset[:]), tuple(m.length[:])), tuple(m.strides[:])
    return Geometry(tuple(m.shape[:]), m.dtype, box, strides, m.conj, m.neg, frozen, direct, export)


@lru_cache(4)
def _described(data: bytes) -> tuple[list[str], list[int]]:
    """The ranks of a regular layout all send the same bytes."""
    names, geometry_of = msgpack.unpackb(zlib.decompress(data)) if data else ([], [])
    return list(map(_shared, names)), geometry_of


def _decode_columns(message: pb.Manifest) -> _Columns:
    columns = message.columns
    records = np.frombuffer(zlib.decompress(columns.numbers), "<i8").reshape(GUARD, -1).cumsum(1)
    if columns.HasField("guards"):
        records = np.concatenate(
            [records, np.frombuffer(columns.guards, "<i8").reshape(FIELDS - GUARD, -1)]
        )
    names, geometry_of = _described(columns.described)
    geometries = [_geometry(one, one.frozen, one.direct, one.export) for one in columns.geometries]
    return records, names, geometries, geometry_of


def _decode_pieces(message: pb.Manifest) -> _Columns:
    """Each piece is an entry of its own."""
    records, names, geometry_of = [], [], []
    geometries: dict[Geometry, int] = {}
    for p in sorted(message.pieces, key=attrgetter("id")):
        geometry, address = _geometry(p, p.HasField("frozen_version"), p.address != 0), p.address
        if not address:
            extent = Strided(0, geometry.box.length, geometry.strides, 1).extent
            if extent * ITEMSIZE.get(p.dtype, 0) == p.storage_bytes:
                address = signed(p.storage_address)
        guard = p.guard, signed(p.storage_address), p.storage_bytes
        records.append((p.id, p.id, p.frozen_version, address, *guard, 0))
        names.append(_shared(p.name))
        geometry_of.append(geometries.setdefault(geometry, len(geometries)))
    return ints(records).reshape(-1, FIELDS).T, names, list(geometries), geometry_of

"""Checks what a peer says of itself and of its pieces, before a reader relies on any of it."""

from __future__ import annotations

import re
import zlib
from functools import lru_cache
from math import prod

import numpy as np

from spaces_core import limits
from spaces_core.documents import malformed
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import SettingError
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import (
    FROZEN_VERSION,
    LAYOUT_ID,
    PIECE_ID,
    Geometry,
    Member,
    Relay,
    Roster,
    RouteInfo,
)
from spaces_core.net.network import split_address

MANIFEST = "A manifest"
# A manifest must not lead a reader to some other program's socket.
_SOCKET = re.compile("(spaces-[0-9a-f]{32})?")
_INT64 = 1 << 63


def inflate(data: bytes, most: int, what: str) -> bytes:
    """Decompress, but never to more than `most` bytes."""
    stream = zlib.decompressobj()
    try:
        result = stream.decompress(data, most + 1)
    except zlib.error as error:
        raise malformed(what, str(error)) from None
    limits.check_amount(len(result), most, what, "bytes or more")
    if not stream.eof:
        raise malformed(what, "it is cut short")
    return result


def check_records(records: Ints) -> None:
    if records.shape[1]:
        layout_ids, lowest = records[LAYOUT_ID], records.min(1).tolist()
        if np.count_nonzero(layout_ids[1:] <= layout_ids[:-1]):
            raise malformed(MANIFEST, "its layout ids do not rise")
        if min(lowest[LAYOUT_ID], lowest[PIECE_ID]) < 1 or lowest[FROZEN_VERSION] < 0:
            raise malformed(MANIFEST, "an id or a version is out of range")


# Most ranks, and most manifests of one rank, repeat the same few geometries.
@lru_cache(1024)
def check_geometry(geometry: Geometry) -> Geometry:
    shape, dtype, (offset, length), strides = geometry[:4]
    limits.check_shape(shape, "a tensor in a manifest")
    if dtype not in ITEMSIZE:
        raise malformed(MANIFEST, f"it has the unknown dtype {dtype[:40]!r}")
    if dtype == VALUE:
        limits.check_amount(prod(shape), limits.MAX_MESSAGE_BYTES, "A plain value", "bytes")
    if not len(shape) == len(offset) == len(length) == len(strides):
        raise malformed(MANIFEST, "a piece and its tensor differ in their number of dimensions")
    if any(start + count > size for start, count, size in zip(offset, length, shape)):
        raise malformed(MANIFEST, "a piece lies outside its tensor")
    reach = sum(max(count - 1, 1) * stride for count, stride in zip(length, strides))
    if all(length) and reach * ITEMSIZE[dtype] >= _INT64:
        raise malformed(MANIFEST, "a piece's strides reach beyond any memory")
    return geometry


@lru_cache(1024)
def check_access(access: RouteInfo) -> RouteInfo:
    is_in_range = access.stream_port < 1 << 16 and access.pid < 1 << 31 and access.words < 1 << 62
    if not is_in_range or access.size_word > 256 or access.size_word % 8:
        raise malformed(MANIFEST, "a port, a PID or an address is out of range")
    if not _SOCKET.fullmatch(access.export_socket) or len(access.export_key) > 64:
        raise malformed(MANIFEST, "it names a socket that is not one of this library's")
    return access


def check_peer(peer: Member | Relay) -> None:
    what = "The description of a rank or a relay"
    longest = max(len(peer.address), len(peer.host))
    limits.check_amount(longest, limits.MAX_NAME_BYTES, what, "characters in a name")
    try:
        # The socket module encodes a host so, and raises no OSError if that fails.
        split_address(peer.address)[0].encode("idna")
        is_address = peer.address.isprintable()
    except (SettingError, UnicodeError):
        is_address = False
    if not is_address:
        raise malformed(what, f"{peer.address[:100]!r} is not host:port")


def check_roster(roster: Roster) -> Roster:
    what, size = "The list of a space's ranks", len(roster.members)
    longest = max(len(roster.name), len(roster.id))
    limits.check_amount(longest, limits.MAX_NAME_BYTES, what, "characters in a name")
    if roster.rank >= size or [member.rank for member in roster.members] != list(range(size)):
        raise malformed(what, "ranks are missing or out of order")
    for member in roster.members:
        check_peer(member)
    return roster

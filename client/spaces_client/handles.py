"""A view as a few bytes that another process of the same space can turn back into it."""

from __future__ import annotations

import zlib
from math import prod
from typing import Any, NamedTuple

import msgpack

from spaces_client.plan.views import NO_AXIS, Span, View, ViewPart
from spaces_core.documents import check_form, parse_msgpack
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import LayoutError, ProtocolError
from spaces_core.geometry.boxes import Shape
from spaces_core.limits import (
    MAX_DIMS,
    MAX_REPLY_BYTES,
    PROTOCOL,
    check_amount,
    check_name,
    check_protocol,
    check_shape,
)
from spaces_core.manifest import Roster, TensorInfo

_CHECKSUM_BYTES = 4
_FIELDS = str, str, int, str, tuple | None, bool
_VIEW = [int], str, [((str, [int], str), [(int, int, int, int)], [int])]


class Handle(NamedTuple):
    name: str
    # None for a whole tensor whose shape is not fixed yet.
    view: View | None
    # Whether the view takes on any new shape and dtype of its name.
    follows: bool


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "big")


def encode(handle: Handle, roster: Roster) -> bytes:
    body: bytes = msgpack.packb([PROTOCOL, roster.name, roster.id, len(roster.members), *handle])
    return _checksum(body) + body


def decode(data: bytes, roster: Roster) -> Handle:
    try:
        raw = bytes(memoryview(data))
        body = raw[_CHECKSUM_BYTES:]
        if raw[:_CHECKSUM_BYTES] != _checksum(body):
            raise ValueError("its checksum is wrong")
        check_amount(len(body), MAX_REPLY_BYTES, "it", "bytes")
        protocol, *fields = parse_msgpack(body, "it")
        check_protocol(protocol if isinstance(protocol, int) else None)
        space, space_id, world_size, name, view, follows = check_form(fields, _FIELDS, "it")
        check_name(name)
        handle = Handle(name, None if view is None else _view(view), follows)
    except (TypeError, ValueError) as error:
        raise ProtocolError(
            f"This is not a whole handle: {str(error).rstrip('.')}. Pass the bytes that handle() "
            "gave."
        ) from None
    if (space_id, world_size) != (roster.id, len(roster.members)):
        raise LayoutError(
            f"The handle of {name!r} is from the space {space!r} (id {space_id}, world size "
            f"{world_size}), but this is {roster.name!r} (id {roster.id}, world size "
            f"{len(roster.members)}). Restore it in the space that made it, or use get_tensor()."
        )
    return handle


def _view(fields: Any) -> View:
    """Reads trust a view to stay inside its tensors and its destination, so check that here."""
    shape, dtype, parts = check_form(fields, _VIEW, "its view")
    view = View(check_shape(shape, "its view"), dtype, tuple(_part(*part) for part in parts))
    volume = sum(prod(span.length for span in part.spans) for part in view.parts)
    if dtype not in ITEMSIZE or volume != view.numel:
        raise ValueError("its parts do not make up its shape")
    if not all(part.info.dtype == dtype and _fits(part, view.shape) for part in view.parts):
        raise ValueError("a part lies outside its tensor or its view")
    return view


def _part(info: Any, spans: Any, origin: Any) -> ViewPart:
    name, shape, dtype = info
    check_name(name)
    check_amount(len(spans), MAX_DIMS, "a part", "dimensions")
    info = TensorInfo(name, check_shape(shape, "a part"), dtype)
    return ViewPart(info, tuple(Span(*span) for span in spans), origin)


def _fits(part: ViewPart, shape: Shape) -> bool:
    """Whether a part lies inside its own tensor, and inside a view of this shape."""
    lengths = {span.axis: span.length for span in part.spans if span.axis != NO_AXIS}
    return (
        (len(part.spans), len(part.origin)) == (len(part.info.shape), len(shape))
        and lengths.keys() <= set(range(len(shape)))
        and prod(lengths.values()) == prod(span.length for span in part.spans)
        and all(
            start >= 0 and step > 0 and length > 0 and start + (length - 1) * step < size
            for (start, step, length, _), size in zip(part.spans, part.info.shape)
        )
        and all(
            0 <= at <= shape[axis] - lengths.get(axis, 1) for axis, at in enumerate(part.origin)
        )
    )

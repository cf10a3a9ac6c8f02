"""Counts a request's fields before protobuf parses it, since two bytes can become sixty."""

from contextlib import suppress

from spaces_core.errors import LimitError, ProtocolError
from spaces_core.limits import MAX_REGIONS

# A request of this size is cheap to parse, whatever it holds.
_SHORT_BYTES = 1 << 20
# Each region is a field, and no request has more than a few others.
_MOST_FIELDS = MAX_REGIONS + 16
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def check_request_fields(data: bytes) -> None:
    if len(data) <= _SHORT_BYTES:
        return
    at = 0
    with suppress(IndexError, KeyError):
        for _ in range(_MOST_FIELDS):
            tag, at = _varint(data, at)
            if tag & 7 in (_VARINT, _WITH_LENGTH):
                number, at = _varint(data, at)
                at += number if tag & 7 == _WITH_LENGTH else 0
            else:
                at += _FIXED_BYTES[tag & 7]
            if at == len(data):
                return
        raise LimitError(
            f"The request has more than {MAX_REGIONS:,} regions or other fields, which is the "
            "limit. Split it."
        )
    raise ProtocolError("The request is not a valid message of spaces.proto.")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at this offset, and the offset after it."""
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, at
    raise IndexError("A number has more than ten bytes.")

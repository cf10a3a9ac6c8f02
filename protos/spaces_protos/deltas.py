"""A delta: the elements of one region that differ from an older version, and the region's checksum.

docs/reference/protocol.md gives the layout.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spaces_core.errors import ProtocolError
from spaces_core.geometry.arrays import Ints

Elements = NDArray[Any]

# A larger region gets no delta.
MAX_REGION_BYTES = 8 << 20
# The count of changed elements, or -1. The count of long gaps. The CRC-32 of the new region.
_HEADER = struct.Struct("<iII")
HEADER_BYTES = _HEADER.size
NO_DELTA = _HEADER.pack(-1, 0, 0)
_LONG = 255


def element_type(itemsize: int) -> np.dtype[Any]:
    """One that compares bits, so that NaN equals itself and -0.0 differs from 0.0."""
    return np.dtype(f"{'u' if itemsize <= 8 else 'V'}{itemsize}")


def pays(share: float, itemsize: int) -> bool:
    """A changed element takes its own bytes and one more. That may be half of the region's."""
    return 2 * share * (itemsize + 1) <= itemsize


def expected_ratio(share: float, itemsize: int) -> float:
    """The bytes that travel for each of a tensor's, if that share changes at random places."""
    each = itemsize + 1 + 4 * (1 - share) ** (_LONG - 1)
    return share * each / itemsize if pays(share, itemsize) else 1.0


def encode(positions: Ints, values: Elements, checksum: int) -> bytes:
    """The positions rise."""
    gaps = np.diff(positions, prepend=0).astype("<u4")
    long = gaps[gaps >= _LONG]
    short = np.minimum(gaps, _LONG).astype(np.uint8)
    header = _HEADER.pack(len(positions), len(long), checksum)
    return b"".join([header, values.tobytes(), long.tobytes(), short.tobytes()])


class Header(NamedTuple):
    changed: int
    long_gaps: int
    checksum: int

    @staticmethod
    def of(data: bytes | bytearray, elements: int) -> Header:
        header = Header(*_HEADER.unpack_from(data))
        if header.changed > elements or header.long_gaps > max(header.changed, 0):
            raise ProtocolError("A delta lists more elements than its region has.")
        return header

    def body_bytes(self, itemsize: int) -> int:
        return max(self.changed, 0) * (itemsize + 1) + 4 * self.long_gaps

    def apply(self, body: bytes | bytearray, elements: Elements) -> None:
        values = np.frombuffer(body, elements.dtype, self.changed)
        long = np.frombuffer(body, "<u4", self.long_gaps, values.nbytes)
        short = np.frombuffer(body, np.uint8, self.changed, values.nbytes + long.nbytes)
        gaps = short.astype(np.int64)
        try:
            gaps[short == _LONG] = long
            elements[gaps.cumsum()] = values
        except (ValueError, IndexError):
            raise ProtocolError("A delta does not fit its region.") from None

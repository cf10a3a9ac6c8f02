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
# The count of changed elements or -1, the count of long gaps, and the CRC-32 of the new region.
_HEADER = struct.Struct("<iII")
HEADER_BYTES = _HEADER.size
NO_DELTA = _HEADER.pack(-1, 0, 0)
_LONG = 255


def element_type(itemsize: int) -> np.dtype[Any]:
    """A NumPy type that compares bits, so that NaN equals itself and -0.0 differs from 0.0."""
    return np.dtype(f"{'u' if itemsize <= 8 else 'V'}{itemsize}")


def pays(share: float, itemsize: int) -> bool:
    """Whether a delta is at most half of the region's size, if this share of it has changed.

    A changed element takes its own bytes, and one more byte for its position.
    """
    return 2 * share * (itemsize + 1) <= itemsize


def expected_ratio(share: float, itemsize: int) -> float:
    """The bytes that travel for each byte of a tensor, if this share changes at random places."""
    each = itemsize + 1 + 4 * (1 - share) ** (_LONG - 1)
    return share * each / itemsize if pays(share, itemsize) else 1.0


def encode(positions: Ints, values: Elements, checksum: int) -> bytes:
    """Make a delta of the new `values` at `positions`, which must be in rising order."""
    gaps = np.diff(positions, prepend=0).astype("<u4")
    long = gaps[gaps >= _LONG]
    short = np.minimum(gaps, _LONG).astype(np.uint8)
    header = _HEADER.pack(len(positions), len(long), checksum)
    return b"".join([header, values.tobytes(), long.tobytes(), short.tobytes()])


class Header(NamedTuple):
    """The start of a delta. `changed` is -1 if the holder has no delta for the region."""

    changed: int
    long_gaps: int
    checksum: int

    @staticmethod
    def of(data: bytes | bytearray, elements: int) -> Header:
        """Parse and check the header of a delta for a region of so many elements."""
        header = Header(*_HEADER.unpack_from(data))
        if header.changed > elements or header.long_gaps > max(header.changed, 0):
            raise ProtocolError("A delta lists more elements than its region has.")
        return header

    def body_bytes(self, itemsize: int) -> int:
        return max(self.changed, 0) * (itemsize + 1) + 4 * self.long_gaps

    def apply(self, body: bytes | bytearray, elements: Elements) -> None:
        """Write the changes that follow this header into the region's elements."""
        values = np.frombuffer(body, elements.dtype, self.changed)
        long = np.frombuffer(body, "<u4", self.long_gaps, values.nbytes)
        short = np.frombuffer(body, np.uint8, self.changed, values.nbytes + long.nbytes)
        gaps = short.astype(np.int64)
        try:
            gaps[short == _LONG] = long
            elements[gaps.cumsum()] = values
        except (ValueError, IndexError):
            raise ProtocolError("A delta does not fit its region.") from None

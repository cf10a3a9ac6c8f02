"""CRC-32s by block, so that a part of a chunk can be read and checked.

A chunk's bytes are cut into equal blocks, of which the last may be shorter. What is kept for each
is the CRC of all bytes up to its end. So one pass gives both them and the CRC that the zip format
wants, and any run of blocks is checked by going on from the CRC before it.
"""

from __future__ import annotations

import struct

# The same CRC as the standard library's, and four times as fast.
from zlib_ng.zlib_ng import crc32 as crc32

BLOCK_BYTES = 256 << 10


def block_bytes(size: int, count: int) -> int:
    return -(-size // count)


def unpack(earlier: bytes, crc: int) -> tuple[int, ...]:
    return *struct.unpack(f"<{len(earlier) // 4}I", earlier), crc


class RunningCrc:
    def __init__(self, size: int) -> None:
        # A power of two, so that halves and quarters of the chunk start where blocks do.
        self._count = 1 << max(0, (size - 1) // BLOCK_BYTES).bit_length()
        self._left = self._block = block_bytes(size, self._count)
        self.crc, self._ends = 0, list[int]()

    def update(self, data: memoryview) -> None:
        while data:
            head, data = data[: self._left], data[self._left :]
            self.crc, self._left = crc32(head, self.crc), self._left - len(head)
            if not self._left:
                self._ends.append(self.crc)
                self._left = self._block

    def earlier(self) -> bytes:
        """Rounding may leave the last blocks of a huge chunk empty."""
        ends = self._ends + [self.crc] * (self._count - len(self._ends))
        return struct.pack(f"<{self._count - 1}I", *ends[:-1])

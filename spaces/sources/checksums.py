"""CRC-32s by block, so that a part of a chunk can be read and checked.

A chunk's bytes are cut into equal blocks, of which the last may be shorter. For each block, the
checkpoint keeps the CRC of all of the chunk's bytes up to that block's end. So one pass gives both
these CRCs and the one that the zip format needs. To check any run of blocks, a reader continues
from the CRC of the block before them.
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
    """Computes the CRCs of a chunk of `size` bytes while it is being written."""

    def __init__(self, size: int) -> None:
        # A power of two, so that halves and quarters of the chunk start where blocks do.
        self._count = 1 << max(0, (size - 1) // BLOCK_BYTES).bit_length()
        self._left = self._block = block_bytes(size, self._count)
        self.crc, self._ends = 0, list[int]()

    def update(self, data: memoryview) -> None:
        if self._count == 1:
            self.crc = crc32(data, self.crc)
            return
        while data:
            head, data = data[: self._left], data[self._left :]
            self.crc, self._left = crc32(head, self.crc), self._left - len(head)
            if not self._left:
                self._ends.append(self.crc)
                self._left = self._block

    def earlier(self) -> bytes:
        """The packed CRCs of all blocks but the last, whose CRC is `crc`."""
        if self._count == 1:
            return b""
        # Rounding may leave the last blocks of a huge chunk empty.
        ends = self._ends + [self.crc] * (self._count - len(self._ends))
        return struct.pack(f"<{self._count - 1}I", *ends[:-1])

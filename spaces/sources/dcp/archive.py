"""The bytes around a tensor's own that make it a `torch.save` archive.

The archive is an uncompressed zip file whose last member is the tensor's storage. That member's CRC
follows its data, so the head can be written before the data is known. Sizes are always in zip64
form: one layout serves every size.
"""

from __future__ import annotations

import struct
import sys
import zlib
from functools import lru_cache
from math import prod
from typing import NamedTuple

from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Shape, row_major

_ALIGNMENT = 64
# Smaller data is not worth a frame of its own for each place in a file.
_LEAST_ALIGNED_BYTES = 64 << 10
_ZIP64, _SEE_ZIP64 = 45, 0xFFFFFFFF
_CRC_FOLLOWS = 8
_FIRST_DAY = 0x21
_STORAGE = b"archive/data/0"
_SMALL_MEMBERS = b"archive/data.pkl", b"archive/byteorder", b"archive/version"
# The small members have sizes of 32 bits.
MOST_PICKLED = 1 << 30


def _pickled(shape: Shape, dtype: str) -> bytes:
    """_rebuild_tensor_v3(storage "0", 0, shape, strides, False, OrderedDict(), dtype)."""

    def text(value: bytes) -> bytes:
        return b"X" + struct.pack("<I", len(value)) + value

    def number(value: int) -> bytes:
        return b"\x8a\x08" + struct.pack("<q", value)

    def numbers(values: Shape) -> bytes:
        return b"(" + b"".join(map(number, values)) + b"t"

    storage = (
        *(text(b"storage"), b"ctorch.storage\nUntypedStorage\n", text(b"0"), text(b"cpu")),
        number(prod(shape) * ITEMSIZE[dtype]),
    )
    arguments = (
        *(b"(", *storage, b"tQ", number(0), numbers(shape), numbers(row_major(shape))),
        *(b"\x89ccollections\nOrderedDict\n)R", f"ctorch\n{dtype}\n".encode()),
    )
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v3\n(" + b"".join(arguments) + b"tR."


def _fields(name: bytes, flags: int, crc: int, size: int, extra: bytes) -> bytes:
    """What a member's local header and its entry in the directory have in common."""
    numbers = (_ZIP64, flags, 0, 0, _FIRST_DAY, crc, size, size, len(name), len(extra))
    return struct.pack("<5H3I2H", *numbers)


def _listed(name: bytes, flags: int, crc: int, size: int, offset: int, extra: bytes) -> bytes:
    rest = struct.pack("<3H2I", 0, 0, 0, 0, offset)
    fields = _fields(name, flags, crc, size, extra)
    return b"PK\x01\x02" + struct.pack("<H", _ZIP64) + fields + rest + name + extra


class ArchiveFrame(NamedTuple):
    head: bytes
    # The bytes of the data.
    size: int
    # The rest, cut at the two places where the data's CRC goes.
    around_crc: tuple[bytes, ...]

    def tail(self, crc: int) -> bytes:
        return struct.pack("<I", crc).join(self.around_crc)


def _small_members(pickled: bytes) -> tuple[bytes, bytes]:
    """The members that every archive has, and their entries in the directory."""
    contents = pickled, sys.byteorder.encode(), b"3\n"
    head = directory = b""
    for name, data in zip(_SMALL_MEMBERS, contents):
        crc = zlib.crc32(data)
        directory += _listed(name, 0, crc, len(data), len(head), b"")
        head += b"PK\x03\x04" + _fields(name, 0, crc, len(data), b"") + name + data
    return head, directory


def _end(count: int, length: int, start: int) -> bytes:
    """What follows a directory of `count` entries and `length` bytes, which begins at `start`."""
    return (
        struct.pack(
            "<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, length, start
        )
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + length, 1)
        + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, length, _SEE_ZIP64, 0)
    )


def of_pickle(pickled: bytes) -> bytes:
    """The whole archive of a value that holds no tensor, given its pickle."""
    head, directory = _small_members(pickled)
    return head + directory + _end(len(_SMALL_MEMBERS), len(directory), len(head))


def frame(shape: Shape, dtype: str, offset: int = 0) -> ArchiveFrame:
    """The frame of a record that begins at `offset` in its file.

    Large data is aligned in the file as a tensor is in memory, or the kernel copies it more slowly.
    """
    usual = _frame(shape, dtype, 0)
    return usual if usual.size < _LEAST_ALIGNED_BYTES else _frame(shape, dtype, offset % _ALIGNMENT)


@lru_cache(maxsize=1024)
def _frame(shape: Shape, dtype: str, offset: int) -> ArchiveFrame:
    head, directory = _small_members(_pickled(shape, dtype))
    size = prod(shape) * ITEMSIZE[dtype]
    sizes = struct.pack("<2H2Q", 1, 16, size, size)
    entry = _listed(_STORAGE, _CRC_FOLLOWS, 0, _SEE_ZIP64, len(head), sizes)
    padding = -(offset + len(head) + 30 + len(_STORAGE) + len(sizes) + 4) % _ALIGNMENT
    extra = sizes + b"FB" + struct.pack("<H", padding) + bytes(padding)
    head += b"PK\x03\x04" + _fields(_STORAGE, _CRC_FOLLOWS, 0, _SEE_ZIP64, extra) + _STORAGE + extra

    end = _end(len(_SMALL_MEMBERS) + 1, len(directory + entry), len(head) + size + 24)
    between = struct.pack("<2Q", size, size) + directory + entry[:16]
    return ArchiveFrame(head, size, (b"PK\x07\x08", between, entry[20:] + end))

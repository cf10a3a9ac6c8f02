"""The `torch.save` archives that stock DCP writes: where their data lies, and how to check them."""

from __future__ import annotations

import io
import struct
import sys
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from spaces.sources.pickles.archive_format import STORAGE_CLASSES, open_archive
from spaces.sources.pickles.machine import Machine
from spaces.sources.ranges import Extent
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Shape, row_major

# Everything in a record, apart from the data, lies within this many bytes of its two ends.
END_BYTES = 2048

_HEADER_BYTES = 30
_BLOCK_BYTES = 1 << 20
_BUILDERS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")


class _Ends(io.BytesIO):
    """A record of which only the ends are known. Reading the middle gives too few bytes."""

    def __init__(self, head: bytes, tail: bytes, size: int) -> None:
        self._head, self._tail, self._size, self._at = head, tail, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        start = self._at - (self._size - len(self._tail))
        data = self._tail[start:] if start >= 0 else self._head[self._at :]
        data = data if size is None or size < 0 else data[:size]
        self._at += len(data)
        return data


def find_data(record: Extent, head: bytes, tail: bytes, shape: Shape, dtype: str) -> Extent | None:
    """Find a tensor's bytes, given the ends of its record. None unless they are row-major."""
    try:
        with zipfile.ZipFile(_Ends(head, tail, record.size)) as archive:
            root = archive.namelist()[0].partition("/")[0]
            if any(one.compress_type != zipfile.ZIP_STORED for one in archive.infolist()):
                return None
            described = _described(archive.read(f"{root}/data.pkl"))
            storage, offset, size, strides, _, _, *more = described.args
            _, kind, key, _, _ = storage.args
            order = archive.read(f"{root}/byteorder").decode()
            member = archive.getinfo(f"{root}/data/" + key)
        lengths = struct.unpack_from("<2H", head, member.header_offset + _HEADER_BYTES - 4)
        spellings = [f"torch.{dtype}"], [f"torch.{STORAGE_CLASSES.get(dtype)}"]
        is_plain = (
            described.name in _BUILDERS
            and ([one.name for one in more] or [kind.name]) in spellings
            and (offset, tuple(size), order) == (0, shape, sys.byteorder)
            and all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape)))
            and 0 <= member.header_offset <= record.size - member.file_size - sum(lengths)
            and member.file_size == prod(shape) * ITEMSIZE[dtype]
        )
    except Exception:
        # Loading it the slow way will say what is wrong, if anything is.
        return None
    start = record.start + member.header_offset + _HEADER_BYTES + sum(lengths)
    # torch.serialization.set_crc32_options(False) writes zeros.
    crcs = (member.CRC,) if member.CRC else ()
    return Extent(record.file, start, member.file_size, crcs) if is_plain else None


@lru_cache(256)
def _described(pickled: bytes) -> Any:
    """Records of one shape and dtype have the same pickle. Do not change the result."""
    return Machine(pickled).run()


def check(record: bytes) -> None:
    """Test the zip CRCs, which torch.load ignores."""
    with open_archive(record) as archive:
        for member in archive.infolist():
            with archive.open(member) as stream:
                while stream.read(_BLOCK_BYTES):
                    pass


def decompress(record: bytes, transforms: Sequence[str], most: int | None) -> bytes:
    """Undo a record's stream extensions. It stops soon after `most` bytes."""
    # The extensions are torch's own code.
    from spaces.adapters import dcp

    stream, blocks, size = dcp.decoding(record, transforms), [], 0
    while most is None or size <= most:
        blocks.append(stream.read(_BLOCK_BYTES))
        if not blocks[-1]:
            break
        size += len(blocks[-1])
    return b"".join(blocks)

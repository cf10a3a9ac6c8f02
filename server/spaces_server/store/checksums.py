"""The checksums with which a rank answers a request in place of its bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby

import torch

from spaces_core.device.checksums import crc_at, crcs_of_runs, with_plain_nans
from spaces_core.device.staging import SOCKET_STAGING_BYTES, STAGING_BYTES
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import DtypeError
from spaces_server.store.packing import PackBatch, PieceBytes, pack_batches

# Gives the bytes of some batches, or raises if an update is changing them.
Pack = Callable[[Iterable[PackBatch]], Iterator[torch.Tensor]]

# The server's loop turns to its other calls after about this much work.
_TURN_BYTES, _TURN_REGIONS = 4 << 20, 256


def checksums(parts: Sequence[PieceBytes], dtype: str, pack: Pack) -> Iterator[bytes]:
    """Yield the parts' CRCs in order, a few at a time. With a `dtype`, the parts are cast first."""
    pending, covered = list[int](), 0
    for crc, (_, block) in zip(_crcs(parts, dtype, pack), parts):
        pending.append(crc)
        covered += block.nbytes
        if covered >= _TURN_BYTES or len(pending) == _TURN_REGIONS:
            yield struct.pack(f"<{len(pending)}I", *pending)
            pending, covered = [], 0
    if pending:
        yield struct.pack(f"<{len(pending)}I", *pending)


def _crcs(parts: Sequence[PieceBytes], dtype: str, pack: Pack) -> Iterator[int]:
    is_one_run = cache(lambda block: block.runs().number == 1)

    def needs_no_copy(part: PieceBytes) -> bool:
        """Live memory may be freed at any moment, so only a guarded copy may touch it."""
        stored, block = part
        return stored.geometry.frozen and stored.is_cpu and not dtype and is_one_run(block)

    for in_place, run in groupby(parts, needs_no_copy):
        if in_place:
            yield from (crc_at(stored.address + at.offset, at.nbytes) for stored, at in run)
        else:
            yield from _packed_crcs(list(run), dtype, pack)


def _packed_crcs(parts: list[PieceBytes], dtype: str, pack: Pack) -> Iterator[int]:
    if not dtype:
        batches = pack_batches(parts, SOCKET_STAGING_BYTES)
        yield from crcs_of_runs(pack(batches), (block.nbytes for _, block in parts))
        return
    size = ITEMSIZE[dtype]
    # The values must still fit a staging buffer if the cast widens them.
    most = STAGING_BYTES * min(block.itemsize for _, block in parts) // size
    chunks = (with_plain_nans(chunk) for chunk in pack(pack_batches(parts, most, dtype)))
    try:
        yield from crcs_of_runs(chunks, (at.nbytes // at.itemsize * size for _, at in parts))
    except NotImplementedError as error:
        raise DtypeError(f"The holder's torch cannot cast to {dtype}: {error}") from None

"""The checksums with which a rank answers a request in place of its bytes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from math import prod

import torch

from spaces_core.device.checksums import crc_at, crcs_of_runs, with_plain_nans
from spaces_core.device.staging import SOCKET_STAGING_BYTES, STAGING_BYTES
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import DtypeError
from spaces_server.store.packing import Alike, PackBatch, pack_batches, parts_of

# Gives the bytes of some batches, or raises if an update is changing them.
Pack = Callable[[Iterable[PackBatch]], Iterator[torch.Tensor]]

# The server's loop turns to its other calls after about this much work.
_TURN_BYTES, _TURN_REGIONS = 4 << 20, 256


def checksums(groups: Sequence[Alike], dtype: str, pack: Pack) -> Iterator[bytes]:
    """Yield the regions' CRCs in order, a few at a time. With a `dtype`, they are cast first."""
    sizes = chain.from_iterable(repeat(source.nbytes, len(pieces)) for pieces, source in groups)
    pending, covered = list[int](), 0
    for crc, nbytes in zip(_crcs(groups, dtype, pack), sizes):
        pending.append(crc)
        covered += nbytes
        if covered >= _TURN_BYTES or len(pending) == _TURN_REGIONS:
            yield struct.pack(f"<{len(pending)}I", *pending)
            pending, covered = [], 0
    if pending:
        yield struct.pack(f"<{len(pending)}I", *pending)


def _crcs(groups: Sequence[Alike], dtype: str, pack: Pack) -> Iterator[int]:
    def needs_no_copy(group: Alike) -> bool:
        """Live memory may be freed at any moment, so only a guarded copy may touch it."""
        stored, is_one_run = group.pieces[0], group.source.runs().number == 1
        return stored.geometry.frozen and stored.is_cpu and not dtype and is_one_run

    for in_place, run in groupby(groups, needs_no_copy):
        if not in_place:
            yield from _packed_crcs(list(run), dtype, pack)
            continue
        for pieces, source in run:
            starts = [stored.address + source.offset for stored in pieces]
            yield from map(crc_at, starts, repeat(source.nbytes))


def _packed_crcs(groups: list[Alike], dtype: str, pack: Pack) -> Iterator[int]:
    sizes: list[int] = []
    for pieces, source in groups:
        size = ITEMSIZE[dtype] if dtype else source.itemsize
        sizes += [prod(source.shape) * size] * len(pieces)
    if not dtype:
        yield from crcs_of_runs(pack(pack_batches(parts_of(groups), SOCKET_STAGING_BYTES)), sizes)
        return
    # The values must still fit a staging buffer if the cast widens them.
    most = STAGING_BYTES * min(source.itemsize for _, source in groups) // ITEMSIZE[dtype]
    chunks = pack(pack_batches(parts_of(groups), most, dtype))
    try:
        yield from crcs_of_runs(map(with_plain_nans, chunks), sizes)
    except NotImplementedError as error:
        raise DtypeError(f"The holder's torch cannot cast to {dtype}: {error}") from None

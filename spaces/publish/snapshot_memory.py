"""The buffers in which snapshots lie: shared with readers, page-locked for a device, and reused.

The copies of one call share a buffer. It is on loan from a pool until nothing in this process reads
from it. A reader that copies on its own checks afterwards whether its pieces were withdrawn
meanwhile, so reusing the buffer cannot give that reader wrong bytes.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from spaces_core import shared_regions
from spaces_core.device import devices
from spaces_core.device.copying import copy_all
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.strided import Strided
from spaces_core.host import memory
from spaces_core.host.buffers import GRAIN, BufferPool, starts_of
from spaces_core.host.tensors import allocate, strided_view, torch_dtype
from spaces_server.store.pieces import Shard, StoredPiece
from spaces_server.store.table import Table

# A buffer below this size is worth neither page-locking nor compacting.
_SMALL_BYTES = GRAIN // 2


class Original(NamedTuple):
    """A piece to copy, into the dtype of its `info`. Originals with equal keys share one copy."""

    shard: Shard
    key: Hashable
    # Whether the copy's values are computed from the piece's, as when an adapter is merged.
    is_computed: bool = False

    @staticmethod
    def of(piece: StoredPiece) -> Original:
        """The original for moving a piece of an existing snapshot, which is always contiguous."""
        box, size = piece.geometry.box, ITEMSIZE[piece.info.dtype]
        offset = piece.offset if box.volume else 0
        layout = Strided(0, box.length, (), size).packed()._replace(offset=offset)
        tensor = strided_view(piece.storage, layout, torch_dtype(piece.info.dtype))
        return Original(Shard(piece.info, box, tensor), (offset, box, piece.info.dtype))


# Fills the memory of each original that `is_computed`. The device's earlier kernels have ended.
Compute = Callable[[list[tuple[Original, torch.Tensor]]], None]


@dataclass(eq=False)
class _Loan:
    """One call's buffer, and how many of its bytes are still published, in all and by name."""

    address: int
    nbytes: int
    used: int = 0
    names: dict[str, int] = field(default_factory=dict)


class SnapshotMemory:
    """Only the thread that trains uses it."""

    def __init__(self, table: Table) -> None:
        self._table = table
        # Only its loans keep a pool alive. So a snapshot that is repeated has one spare buffer, and
        # that buffer is freed when the snapshot is withdrawn.
        self._pools: WeakValueDictionary[Hashable, BufferPool] = WeakValueDictionary()
        self._loans: dict[str, _Loan] = {}

    def copy(
        self,
        originals: list[Original],
        device: torch.device,
        keep: int = 1,
        compute: Compute | None = None,
    ) -> list[Shard]:
        """Copy the originals into one buffer on `device`, and return the copies in that order."""
        distinct = {original.key: original for original in originals}
        shards = [original.shard for original in distinct.values()]
        sources = [shard.tensor for shard in shards]
        kinds = [(box.length, torch_dtype(info.dtype)) for info, box, _ in shards]
        nbytes, found = starts_of(kinds)[-1], devices.devices_of(sources)
        shared = self._was_shared(originals) if keep > 1 else None
        pool = BufferPool(0, new=partial(self._new_buffer, device, shared))
        pool = self._pools.setdefault((-(-nbytes // GRAIN), device, shared), pool)
        page_lock_for = devices.CPU
        if device.type == "cpu" and nbytes >= _SMALL_BYTES:
            page_lock_for = next(iter(found), devices.CPU)
        blanks = pool.divide(kinds, page_lock_for)
        devices.wait(devices.record(found | devices.devices_of(blanks[:1])))
        if compute is None:
            copy_all(zip(blanks, sources))
        else:
            pairs = list(zip(distinct.values(), blanks))
            compute([(one, blank) for one, blank in pairs if one.is_computed])
            copy_all((blank, one.shard.tensor) for one, blank in pairs if not one.is_computed)
        copies = dict(zip(distinct, blanks))
        return [Shard(info, box, copies[key]) for (info, box, _), key, _ in originals]

    def published(self, shards: list[Shard]) -> list[list[StoredPiece]]:
        """Note that a result of `copy` has replaced its names. The result is as for `withdrawn`."""
        stragglers = self.withdrawn(shard.info.name for shard in shards)
        storage = shards[0].tensor.untyped_storage() if shards else None
        if storage is not None and storage.nbytes() >= _SMALL_BYTES:
            loan = _Loan(storage.data_ptr(), storage.nbytes())
            for (name, _, _), _, tensor in shards:
                loan.names[name] = loan.names.get(name, 0) + tensor.nbytes
                self._loans[name] = loan
            loan.used = sum(loan.names.values())
        return stragglers

    def withdrawn(self, names: Iterable[str]) -> list[list[StoredPiece]]:
        """Note that these names are gone.

        For each buffer that is now mostly unused, the result lists the pieces that remain in it.
        """
        touched = set()
        for name in names:
            loan = self._loans.pop(name, None)
            if loan is not None:
                loan.used -= loan.names.pop(name, 0)
                touched.add(loan)
        left = (list(self._pieces_in(loan)) for loan in touched if 2 * loan.used < loan.nbytes)
        return list(filter(None, left))

    def _pieces_in(self, loan: _Loan) -> Iterator[StoredPiece]:
        for name in loan.names:
            pieces = self._table.pieces(name)
            # A name that was registered anew, even in part, is no longer this snapshot's to move.
            if all(
                p.frozen_version is not None and p.storage_address == loan.address for p in pieces
            ):
                yield from pieces

    def _was_shared(self, originals: list[Original]) -> bool | None:
        """Whether readers can map the snapshot that this one replaces. None if there is none.

        A kept version stays readable only while the newer ones lie in the same kind of memory.
        """
        for shard, _, _ in originals[:1]:
            for piece in self._table.pieces(shard.info.name):
                if piece.frozen_version is not None:
                    return piece.export is not None
        return None

    def _new_buffer(self, device: torch.device, shared: bool | None, nbytes: int) -> torch.Tensor:
        if self._table.exporting and shared is not False:
            buffer = shared_regions.allocate(nbytes, device, needed=bool(shared))
            if buffer is not None:
                return buffer
        if device.type == "cpu":
            return memory.host_pages(nbytes)
        return allocate((nbytes,), torch.uint8, device)

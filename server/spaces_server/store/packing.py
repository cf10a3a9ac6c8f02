"""Copies blocks of pieces into packed bytes, without crashing if their memory is gone."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterable, Iterator

import torch

from spaces_core.dtypes import CARRIERS
from spaces_core.strided import Strided
from spaces_core.system import libc
from spaces_core.system.devices import DeviceStaging, copy_each
from spaces_core.system.iovec import MAX_VECTORS, VectorList, Vectors
from spaces_core.system.staging import STAGING_BYTES, Staging, spans_of, stageable_blocks
from spaces_server.store.pieces import StoredPiece

PieceBytes = tuple[StoredPiece, Strided]
Exclusive = Callable[[Callable[[], None]], None]

_gathered, _packed = Staging(), DeviceStaging(torch)


class PackBatch:
    """Blocks on one device that fit a staging buffer together, and so share one wait for it."""

    def __init__(self, blocks: list[PieceBytes]) -> None:
        self._blocks, self._device = blocks, blocks[0][0].storage.device
        self._sizes = [block.nbytes for _, block in blocks]
        self.nbytes = sum(self._sizes)
        self._live = any(stored.frozen_version is None for stored, _ in blocks)
        # Set by the first copy, after which the pieces' events have passed for good.
        self._views: list[torch.Tensor] | None = None

    def pack(self, exclusive: Exclusive, address: int = 0) -> int:
        """Write the bytes at `address`, or else into this thread's buffer. Gives their address.

        `exclusive` guards a copy of live memory that the kernel cannot make.
        """
        if self._device.type == "cpu" and libc.can_read_self():
            at = address = address or _packed.address
            for (stored, block), nbytes in zip(self._blocks, self._sizes):
                _read_own(stored, block, at)
                at += nbytes
            return address
        if self._live:
            exclusive(self._copy_with_torch)
        else:
            self._copy_with_torch()
        if address:
            libc.copy_memory(address, _packed.address, self.nbytes)
        return address or _packed.address

    def _copy_with_torch(self) -> None:
        events = () if self._views else (stored.ready for stored, _ in self._blocks)
        with _packed.side_stream(self._device, events) as buffer:
            if not all(stored.in_place() for stored, _ in self._blocks):
                raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))
            views = self._views or [_view(p.storage, block, p.offset) for p, block in self._blocks]
            sources = [v if v.is_contiguous() else _flat(v.contiguous()) for v in views]
            copy_each(torch, buffer[: self.nbytes].split(self._sizes), sources)
        self._views = views


def pack_batches(
    parts: Iterable[PieceBytes], max_bytes: int = STAGING_BYTES
) -> Iterator[PackBatch]:
    """The parts in their order."""
    blocks: list[PieceBytes] = []
    nbytes, device = 0, None
    for stored, source in parts:
        for block in map(source.block, stageable_blocks(source, max_bytes)):
            full = nbytes + block.nbytes > max_bytes or len(blocks) == MAX_VECTORS
            if blocks and (full or stored.storage.device != device):
                yield PackBatch(blocks)
                blocks, nbytes = [], 0
            blocks.append((stored, block))
            nbytes, device = nbytes + block.nbytes, stored.storage.device
    if blocks:
        yield PackBatch(blocks)


def _read_own(stored: StoredPiece, block: Strided, address: int) -> None:
    if block.runs().number == 1:
        remote = Vectors.one(stored.address + block.offset, block.nbytes)
        libc.read_process(os.getpid(), Vectors.one(address, block.nbytes), remote)
        return
    (spans, layout), wanted = spans_of(block), VectorList()
    wanted.add(spans, stored.address)
    libc.read_process(os.getpid(), Vectors.one(_gathered.address, wanted.nbytes), wanted.build())
    values = _view(torch.from_numpy(_gathered.array).untyped_storage(), layout, 0)
    if address % block.itemsize:
        # torch crashes on elements that are not aligned.
        values = values.contiguous()
        libc.copy_memory(address, values.data_ptr(), block.nbytes)
    else:
        packed = torch.frombuffer(libc.memory_at(address, block.nbytes), dtype=values.dtype)
        packed.view(values.shape).copy_(values)


def _view(storage: torch.UntypedStorage, block: Strided, base: int) -> torch.Tensor:
    """A block as a tensor. One that is contiguous comes as its bytes."""
    size = block.itemsize
    values = torch.empty(0, dtype=getattr(torch, CARRIERS[size]), device=storage.device)
    strides = [stride // size for stride in block.strides]
    values.set_(storage, (base + block.offset) // size, block.shape, strides)
    return _flat(values) if values.is_contiguous() else values


def _flat(values: torch.Tensor) -> torch.Tensor:
    # view() would keep the stride of a single element, and a change of dtype refuses any but 1.
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)

"""Buffers that are used again, because fresh pages cost more than a copy into them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from math import prod
from weakref import WeakSet, ref

import torch

from spaces_core.device.devices import CPU
from spaces_core.geometry.boxes import Shape, row_major
from spaces_core.host import memory
from spaces_core.host.tensors import allocate

ALIGNMENT = 64
GRAIN = 2 << 20

# The shapes and dtypes of some tensors.
Kinds = Sequence[tuple[Shape, torch.dtype]]


def starts_of(kinds: Kinds) -> list[int]:
    """The offset of each tensor in a buffer that they share, followed by the buffer's size."""
    sizes = (prod(shape) * dtype.itemsize for shape, dtype in kinds)
    return [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]


def tensors_in(buffer: torch.Tensor, kinds: Kinds, starts: Sequence[int]) -> list[torch.Tensor]:
    """Contiguous tensors at the offsets `starts_of(kinds)` in a buffer that begins its storage."""
    typed = {dtype: buffer.view(dtype) for dtype in {dtype for _, dtype in kinds}}
    strides = cache(row_major)
    return [
        typed[dtype].as_strided(shape, strides(shape), start // dtype.itemsize)
        for start, (shape, dtype) in zip(starts, kinds)
    ]


class BufferPool:
    """Lends out buffers, and keeps up to `max_bytes` of idle ones. The newest is always kept.

    Sizes are rounded up to `grain`, so that requests of nearly the same size share their buffers. A
    buffer is idle once the last tensor that uses it is gone. Threads may share a pool without a
    lock, because a buffer belongs to the thread that removes its entry from the dict.
    """

    def __init__(
        self,
        max_bytes: int,
        grain: int = GRAIN,
        new: Callable[[int], torch.Tensor] = memory.host_pages,
    ) -> None:
        self._max_bytes, self._grain, self._new = max_bytes, grain, new
        # Each buffer with a weak reference to its last loan, oldest first.
        self._buffers: dict[object, tuple[torch.Tensor, ref[torch.UntypedStorage]]] = {}
        self._closed = False
        _pools.add(self)

    @property
    def idle(self) -> list[torch.Tensor]:
        return [buffer for _, buffer in self._idle()]

    def close(self) -> None:
        self._closed = True
        self.clear()

    def clear(self) -> None:
        self._buffers.clear()

    def allocate(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A tensor that lies in a pooled buffer if it is on the CPU, and neither tiny nor huge."""
        nbytes = prod(shape) * dtype.itemsize
        if device.type != "cpu" or not self._grain // 2 <= nbytes <= self._max_bytes:
            return allocate(shape, dtype, device)
        # Detached, as autograd restricts what may be done to a view.
        return self.lend(nbytes).view(dtype).view(shape).detach()

    def divide(self, kinds: Kinds, locked_for: torch.device = CPU) -> list[torch.Tensor]:
        """Contiguous tensors of these shapes and dtypes, all in one buffer."""
        starts = starts_of(kinds)
        buffer = self.lend(starts[-1], locked_for) if starts[-1] else allocate((0,), torch.uint8)
        return tensors_in(buffer, kinds, starts)

    def lend(self, nbytes: int, locked_for: torch.device = CPU) -> torch.Tensor:
        """Lend `nbytes` bytes, page-locked for copies to or from the device `locked_for`."""
        buffer = self._take(nbytes + -nbytes % self._grain)
        memory.page_lock(buffer, locked_for)
        loan = memory.lend(buffer, nbytes, partial(self._trim, buffer))
        if not self._closed:
            self._buffers[object()] = buffer, ref(loan.untyped_storage())
        return loan

    def _idle(self) -> list[tuple[object, torch.Tensor]]:
        """The idle buffers with their keys, newest first."""
        entries = reversed(self._buffers.copy().items())
        return [(key, buffer) for key, (buffer, loan) in entries if loan() is None]

    def _take(self, nbytes: int) -> torch.Tensor:
        for key in [key for key, buffer in self._idle() if buffer.nbytes == nbytes]:
            entry = self._buffers.pop(key, None)
            if entry is not None:
                return entry[0]
        # Old buffers go before the new one comes, so that both never take memory at once.
        self._make_room(self._idle(), nbytes)
        return self._new(nbytes)

    def _trim(self, returned: torch.Tensor) -> None:
        """Drop surplus buffers when a loan ends. `returned` keeps the loan's memory until then."""
        idle = self._idle()
        if idle:
            (_, newest), *older = idle
            self._make_room(older, newest.nbytes)

    def _make_room(self, idle: list[tuple[object, torch.Tensor]], nbytes: int) -> None:
        """Drop those of the idle buffers that do not fit in the pool beside `nbytes` more."""
        for key, buffer in idle:
            nbytes += buffer.nbytes
            if nbytes > self._max_bytes:
                self._buffers.pop(key, None)


_pools: WeakSet[BufferPool] = WeakSet()


def _forget_buffers() -> None:
    """A forked child has no memory behind the buffers that its parent has pinned."""
    for pool in _pools:
        pool.clear()


os.register_at_fork(after_in_child=_forget_buffers)

"""Host buffers that are used again, because fresh pages cost more than a copy into them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from math import prod

import torch

from spaces_core.boxes import Shape, row_major
from spaces_core.system.tensors import allocate

ALIGNMENT = 64


class BufferPool:
    """Keeps idle buffers of up to `max_bytes` in all, and always the newest.

    Sizes are rounded up to `grain`, so that needs of nearly one size share their buffers. A buffer
    comes back when the last tensor that uses it is gone. That can happen on any thread, even in the
    middle of `allocate`, so there is no lock: each change to the idle ones is one dict operation.
    """

    def __init__(self, max_bytes: int, grain: int = 2 << 20) -> None:
        self._max_bytes, self._grain = max_bytes, grain
        self._idle: dict[int, torch.Tensor] = {}
        self._closed = False

    @property
    def idle(self) -> list[torch.Tensor]:
        return list(self._idle.values())

    def close(self) -> None:
        self._closed = True
        self._idle.clear()

    def allocate(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A tensor that lies in a pooled buffer if it is on the CPU, and neither tiny nor huge."""
        nbytes = prod(shape) * dtype.itemsize
        if device.type != "cpu" or not self._grain // 2 <= nbytes <= self._max_bytes:
            return allocate(shape, dtype, device)
        # Detached, as autograd restricts what may be done to a view.
        return self._lend(nbytes).view(dtype).view(shape).detach()

    def divide(self, kinds: Sequence[tuple[Shape, torch.dtype]]) -> list[torch.Tensor]:
        """Contiguous tensors of these shapes and dtypes, all in one buffer."""
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in kinds]
        starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        buffer = self._lend(starts[-1]) if starts[-1] else allocate((0,), torch.uint8)
        typed = {dtype: buffer.view(dtype) for dtype in {dtype for _, dtype in kinds}}
        strides = cache(row_major)
        return [
            typed[dtype].as_strided(shape, strides(shape), start // dtype.itemsize)
            for start, (shape, dtype) in zip(starts, kinds)
        ]

    def _lend(self, nbytes: int) -> torch.Tensor:
        buffer = self._take(nbytes + -nbytes % self._grain)
        # The new storage keeps this array alive, and nothing else does.
        loan = buffer.numpy()[:nbytes]
        weakref.finalize(loan, self._give_back, buffer)
        return torch.from_numpy(loan)

    def _take(self, nbytes: int) -> torch.Tensor:
        for key, idle in reversed(self._idle.copy().items()):
            if len(idle) == nbytes and self._idle.pop(key, None) is not None:
                return idle
        # First, so that the old and the new never take memory together.
        self._make_room(nbytes)
        return allocate((nbytes,), torch.uint8)

    def _give_back(self, buffer: torch.Tensor) -> None:
        self._make_room(len(buffer))
        if not self._closed:
            self._idle[id(buffer)] = buffer

    def _make_room(self, nbytes: int) -> None:
        for key, idle in reversed(self._idle.copy().items()):
            nbytes += len(idle)
            if nbytes > self._max_bytes:
                self._idle.pop(key, None)

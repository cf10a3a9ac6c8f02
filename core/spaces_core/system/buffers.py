"""Host buffers that are used again, because fresh pages cost more than a copy into them."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch

from spaces_core.boxes import Shape
from spaces_core.system.tensors import allocate

ALIGNMENT = 64


class Arena:
    """One buffer that is cut anew for each use, because fresh pages cost more than a copy."""

    def __init__(self, least: int = 0) -> None:
        self._least = least
        self._buffer = allocate((0,), torch.uint8)

    def divide(self, kinds: Sequence[tuple[Shape, torch.dtype]]) -> list[torch.Tensor]:
        """Contiguous tensors of these shapes and dtypes. Those of the last call become invalid."""
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in kinds]
        starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        if starts[-1] > len(self._buffer):
            # In two steps, so that the old and the new never take memory together.
            self._buffer = allocate((0,), torch.uint8)
            self._buffer = allocate((max(starts[-1], self._least),), torch.uint8)
        return [
            self._buffer[start : start + size].view(dtype).view(shape)
            for start, size, (shape, dtype) in zip(starts, sizes, kinds)
        ]


# Sizes are rounded up to this, so that batches of nearly one size share their buffers.
_GRAIN_BYTES = 2 << 20


_IDLE_BYTES = 512 << 20


class BufferPool:
    """A buffer comes back when the last tensor that uses it is gone.

    That can happen on any thread, even in the middle of `allocate`, so there is no lock: each
    change to the idle buffers is one dict operation.
    """

    def __init__(self) -> None:
        self._idle: dict[int, torch.Tensor] = {}
        self._room = _IDLE_BYTES

    def close(self) -> None:
        self._room = 0
        self._idle.clear()

    def allocate(self, shape: Shape, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        nbytes = prod(shape) * dtype.itemsize
        if device.type != "cpu" or not _GRAIN_BYTES // 2 <= nbytes <= _IDLE_BYTES:
            return allocate(shape, dtype, device)
        buffer = self._take(nbytes + -nbytes % _GRAIN_BYTES)
        # The new storage keeps this array alive, and nothing else does.
        loan = buffer.numpy()[:nbytes]
        weakref.finalize(loan, self._give_back, buffer)
        # Detached, as autograd restricts what may be done to a view.
        return torch.from_numpy(loan).view(dtype).view(shape).detach()

    def _take(self, nbytes: int) -> torch.Tensor:
        for key, buffer in reversed(self._idle.copy().items()):
            if buffer.nbytes == nbytes and self._idle.pop(key, None) is not None:
                return buffer
        return allocate((nbytes,), torch.uint8)

    def _give_back(self, buffer: torch.Tensor) -> None:
        self._idle[id(buffer)], kept = buffer, 0
        for key, idle in reversed(self._idle.copy().items()):
            if (kept := kept + idle.nbytes) > self._room:
                self._idle.pop(key, None)

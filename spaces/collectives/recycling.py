"""Reuses the large CPU buffers of earlier calls: fresh pages cost more than the copy into them."""

from __future__ import annotations

import weakref
from math import prod

import torch

from spaces_client.targets import allocate
from spaces_protos.boxes import Shape

# Sizes are rounded up to this, so that batches of nearly one size share their buffers.
_GRAIN_BYTES = 2 << 20
_IDLE_BYTES = 512 << 20


class Recycler:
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

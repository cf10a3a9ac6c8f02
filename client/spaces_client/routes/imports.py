"""An owner's exports, as mapped into this process. Each is unmapped when its last user is gone."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

import torch

from spaces_core.system import cuda, memory
from spaces_core.system.copy_threads import call_on
from spaces_core.system.devices import CPU
from spaces_core.system.finalizers import when_freed
from spaces_protos.export_messages import Described


class HostImport:
    """A read-only mapping of a memfd."""

    def __init__(self, export: Described, fd: int, released: Callable[[], object]) -> None:
        self.export, self._pages = export, memory.host_pages(export.nbytes, fd, writable=False)
        when_freed(self._pages.untyped_storage(), released)

    def place(self, device: torch.device, seconds: float) -> tuple[int, torch.device]:
        """Where it lies, for a copy into that device."""
        memory.pin(self._pages, device, read_only=True)
        return self._pages.data_ptr(), CPU


class CudaImport:
    """An allocation, opened on each device that it is copied into. The lock guards those.

    To torch it is memory of that device, so the reader needs no context on the owner's.
    """

    def __init__(
        self,
        export: Described,
        probed: set[tuple[bytes, torch.device]],
        released: Callable[[], object],
    ) -> None:
        self.export, self._probed = export, probed
        self._lock = threading.Lock()
        self._opened: dict[torch.device, torch.Tensor] = {}
        # Each opening holds this until it is closed, so that the owner frees nothing before.
        self._held = {export.id}
        when_freed(self._held, released)

    def place(self, device: torch.device, seconds: float) -> tuple[int, torch.device]:
        with self._lock:
            if device not in self._opened:
                self._opened[device] = call_on(device, partial(self._open, device), seconds)
            return self._opened[device].data_ptr(), device

    def _open(self, device: torch.device) -> torch.Tensor:
        assert self.export.probe is not None
        handle, expected = self.export.probe
        if (handle, device) not in self._probed:
            if bytes(self._map(handle, len(expected), device).tolist()) != expected:
                raise cuda.DriverError("a test read through CUDA IPC gave other bytes")
            self._probed.add((handle, device))
        return self._map(self.export.handle, self.export.nbytes, device)

    def _map(self, handle: bytes, nbytes: int, device: torch.device) -> torch.Tensor:
        close = partial(cuda.close_handle, address := cuda.open_handle(handle))
        release = partial(memory.release_on, device, close, self._held)
        return memory.bytes_at(address, nbytes, device, release)


Import = HostImport | CudaImport

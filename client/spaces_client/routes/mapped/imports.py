"""A holder's shared regions, as mapped here. Each is unmapped when its last user is gone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from spaces_client.routes.mapped.windows import LockedWindows
from spaces_core.device import cuda
from spaces_core.device.copy_threads import call_on
from spaces_core.errors import PieceGoneError
from spaces_core.host import memory
from spaces_core.threads.finalizers import when_freed
from spaces_protos.mapped_messages import Described


class HostImport:
    """A read-only mapping of a memfd."""

    def __init__(self, region: Described, fd: int, released: Callable[[], object]) -> None:
        self.region, self._pages = region, memory.host_pages(region.nbytes, fd, writable=False)
        self.windows = LockedWindows(self._pages)
        when_freed(self._pages.untyped_storage(), released)

    def open_on(self, device: torch.device, seconds: float) -> torch.Tensor:
        """Give the region's bytes, which stay mapped for as long as the tensor is held."""
        return self._pages


class _Openings(dict[torch.device, torch.Tensor]):
    """An allocation's bytes, as opened on each device."""

    def __init__(self, released: Callable[[], object]) -> None:
        # Each opening refers to this, so `released` is called only when the last one is closed.
        self.token: set[None] = set()
        when_freed(self.token, released)


class CudaImport:
    """A GPU allocation, which is opened on each device that it is copied into.

    That device's thread opens it. To torch it is then memory of that device, so the reader needs no
    context on the holder's device.
    """

    def __init__(
        self,
        region: Described,
        probed: set[tuple[bytes, torch.device]],
        released: Callable[[], object],
    ) -> None:
        self.region, self._probed = region, probed
        self._openings: _Openings | None = _Openings(released)

    def open_on(self, device: torch.device, seconds: float) -> torch.Tensor:
        if self._opened(device) is None:
            call_on(device, partial(self._open, device), seconds)
        opened = self._opened(device)
        if opened is None:
            raise PieceGoneError
        return opened

    def close(self) -> None:
        """Let go, so that only copies under way keep the holder's memory, and no traceback."""
        self._openings = None

    def _opened(self, device: torch.device) -> torch.Tensor | None:
        openings = self._openings
        return None if openings is None else openings.get(device)

    def _open(self, device: torch.device) -> None:
        openings = self._openings
        if openings is None or device in openings:
            return
        assert self.region.probe is not None
        handle, expected = self.region.probe
        if (handle, device) not in self._probed:
            if bytes(_map(handle, len(expected), device, openings.token).tolist()) != expected:
                raise cuda.DriverError("a test read through CUDA IPC gave other bytes")
            self._probed.add((handle, device))
        openings[device] = _map(self.region.handle, self.region.nbytes, device, openings.token)


def _map(handle: bytes, nbytes: int, device: torch.device, token: object) -> torch.Tensor:
    address = cuda.open_handle(handle)
    release = partial(memory.release_on, device, partial(cuda.close_handle, address), token)
    return memory.bytes_at(address, nbytes, device, release)


Import = HostImport | CudaImport

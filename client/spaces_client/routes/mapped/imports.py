"""A holder's shared regions, as mapped here. Each is unmapped when its last user is gone."""

from __future__ import annotations

import mmap
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from spaces_core.device import cuda
from spaces_core.device.copy_threads import call_on
from spaces_core.documents import malformed
from spaces_core.errors import PieceGoneError
from spaces_core.geometry.arrays import Ints, stretches
from spaces_core.host import memory
from spaces_core.threads.finalizers import when_freed
from spaces_protos.mapped_messages import Described

# A window spans a gap up to this size, which costs less to lock than another driver call does.
_GAP_BYTES = 64 << 10
# The driver's own staging is as fast for less than this.
_LEAST_BYTES = 256 << 10
# Each window is a mapping, and Linux allows a process about 65,000.
_MOST_WINDOWS = 4096


class HostImport:
    """A read-only mapping of a memfd, of which only the parts that go to a GPU are page-locked.

    CUDA refuses to lock a page twice, and refuses a copy that crosses the edge of a locked range.
    So the mapping itself is never locked. Each range that is read gets a window, which is a second
    mapping of the same pages that is locked whole. The lock guards the windows.
    """

    def __init__(self, region: Described, fd: int, released: Callable[[], object]) -> None:
        if not 0 < region.nbytes <= os.fstat(fd).st_size:
            # To touch a page past the end of a file would kill this process.
            raise malformed("A shared region", "it is larger than its file")
        self.region, self._pages = region, memory.host_pages(region.nbytes, fd, writable=False)
        self._lock = threading.Lock()
        # By their first and last address in the mapping. The least recently used comes first.
        self._windows: dict[tuple[int, int], torch.Tensor] = {}
        self._window_bytes = 0
        when_freed(self._pages.untyped_storage(), released)

    def open_on(self, device: torch.device, seconds: float) -> torch.Tensor:
        """Give the region's bytes, which stay mapped for as long as the tensor is held."""
        return self._pages

    def page_lock(
        self, starts: Ints, sizes: Ints, device: torch.device, used: list[torch.Tensor]
    ) -> Ints:
        """Lock the runs of bytes that lie in the mapping, and give how far each address moves.

        The windows are added to `used`, which the caller keeps until its copies have ended.
        """
        first, shifts = self._pages.data_ptr(), np.zeros_like(starts)
        end = first + len(self._pages)
        (inside,) = ((sizes > 0) & (starts >= first) & (starts < end)).nonzero()
        inside = inside[starts[inside].argsort()]
        lows = starts[inside]
        highs = np.maximum.accumulate(lows + sizes[inside])
        gaps = lows - np.append(lows[:1], highs[:-1])
        for neighbours in stretches((gaps > _GAP_BYTES).cumsum()):
            low, high = int(lows[neighbours][0]), int(highs[neighbours][-1])
            if high - low < _LEAST_BYTES:
                continue
            low -= low % mmap.PAGESIZE
            # Without a window, the copy is only slower.
            with suppress(OSError):
                window = self._window(low, high, device)
                used.append(window)
                shifts[inside[neighbours]] = window.data_ptr() - low
        return shifts

    def _window(self, low: int, high: int, device: torch.device) -> torch.Tensor:
        with self._lock:
            window = self._windows.pop((low, high), None)
            if window is None:
                if len(self._windows) >= _MOST_WINDOWS:
                    raise OSError("there are too many windows")
                window = memory.same_pages(low, high - low)
                memory.page_lock(window, device, read_only=True)
                self._window_bytes += len(window)
            self._windows[low, high] = window
            # Windows may overlap, so a reader of ever new ranges has to give up its old ones.
            while self._window_bytes > 2 * len(self._pages):
                self._window_bytes -= len(self._windows.pop(next(iter(self._windows))))
            return window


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

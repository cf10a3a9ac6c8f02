"""Page-locks the parts of a mapped host snapshot that a reader copies to its GPU, and no others.

CUDA refuses to lock a page twice, and refuses a copy that crosses the edge of a locked range. So
the snapshot's own mapping is never locked. Each range that is read gets a window, which is a second
mapping of the same pages that is locked whole.
"""

from __future__ import annotations

import mmap
import threading
from contextlib import suppress

import numpy as np
import torch

from spaces_core.geometry.arrays import Ints, stretches
from spaces_core.host import memory

# A window spans a gap up to this size, which costs less to lock than another driver call does.
_GAP_BYTES = 64 << 10
# The driver's own staging is as fast for less than this.
_LEAST_BYTES = 256 << 10
# Each window is a mapping, and Linux allows a process about 65,000.
_MOST_WINDOWS = 4096


class LockedWindows:
    """The windows onto one mapping. The lock guards them."""

    def __init__(self, pages: torch.Tensor) -> None:
        self._pages = pages
        self._lock = threading.Lock()
        # By their first and last address in the mapping. The least recently used comes first.
        self._windows: dict[tuple[int, int], torch.Tensor] = {}
        self._nbytes = 0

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
                memory.pin(window, device, read_only=True)
                self._nbytes += len(window)
            self._windows[low, high] = window
            # Windows may overlap, so a reader of ever new ranges has to give up its old ones.
            while self._nbytes > 2 * len(self._pages):
                self._nbytes -= len(self._windows.pop(next(iter(self._windows))))
            return window

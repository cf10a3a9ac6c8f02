"""Kernels that are still running when the library is called, on a real GPU or the simulated one."""

import ctypes
from functools import cache

import torch

from spaces_core.faults import inject

# About a tenth of a second.
_SLOW_CYCLES = 1 << 28


def slow_kernel():
    """Delays whatever is queued on the current stream after it."""
    torch.cuda._sleep(_SLOW_CYCLES)


@cache
def _flags():
    """All are made at once, as allocating pinned memory may wait for a stream that is stalled."""
    return iter(torch.zeros(64, dtype=torch.int32, pin_memory=True))


class Stall:
    """Holds up the current stream until `release`, like a collective that waits for a peer.

    A kernel's first launch would wait for it too, so a test launches its own kernels once before.
    """

    def __init__(self):
        self.stream = torch.cuda.current_stream()
        self._flag = next(_flags())
        wait_for_value = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        assert wait_for_value(self.stream, ctypes.c_uint64(self._flag.data_ptr()), 1, 0) == 0

    def release(self):
        self._flag.fill_(1)


def before_next_copy(action):
    """Call `action` once on the library's stream, which must have made a copy before."""
    pending = [action]
    return inject("device.job", lambda: pending and pending.pop()())

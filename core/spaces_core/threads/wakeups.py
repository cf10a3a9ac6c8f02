"""Lets threads wait for a change, in a way that Ctrl-C cannot break.

`threading.Condition` takes and releases its lock in Python code, so a KeyboardInterrupt at the
wrong moment leaves that lock held for good. Nothing shared is held here. `SimpleQueue.get` will
not do either: before Python 3.13, it waits for ever if its timeout passes as it starts.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

# A `notify` that was interrupted may have missed a waiter, which then loses at most this long.
_LONGEST_SECONDS = 1.0


class Wakeups:
    """A waiter notes `count`, tests its condition, and then waits. It may wake for no reason."""

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[threading.Lock] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in list(self._waiters):
            with suppress(RuntimeError):
                waiter.release()

    def wait_until(self, ready: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            count = self.count
            if (found := ready()) or (left := deadline - time.monotonic()) <= 0:
                return bool(found)
            self.wait(count, left)

    def wait(self, count: int, seconds: float) -> None:
        (waiter := threading.Lock()).acquire()
        self._waiters.add(waiter)
        try:
            if self.count == count:
                waiter.acquire(timeout=min(max(seconds, 0.0), _LONGEST_SECONDS))
        finally:
            self._waiters.discard(waiter)

"""Lets threads wait for a change, in a way that Ctrl-C cannot break.

`threading.Condition` takes and releases its lock in Python code, so a KeyboardInterrupt at the
wrong moment leaves that lock held for good. Here each waiter has a lock of its own.
`SimpleQueue.get` will not do either: before Python 3.13, it waits for ever if its timeout passes
just as it starts.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from spaces_core.threads.collector import while_collecting

# An interrupted `notify` may miss a waiter. Each waiter therefore looks again after this long.
_LONGEST_SECONDS = 1.0


class Wakeups:
    """Counts changes, and wakes the threads that wait for one.

    A wait may also end for no reason.
    """

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[threading.Lock] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in list(self._waiters):
            with suppress(RuntimeError):
                waiter.release()

    def wait_until(self, ready: Callable[[], object], seconds: float) -> bool:
        """Wait up to `seconds` for `ready()` to be true, and return whether it is."""
        deadline = time.monotonic() + seconds
        while True:
            count = self.count
            if ready():
                return True
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            self.wait(count, left)

    def wait(self, count: int, seconds: float) -> None:
        """Wait for a change since `count`, which the caller read before it tested its condition."""
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.add(waiter)
        try:
            if self.count == count:
                timeout = min(max(seconds, 0.0), _LONGEST_SECONDS)
                while_collecting(partial(waiter.acquire, timeout=timeout))
        finally:
            self._waiters.discard(waiter)

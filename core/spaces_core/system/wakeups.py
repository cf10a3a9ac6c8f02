"""Lets threads wait for a change, in a way that Ctrl-C cannot break.

`threading.Condition` takes and releases its lock in Python code, so a KeyboardInterrupt at the
wrong moment leaves that lock held for good. Nothing is held here.
"""

from queue import Empty, SimpleQueue

# A `notify` that was interrupted may have missed a waiter, which then loses at most this long.
_LONGEST_SECONDS = 1.0


class Wakeups:
    """A waiter notes `count`, tests its condition, and then waits. It may wake for no reason."""

    def __init__(self) -> None:
        self.count = 0
        self._waiters: set[SimpleQueue[None]] = set()

    def notify(self) -> None:
        self.count += 1
        for waiter in list(self._waiters):
            waiter.put(None)

    def wait(self, count: int, seconds: float) -> None:
        waiter: SimpleQueue[None] = SimpleQueue()
        self._waiters.add(waiter)
        try:
            if self.count == count:
                waiter.get(timeout=min(max(seconds, 0.0), _LONGEST_SECONDS))
        except Empty:
            pass
        finally:
            self._waiters.discard(waiter)

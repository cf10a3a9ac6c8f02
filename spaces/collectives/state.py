"""What lasts on a rank from one collective call to the next."""

from __future__ import annotations

import threading
import weakref

from spaces.collectives.task_queue import TaskQueue
from spaces.space import Spaces, rank_of
from spaces_core.system.buffers import BufferPool

_FAILURES_KEPT = 64
_READS_AT_ONCE = 4


class CollectiveState:
    """The lock guards the count and the failures."""

    def __init__(self, space: Spaces) -> None:
        submit = rank_of(space).client.workers.submit
        self.reads, self.releases = TaskQueue(submit, _READS_AT_ONCE), TaskQueue(submit, 1)
        self.pool = BufferPool()
        rank_of(space).on_close.append(self.pool.close)
        self._lock = threading.Lock()
        self._calls = 0
        # The number of each call that failed here, and the names that it left published.
        self._failures: list[tuple[int, list[str]]] = []

    def next_number(self) -> int:
        with self._lock:
            self._calls += 1
            return self._calls

    def failed(self, number: int, names: list[str]) -> list[str]:
        """Record what a failed call leaves. Gives the older names that must make room."""
        with self._lock:
            self._failures.append((number, names))
            return self._failures.pop(0)[1] if len(self._failures) > _FAILURES_KEPT else []

    def succeeded(self, number: int) -> list[str]:
        """All ranks have got this far. Gives the names that earlier failures left."""
        with self._lock:
            stale = [name for at, names in self._failures if at < number for name in names]
            self._failures = [failure for failure in self._failures if failure[0] >= number]
            return stale


_states: weakref.WeakKeyDictionary[Spaces, CollectiveState] = weakref.WeakKeyDictionary()


def state_of(space: Spaces) -> CollectiveState:
    return _states.get(space) or _states.setdefault(space, CollectiveState(space))

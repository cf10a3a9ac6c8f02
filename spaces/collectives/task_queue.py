"""Runs the calls that are in flight on a few threads, however many they are.

Every change to a manifest wakes every waiting thread, so a thread for each call would make their
cost quadratic. A call needs only the other ranks' offers, which those make before they queue
anything, so one that waits its turn holds up no other rank's result.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

Result = TypeVar("Result")
Task = Callable[[], None]


class TaskQueue:
    """Starts tasks, which never raise, in their order. The lock guards the queue and the count."""

    def __init__(self, submit: Callable[[Task], None], threads: int) -> None:
        self._submit, self._spare = submit, threads
        self._lock = threading.Lock()
        self._queue: deque[Task] = deque()

    def add(self, task: Task) -> None:
        with self._lock:
            if self._spare:
                self._submit(lambda: self._drain(task))
                self._spare -= 1
            else:
                self._queue.append(task)

    def hurry(self, task: Task) -> None:
        """Start a task now, if it is still queued."""
        with self._lock, suppress(ValueError):
            place = self._queue.index(task)
            self._submit(task)
            del self._queue[place]

    def _drain(self, task: Task) -> None:
        while True:
            task()
            with self._lock:
                if not self._queue:
                    self._spare += 1
                    return
                task = self._queue.popleft()


class Pending(Future[Result]):
    """A result whose task leaves its line once somebody asks, as ranks may ask in any order."""

    hurry: Task | None = None

    def done(self) -> bool:
        if (hurry := self.hurry) is not None:
            self.hurry = None
            hurry()
        return super().done()

    def result(self, timeout: float | None = None) -> Result:
        self.done()
        return super().result(timeout)

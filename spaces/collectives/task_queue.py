"""Runs the calls that are in flight on a few threads, however many they are.

Every change to a manifest wakes every waiting thread, so a thread for each call would make their
cost quadratic. A call needs only the other ranks' offers, which those make before they queue
anything, so one that waits its turn holds up no other rank's result.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from spaces_core.threads.future import SpacesFuture

Result = TypeVar("Result")
Task = Callable[[], None]


class TaskQueue:
    """Starts work in the order in which it came. The lock guards the queue and the count."""

    def __init__(self, submit: Callable[[Task], None], threads: int) -> None:
        self._submit, self._spare = submit, threads
        self._lock = threading.Lock()
        self._queue: dict[SpacesFuture[Any], Task] = {}

    def add(self, work: Callable[[], Result]) -> SpacesFuture[Result]:
        future: SpacesFuture[Result] = SpacesFuture()
        with self._lock:
            self._queue[future] = partial(future.fulfil, work)
            if self._spare > 0:
                self._submit(self._drain)
                self._spare -= 1
        return future

    def hurry(self, future: SpacesFuture[Result]) -> SpacesFuture[Result]:
        """Start a future's work now if it is still queued, as ranks may ask in any order."""
        if future in self._queue:
            # It stays queued meanwhile, so that an interrupt here cannot lose it.
            self._submit(partial(self._run, future))
        return future

    def _run(self, future: SpacesFuture[Any]) -> None:
        with self._lock:
            task = self._queue.pop(future, None)
        if task is not None:
            task()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._spare += 1
                    return
                task = self._queue.pop(next(iter(self._queue)))
            task()

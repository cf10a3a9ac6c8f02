"""Runs reads on threads of their own, while the caller only waits and so can be interrupted."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from spaces_core.errors import CheckpointError
from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.interrupts import start_thread, with_cleanup
from spaces_core.threads.wakeups import Wakeups

Item = TypeVar("Item")
Result = TypeVar("Result")


class ThreadGroup:
    """For one `map`, which raises the first error of any thread."""

    def __init__(self) -> None:
        self._stopped, self._changes = False, Wakeups()
        self._busy: set[int] = set()
        self._errors: list[BaseException] = []

    def check(self) -> None:
        """Work calls this before each write to the caller's memory."""
        if self._stopped:
            raise CheckpointError("The read was stopped.")

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], threads: int
    ) -> list[Result]:
        waiting = deque(enumerate(items))
        results: list[Any] = [None] * len(items)

        def serve() -> None:
            self._busy.add(me := threading.get_ident())
            try:
                while not self._stopped and (taken := _take(waiting)):
                    results[taken[0]] = work(taken[1])
            except BaseException as error:
                self._errors.append(error)
                self._stopped = True
            self._busy.discard(me)
            self._changes.notify()

        def run() -> None:
            try:
                for _ in range(min(threads, len(items))):
                    if waiting:
                        start_thread(serve, "spaces-load")
            except RuntimeError:
                # The interpreter is exiting, and starts no more threads.
                serve()
            self._changes.wait_until(lambda: self._stopped or not (waiting or self._busy), math.inf)

        with_cleanup(run, self._stop)
        if self._errors:
            raise self._errors[0]
        return results

    def _stop(self) -> None:
        self._stopped = True
        self._changes.wait_until(lambda: not self._busy, STALL_SECONDS)


def _take(waiting: deque[Item]) -> Item | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None

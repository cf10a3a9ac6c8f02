"""The client's threads.

ThreadPoolExecutor does not fit: it refuses work during atexit, holds up the exit for a blocked
task, and lets reads that wait for a name take every thread from reads that could run.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TypeVar

from spaces_core.threads.interrupts import start_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_RUNNING = 32
_IDLE_SECONDS = 10.0

_current = threading.local()


class Workers:
    """Daemon threads, started on demand. The lock guards all fields.

    It is taken directly, as a Ctrl-C can come between a condition's `__enter__` and its block.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._tasks: deque[Callable[[], None]] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._parked = 0
        self._closed = False

    def submit(self, task: Callable[[], None]) -> None:
        """Run a task that never raises."""
        with self._lock:
            self._tasks.append(task)
            self._changed.notify()
            try:
                self._grow()
            except RuntimeError:
                self._tasks.pop()
                raise

    def map(
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        threads: int,
        abort: Callable[[], None],
        *,
        here: bool = True,
    ) -> list[Result]:
        """Results in any order, from helpers and, if `here`, this thread. None outlives it.

        A failure calls `abort`. The first, or else an interrupt, is raised once the calls end.
        """
        if threads <= 1 and here:
            return [function(item) for item in items]
        queue = deque(items)
        results: list[Result] = []
        failures: list[BaseException] = []
        helpers: list[threading.Lock] = []
        drained: SimpleQueue[None] = SimpleQueue()

        def work() -> None:
            try:
                while not failures:
                    try:
                        item = queue.popleft()
                    except IndexError:
                        return
                    results.append(function(item))
            except BaseException as failure:
                failures.insert(len(failures) if isinstance(failure, Exception) else 0, failure)
                abort()

        def help_out() -> None:
            with (busy := threading.Lock()):
                helpers.append(busy)
                work()
            drained.put(None)

        def await_helpers() -> None:
            queue.clear()
            for busy in helpers:
                with busy:
                    pass

        try:
            # With no thread to be had, this one does it all.
            with suppress(RuntimeError):
                for _ in range(threads - 1):
                    self.submit(help_out)
                if not here:
                    self.submit(help_out)
                    drained.get()
            work()
            await_helpers()
        except BaseException as interrupt:
            failures.insert(0, interrupt)
            while True:
                try:
                    abort()
                    await_helpers()
                    break
                except KeyboardInterrupt:
                    pass
        if failures:
            try:
                raise failures[0]
            finally:
                # The traceback holds this frame, and the destinations through it.
                del failures[:]
        return results

    def close(self, seconds: float) -> None:
        """Let the queue drain, and wait for the threads."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _grow(self) -> None:
        if len(self._tasks) > self._idle and len(self._threads) - self._parked < _MAX_RUNNING:
            self._threads.add(start_thread(self._run, "spaces-read"))

    def _run(self) -> None:
        _current.workers = self
        with self._lock:
            # Its starter may have been interrupted before it could list it.
            self._threads.add(threading.current_thread())
        while True:
            with self._lock:
                self._idle += 1
                self._changed.wait_for(lambda: self._tasks or self._closed, _IDLE_SECONDS)
                self._idle -= 1
                if not self._tasks:
                    self._threads.discard(threading.current_thread())
                    return
                task = self._tasks.popleft()
            task()
            del task

    def park(self, change: int) -> None:
        with self._lock:
            self._parked += change
            with suppress(RuntimeError):
                self._grow()


@contextmanager
def parked() -> Iterator[None]:
    """Mark a wait for other processes, during which a worker's place goes to the next task."""
    workers: Workers | None = getattr(_current, "workers", None)
    if workers is not None:
        workers.park(1)
    try:
        yield
    finally:
        if workers is not None:
            workers.park(-1)

"""A pool of threads for short tasks, such as reads in the background and the parts of a large read.

`ThreadPoolExecutor` does not fit. It refuses work during atexit, it holds up the exit for a blocked
task, and it lets reads that wait for a name take every thread from reads that could run.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.future import SpacesFuture
from spaces_core.threads.haste import in_haste
from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.wakeups import Wakeups

Item = TypeVar("Item")
Result = TypeVar("Result")
Task = Callable[[], None]

_MAX_RUNNING = 32
_IDLE_SECONDS = 10.0

# On a thread of a pool, `workers` is that pool.
_current = threading.local()


class Workers:
    """Daemon threads that start on demand and end when idle. The lock guards all fields.

    Code takes the lock directly and never through the condition, because a Ctrl-C can land between
    a condition's `__enter__` and its block.
    """

    def __init__(self, name: str = "spaces-read") -> None:
        self._name = name
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._tasks: deque[Task] = deque()
        self._threads: set[threading.Thread] = set()
        self._idle = 0
        self._parked = 0
        self._closed = False

    def submit(self, task: Task) -> None:
        """Run a task, which must never raise. Raises RuntimeError if no thread can be started."""
        with self._lock:
            self._tasks.append(in_haste(task))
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
        abort: Callable[[], object],
        *,
        here: bool = True,
        patience: float = math.inf,
    ) -> list[Result]:
        """Call `function` on each item, on `threads` threads, and return the results in order.

        With `here`, the calling thread is one of those threads. Otherwise it only waits.

        After a failure or an interrupt no further call starts, and `abort` is called to end the
        calls under way. The interrupt, or else the first failure, is raised once those calls have
        ended or `patience` seconds have passed.
        """
        if threads <= 1 and here:
            return [function(item) for item in items]
        waiting = deque(enumerate(items))
        results: list[Any] = [None] * len(items)
        failures: list[BaseException] = []
        busy: set[int] = set()
        changes = Wakeups()

        def work() -> None:
            try:
                while not failures:
                    try:
                        index, item = waiting.popleft()
                    except IndexError:
                        return
                    results[index] = function(item)
            except BaseException as failure:
                failures.insert(len(failures) if isinstance(failure, Exception) else 0, failure)
                abort()

        def help_out() -> None:
            busy.add(threading.get_ident())
            work()
            busy.discard(threading.get_ident())
            changes.notify()

        def await_helpers() -> None:
            waiting.clear()
            changes.wait_until(lambda: not busy, patience)

        try:
            try:
                for _ in range(threads - 1 if here else max(threads, 1)):
                    self.submit(help_out)
            except RuntimeError:
                # No more threads can be started.
                here = True
            if here:
                work()
            changes.wait_until(lambda: failures or not (waiting or busy), math.inf)
            if failures:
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
                # The traceback refers to this frame, so the list would make a cycle that keeps the
                # destinations of a read alive.
                del failures[:]
        return results

    def close(self, seconds: float) -> None:
        """Have each thread end as soon as no task is left, and wait up to `seconds` for that."""
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def park(self, change: int) -> None:
        """Change the number of threads that do not count towards the limit; see `parked`."""
        with self._lock:
            self._parked += change
            with suppress(RuntimeError):
                self._grow()

    def _grow(self) -> None:
        if len(self._tasks) > self._idle and len(self._threads) - self._parked < _MAX_RUNNING:
            self._threads.add(start_thread(self._run, self._name))

    def _run(self) -> None:
        _current.workers = self
        with self._lock:
            # `_grow` may have been interrupted before it could list this thread.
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
            # An idle thread must not keep the task's tensors alive.
            del task


class Lane:
    """A share of a pool: it runs its work in order of arrival, on at most `threads` of the pool's.

    A pool of its own would not do, because a pool starts another thread for each one that is
    `parked`. The lock guards the queue and the number of spare threads.
    """

    def __init__(self, workers: Workers, threads: int) -> None:
        self._workers, self._spare = workers, threads
        self._lock = threading.Lock()
        self._queue: dict[SpacesFuture[Any], Task] = {}

    def add(self, work: Callable[[], Result]) -> SpacesFuture[Result]:
        future: SpacesFuture[Result] = SpacesFuture()
        with self._lock:
            self._queue[future] = partial(future.fulfil, work)
            if self._spare > 0:
                self._workers.submit(self._drain)
                self._spare -= 1
        return future

    def hurry(self, future: SpacesFuture[Result]) -> SpacesFuture[Result]:
        """Start a future's work now, outside the limit, if it is still waiting for its turn."""
        if future in self._queue:
            # The work stays queued meanwhile, so that an interrupt here cannot lose it.
            self._workers.submit(partial(self._run, future))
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


def map_aside(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    threads: int,
    abort: Callable[[], object] = lambda: None,
) -> list[Result]:
    """`Workers.map` on a pool of its own, for calls to storage, which a Ctrl-C cannot interrupt.

    The caller only waits. A call that is stuck is left behind a few seconds after `abort`, so it
    has to check for `abort` before each write to the caller's memory.
    """
    workers = Workers("spaces-load")
    # A closed pool still runs tasks, but keeps no idle threads.
    workers.close(0)
    threads = min(threads, len(items))
    return workers.map(function, items, threads, abort, here=False, patience=STALL_SECONDS)


def call_aside(work: Callable[[], Result]) -> Result:
    """`map_aside` for a single call."""
    return map_aside(lambda _: work(), [None], 1)[0]


@contextmanager
def parked() -> Iterator[None]:
    """Mark a wait for other processes. Meanwhile, the pool may start a thread for the next task."""
    workers: Workers | None = getattr(_current, "workers", None)
    if workers is not None:
        workers.park(1)
    try:
        yield
    finally:
        if workers is not None:
            workers.park(-1)

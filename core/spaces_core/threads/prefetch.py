"""Runs an iterator on a thread of its own, a few items ahead of the code that consumes it."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.wakeups import Wakeups

Item = TypeVar("Item")


def prefetch(
    items: Iterator[Item], name: str, *, ahead: int = 2, abort: Callable[[], object] = lambda: None
) -> Generator[Item, None, None]:
    """Yield the same items, while a thread called `name` makes up to `ahead` more of them.

    The thread starts when the first item is asked for. An error of the iterator is raised after
    the items that came before it. Closing the generator early calls `abort`, which should make the
    item under way end soon, and then waits for the thread. Use `contextlib.closing` for that.
    """
    ready: deque[Item] = deque()
    failures: list[BaseException] = []
    changes, running = Wakeups(), threading.Lock()
    stopped = ended = False

    def produce() -> None:
        nonlocal ended
        with running:
            try:
                while not stopped:
                    ready.append(next(items))
                    changes.notify()
                    changes.wait_until(lambda: stopped or len(ready) < ahead, math.inf)
            except StopIteration:
                pass
            except BaseException as failure:
                failures.append(failure)
            ended = True
        changes.notify()

    def take() -> Item:
        item = ready.popleft()
        changes.notify()
        return item

    try:
        start_thread(produce, name)
        while changes.wait_until(lambda: ready or ended, math.inf) and ready:
            yield take()
    finally:
        stopped = True
        if not ended:
            changes.notify()
            abort()
        with running:
            ready.clear()
    if failures:
        raise failures.pop()

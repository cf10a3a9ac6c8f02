"""Keeps changes whole, and starts threads safely, when a Ctrl-C can land at any point.

Python raises a KeyboardInterrupt, or any other signal's exception, wherever a function starts or a
C call returns. That includes the way into the clean-up of a `finally` clause, and into an
`__exit__` that is written in Python. So neither of those is sure to run.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from spaces_core.errors import SpacesError
from spaces_core.limits import STALL_SECONDS

Result = TypeVar("Result")


def retry_on_interrupt(change: Callable[[], object]) -> None:
    """Call `change`. If it is interrupted, call it again before raising, so that it is completed.

    `change` must be safe to start over. It may refuse with a `SpacesError` before it alters
    anything.
    """
    try:
        change()
    except SpacesError:
        raise
    except BaseException:
        change()
        raise


def with_cleanup(work: Callable[[], Result], cleanup: Callable[[], object]) -> Result:
    """Like `try: work()` and `finally: cleanup()`, but an interrupted `cleanup` is started over."""
    try:
        result = work()
        cleanup()
        return result
    except BaseException:
        cleanup()
        raise


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """Run `work` on a new daemon thread. Raises RuntimeError if no thread can be started.

    Every supported Python can still start a thread in an exit handler, so a save there needs no
    other way to run. Python 3.12.0 to 3.12.2 cannot, which is why the package excludes them.
    """
    outcomes: SimpleQueue[threading.Thread | RuntimeError] = SimpleQueue()
    _start(work, name, outcomes.put, outcomes.put)
    outcome = outcomes.get()
    if isinstance(outcome, RuntimeError):
        raise outcome
    return outcome


def start_thread_soon(
    work: Callable[[], object],
    name: str,
    refused: Callable[[RuntimeError], object] = lambda _: None,
) -> None:
    """Like `start_thread`, but it does not wait for the start, so it is safe under any lock.

    If no thread can be started, `refused` is called, possibly on another thread.
    """
    _start(work, name, lambda _: None, refused)


def _start(
    work: Callable[[], object],
    name: str,
    started: Callable[[threading.Thread], object],
    refused: Callable[[RuntimeError], object],
) -> None:
    """Make and start a thread from a short-lived bare thread, which no signal can interrupt.

    A Ctrl-C inside `Thread.start` can hang the new thread, or turn into a RuntimeError. One that
    lands while a `Thread` is freed is lost. The bare thread cannot do the work itself: once it
    calls `current_thread`, `threading` lists it for good.
    """

    def start() -> None:
        try:
            thread = threading.Thread(target=work, name=name, daemon=True)
            thread.start()
        except RuntimeError as error:
            refused(error)
        else:
            started(thread)

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError as error:
        refused(error)


def close_aside(close: Callable[[], object]) -> None:
    """Run `close` off the main thread, and wait a limited time for it.

    A signal handler may call this while the code that it interrupted holds a lock that `close`
    needs. The wait then times out, and `close` finishes after the handler has returned.
    """
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        close()
        return
    # What the caller still has to do. A `close` that failed is repeated, so that it raises here.
    rest: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def run() -> None:
        try:
            close()
        except Exception:
            rest.put(close)
        else:
            rest.put(lambda: None)

    start_thread_soon(run, "spaces-close", lambda _: rest.put(close))
    with suppress(Empty):
        rest.get(timeout=3 * STALL_SECONDS)()

"""Keeps a change whole when a KeyboardInterrupt, or any other signal's exception, lands in it.

Python raises those wherever a function starts or a C call returns, so also on the way into a
`finally` clause's clean-up, or into an `__exit__` that is written in Python.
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
    """Make all of a change or none of it. It must do no harm to start the change over."""
    try:
        change()
    except SpacesError:
        raise
    except BaseException:
        change()
        raise


def with_cleanup(work: Callable[[], Result], cleanup: Callable[[], object]) -> Result:
    """`try` and `finally`, for a clean-up that is started over if it is interrupted."""
    try:
        result = work()
        cleanup()
        return result
    except BaseException:
        cleanup()
        raise


def start_thread(work: Callable[[], object], name: str) -> threading.Thread:
    """Run `work` on a new daemon thread. It raises RuntimeError if there is none to be had."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    outcome: SimpleQueue[RuntimeError | None] = SimpleQueue()
    _start(thread, lambda: outcome.put(None), outcome.put)
    if refusal := outcome.get():
        raise refusal
    return thread


def start_thread_soon(
    work: Callable[[], object],
    name: str,
    refused: Callable[[RuntimeError], object] = lambda _: None,
) -> None:
    """Like `start_thread`, but it does not wait for the start, so it is safe under any lock.

    If no thread can be started, `refused` is called, possibly on another thread.
    """
    _start(threading.Thread(target=work, name=name, daemon=True), lambda: None, refused)


def _start(
    thread: threading.Thread,
    started: Callable[[], object],
    refused: Callable[[RuntimeError], object],
) -> None:
    """A Ctrl-C inside `Thread.start` can hang the new thread, or turn into a RuntimeError.

    So a bare thread calls it. That one cannot do the work itself: once it has asked who it is,
    `threading` lists it for good.
    """

    def start() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            refused(error)
        else:
            started()

    try:
        _thread.start_new_thread(start, ())
    except RuntimeError as error:
        refused(error)


def close_aside(close: Callable[[], object]) -> None:
    """Run `close` off the main thread, and wait a limited time for it.

    A signal handler may call this while its own thread holds a lock that `close` needs. The closing
    then ends after the handler.
    """
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():
        close()
        return
    # What is left to do here. A `close` that fails is repeated, to raise in its caller.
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

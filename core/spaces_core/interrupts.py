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


def completely(change: Callable[[], object]) -> None:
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


def start_thread(
    work: Callable[[], object], name: str, refused: Callable[[RuntimeError], object]
) -> None:
    """Run `work` on a new daemon thread, or else call `refused`, on any thread.

    A Ctrl-C inside `Thread.start` can hang the new thread, so a bare thread calls it. That one
    cannot do the work itself: once it has asked who it is, `threading` lists it for good.
    """

    def attempt(start: Callable[..., object], *arguments: object) -> None:
        try:
            start(*arguments)
        except RuntimeError as error:
            refused(error)

    thread = threading.Thread(target=work, name=name, daemon=True)
    attempt(_thread.start_new_thread, attempt, (thread.start,))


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

    start_thread(run, "spaces-close", lambda _: rest.put(close))
    with suppress(Empty):
        rest.get(timeout=3 * STALL_SECONDS)()

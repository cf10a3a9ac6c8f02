"""Keeps an interrupt from leaving a space half opened or half closed."""

from __future__ import annotations

import threading
from collections.abc import Callable


def atomically(work: Callable[[], object]) -> None:
    """Run `work` wholly or not at all: on another thread, since signal handlers run on this one."""
    pending, busy = [work], threading.Lock()
    failures: list[BaseException] = []

    def run() -> None:
        with busy:
            try:
                if pending:
                    pending.pop()()
            except BaseException as failure:
                failures.append(failure)

    thread = threading.Thread(target=run, name="spaces-start", daemon=True)
    try:
        try:
            thread.start()
        except RuntimeError:
            # No thread is to be had, as at exit.
            run()
        else:
            thread.join()
    finally:
        with busy:
            pending.clear()
    if failures:
        raise failures.pop()


def to_the_end(work: Callable[[], object]) -> None:
    """Run `work`, which must be safe to repeat, and once more if it is cut short.

    It stays on this thread, as a signal handler may close a space whose locks this thread holds.
    """
    try:
        work()
    except BaseException:
        work()
        raise

"""Keeps an interrupt from leaving a space half opened or half closed."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

# A signal handler may close a space while its own thread holds a lock that the closing needs.
CLOSE_SECONDS = 15.0


def uninterrupted(work: Callable[[], object], seconds: float | None = None) -> None:
    """Run `work` off the main thread, where signal handlers run. An interrupt waits for its end.

    After `seconds` this returns, and the work goes on.
    """
    pending, busy = [work], threading.Lock()
    failures: list[BaseException] = []

    def run_once() -> None:
        with busy:
            try:
                if pending:
                    pending.pop()()
            except BaseException as failure:
                failures.append(failure)

    thread = threading.Thread(target=run_once, name="spaces-uninterrupted", daemon=True)
    try:
        if threading.current_thread() is threading.main_thread() and _start(thread):
            thread.join(seconds)
        else:
            run_once()
    except BaseException:
        # It waits for the thread, or stands in for one that has not begun.
        run_once()
        raise
    if failures:
        raise failures.pop()


def _start(thread: threading.Thread) -> bool:
    """At exit, a new thread is refused or never runs."""
    if sys.is_finalizing():
        return False
    try:
        thread.start()
    except RuntimeError:
        return False
    return True

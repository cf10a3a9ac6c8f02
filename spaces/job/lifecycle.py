"""What an exit or a fork of the process does to its open spaces and readers."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Protocol

from spaces_client.client import Client
from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.interrupts import start_thread_soon

_log = logging.getLogger("spaces")


class Closable(Protocol):
    def announce_closing(self) -> None: ...

    def close(self, *, wait: bool) -> None: ...

    def abandon(self) -> None: ...


# Also keeps a space alive that its user no longer refers to: its peers may still read from it.
_open: dict[Closable, None] = {}
# What a forked child inherited. gRPC objects must not be finalised there.
_inherited: list[object] = []
_outside: weakref.WeakSet[Client] = weakref.WeakSet()
# Readers that were dropped. A thread that frees tensors as the interpreter ends would abort it.
_closing: set[Callable[[], None]] = set()
_hooked: int | None = None


def opened(space: Closable) -> None:
    _open[space] = None
    _hook()


def connected(client: Client) -> None:
    """An outside reader closes once nothing refers to it or its views, or else at exit."""
    _outside.add(client)
    weakref.finalize(client, _close_dropped, client.close, os.getpid()).atexit = False
    _hook()


def _close_dropped(close: Callable[[], None], pid: int) -> None:
    if os.getpid() != pid:
        _inherited.append(close)
        return

    def run() -> None:
        close()
        _closing.discard(close)

    _closing.add(close)
    # The collector may run anywhere, also under a lock that closing needs.
    start_thread_soon(run, "spaces-close", refused=lambda _: None)


def _hook() -> None:
    global _hooked
    if _hooked != os.getpid():
        _hooked = os.getpid()
        atexit.register(_at_exit)
        os.register_at_fork(after_in_child=_after_fork)
        if multiprocessing.parent_process() is not None:
            # Such a child may skip atexit, and only here is its exception still to be seen.
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


@cache
def before_threads_end(finish: Callable[[bool], None]) -> None:
    """Have `finish(wait)` called while work in the background can still start threads.

    Exit handlers are early enough, except on Python 3.12.0 to 3.12.2. There the last chance is the
    end of the main thread's outermost frame.
    """
    if sys.version_info >= (3, 12) and sys.version_info < (3, 12, 3):
        frame = sys._current_frames()[threading.main_thread().ident]  # noqa: SLF001
        while frame.f_back is not None:
            frame = frame.f_back
        main, monitoring, events = frame.f_code, sys.monitoring, sys.monitoring.events

        def ended(code: CodeType, _: int, outcome: object) -> None:
            if code is main:
                finish(not is_failure(outcome if isinstance(outcome, BaseException) else None))

        # The ids 0 to 2 and 5 are set aside for debuggers, coverage, profilers and optimizers.
        tool = 3 if monitoring.get_tool(4) else 4
        monitoring.use_tool_id(tool, "spaces")
        for event in (events.PY_RETURN, events.PY_UNWIND):
            monitoring.register_callback(tool, event, ended)
        monitoring.set_local_events(tool, main, events.PY_RETURN)
        monitoring.set_events(tool, events.PY_UNWIND)


def closed(space: Closable) -> None:
    _open.pop(space, None)


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, (GeneratorExit, StopIteration)):
        return False
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def close_all(*, wait: bool) -> None:
    spaces = list(_open)
    # All are announced first, as the ranks may have opened theirs in different orders.
    for space in spaces:
        space.announce_closing()
    for space in reversed(spaces):
        try:
            space.close(wait=wait)
        except KeyboardInterrupt:
            wait = False
    for client in list(_outside):
        client.close()
    deadline = time.monotonic() + STALL_SECONDS
    while _closing and time.monotonic() < deadline:
        time.sleep(0.001)


def _at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    close_all(wait=not is_failure(uncaught) and not is_failure(sys.exc_info()[1]))


def _after_fork() -> None:
    for space in _open:
        space.abandon()
    for client in _outside:
        if client.offers is not None:
            client.offers.abandon()
    _inherited.extend(_open)
    _open.clear()
    _outside.clear()
    _closing.clear()

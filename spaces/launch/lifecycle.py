"""What an exit or a fork of the process does to its open spaces and readers."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from spaces_client.client import Client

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
    # The collector may run anywhere, also under a lock that closing needs.
    with suppress(RuntimeError):
        threading.Thread(target=close, name="spaces-close", daemon=True).start()


def _hook() -> None:
    global _hooked
    if _hooked != os.getpid():
        _hooked = os.getpid()
        atexit.register(_at_exit)
        os.register_at_fork(after_in_child=_after_fork)
        if multiprocessing.parent_process() is not None:
            # Such a child may skip atexit, and only here is its exception still to be seen.
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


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


def _at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    close_all(wait=not is_failure(uncaught) and not is_failure(sys.exc_info()[1]))


def _after_fork() -> None:
    for space in _open:
        space.abandon()
    _inherited.extend(_open)
    _open.clear()
    _outside.clear()

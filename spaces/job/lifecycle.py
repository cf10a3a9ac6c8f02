"""Closes a process's open spaces and readers when it exits, and lets go of them when it forks."""

from __future__ import annotations

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.interrupts import start_thread_soon

if TYPE_CHECKING:
    from spaces_client.client import Client


_log = logging.getLogger("spaces")


class Closable(Protocol):
    """An open space, as far as an exit or a fork is concerned."""

    def announce_closing(self) -> None: ...

    def close(self, *, wait: bool) -> None: ...

    def abandon(self) -> None: ...


# The open spaces. Being listed keeps a space alive, as its peers may still read from it.
_open: dict[Closable, None] = {}
# What a forked child has inherited. It is kept for good, as finalising gRPC's objects there is
# unsafe.
_inherited: list[object] = []
# The clients of readers from `connect`.
_outside: weakref.WeakSet[Client] = weakref.WeakSet()
# The `close` of each dropped reader that is still closing. An exit waits for these, because a
# thread that frees tensors while the interpreter ends would abort the process.
_closing: set[Callable[[], None]] = set()
# The id of the process in which the hooks were installed.
_hooked: int | None = None


def opened(space: Closable) -> None:
    _open[space] = None
    _hook()


def connected(client: Client) -> None:
    """Close an outside reader's client once nothing refers to it or its views, or else at exit."""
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
    start_thread_soon(run, "spaces-close")


def _hook() -> None:
    global _hooked
    if _hooked != os.getpid():
        _hooked = os.getpid()
        atexit.register(_at_exit)
        os.register_at_fork(after_in_child=_after_fork)
        if multiprocessing.parent_process() is not None:
            # A child of multiprocessing may skip atexit. Its finalizers also still see its
            # exception.
            multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def closed(space: Closable) -> None:
    _open.pop(space, None)


def is_failure(error: BaseException | None) -> bool:
    """Whether a program or a block that ends with this exception has failed."""
    if isinstance(error, (GeneratorExit, StopIteration)):
        return False
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def close_all(*, wait: bool) -> None:
    """Close all spaces and readers. With `wait`, each space serves until its peers are closing."""
    spaces = list(_open)
    # Announce all first, or ranks that close their spaces in different orders would wait for each
    # other.
    for space in spaces:
        space.announce_closing()
    # A process that has only saved alone has no follower, and should not import gRPC now.
    lookup: Any = sys.modules.get("spaces_client.lookup")
    if hasattr(lookup, "Endings"):
        lookup.Endings.close_stranded()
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
    """A rank that has failed does not wait for its peers, so that its launcher hears of it soon."""
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    close_all(wait=not is_failure(uncaught) and not is_failure(sys.exc_info()[1]))


def _after_fork() -> None:
    for space in _open:
        space.abandon()
    for client in _outside:
        if client.relay is not None:
            client.relay.abandon()
    _inherited.extend(_open)
    _open.clear()
    _outside.clear()
    _closing.clear()

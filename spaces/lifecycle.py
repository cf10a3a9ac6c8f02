"""The end of a space: waiting for the peers, and what an exit or a fork does to open ones."""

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
from contextlib import suppress
from typing import Protocol

from spaces_client.client import Client
from spaces_client.directory import RETRY_SECONDS
from spaces_client.peer import Peer
from spaces_protos import spaces_pb2 as pb
from spaces_protos.errors import PeerUnavailableError, SpacesError, WrongPeerError
from spaces_server.server import Server

_log = logging.getLogger("spaces")


class Closable(Protocol):
    def _announce_closing(self) -> None: ...

    def _close(self, *, wait: bool) -> None: ...

    def _abandon(self) -> None: ...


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
        space._announce_closing()
    for space in reversed(spaces):
        try:
            space._close(wait=wait)
        except KeyboardInterrupt:
            wait = False
    for client in list(_outside):
        client.close()


def await_peers(server: Server, peers: list[Peer], rank: int, timeout: float) -> None:
    """Return when every other rank is closing or gone, or after `timeout`."""
    deadline = time.monotonic() + timeout
    for peer in peers[rank + 1 :] + peers[:rank]:
        while not server.has_heard_leave(peer.rank):
            if (remaining := deadline - time.monotonic()) <= 0:
                _log.warning(
                    "Rank %d stops serving after waiting %g s for rank %d to close.",
                    *(rank, timeout, peer.rank),
                )
                return
            try:
                peer.link.call("Leave", pb.LeaveRequest(rank=rank), remaining)
                break
            except SpacesError as error:
                # Silence may be a pause. Only a closed or reused port shows that a rank is gone.
                if isinstance(error, WrongPeerError) or not isinstance(error, PeerUnavailableError):
                    break
            time.sleep(RETRY_SECONDS)


def _at_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    close_all(wait=not is_failure(uncaught) and not is_failure(sys.exc_info()[1]))


def _after_fork() -> None:
    for space in _open:
        space._abandon()
    _inherited.extend(_open)
    _open.clear()
    _outside.clear()

"""How a server's thread waits for work while it is idle, and still gets the GIL when work comes.

An idle thread ends its `Haste`, so the job's busy loop could keep the GIL from it when it wakes.
But each release of the GIL restarts the wait of only one thread. So a few extra threads, the
sentries, wake with the server's thread and wait for the GIL too. One of these threads then waits
for a whole switch interval, which forces the job's loop to give up the GIL.
"""

from __future__ import annotations

import os
import select
import threading
import time
from contextlib import suppress
from functools import cache, partial

from spaces_core.threads.haste import Haste
from spaces_core.threads.interrupts import start_thread_soon

# A thread goes on standby once it has had nothing to do for this long.
IDLE_SECONDS = 0.2
_SENTRIES = 7
_REST_SECONDS = 0.001

_starting = threading.Lock()


def stand_by(haste: Haste, fd: int, seconds: float | None = None) -> None:
    """Wait until `fd` has input or has ended, or for `seconds`. Meanwhile, `haste` is off."""
    watched = None
    # A process that is out of descriptors does without the sentries.
    with suppress(OSError):
        with _starting:
            watched = _watched()
        watched.register(fd, select.EPOLLIN)
    haste.end()
    _await_input(fd, seconds)
    haste.resume()
    if watched is not None:
        with suppress(OSError):
            watched.unregister(fd)


@cache
def _watched() -> select.epoll:
    """The descriptors of the threads that are on standby. The first call starts the sentries."""
    watched = select.epoll()
    for _ in range(_SENTRIES):
        start_thread_soon(partial(_keep_watch, watched), "spaces-sentry")
    return watched


def _keep_watch(watched: select.epoll) -> None:
    while True:
        _await_input(watched.fileno())
        time.sleep(_REST_SECONDS)


def _await_input(fd: int, seconds: float | None = None) -> None:
    """This uses `poll`, which wakes all threads that wait for the descriptor."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    poller.poll(None if seconds is None else seconds * 1000)


def _start_afresh() -> None:
    """A forked child lacks the sentries, and must not add to what its parent watches."""
    global _starting
    _starting = threading.Lock()
    _watched.cache_clear()


os.register_at_fork(after_in_child=_start_afresh)

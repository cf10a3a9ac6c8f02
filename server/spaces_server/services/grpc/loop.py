"""The background event loop on which all of a process's gRPC servers run.

A grpc.aio server keeps answering during atexit, where a thread-pool server stops. All servers
share one loop because grpc.aio has a single poller for each process.
"""

import asyncio
import logging
import selectors
import threading
import time
from collections.abc import Callable, Coroutine
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from spaces_core.threads.haste import Haste
from spaces_core.threads.interrupts import start_thread
from spaces_server.services.standby import IDLE_SECONDS, stand_by

_log = logging.getLogger("spaces.server")

_SECONDS = 30.0

_starting, _running = threading.Lock(), threading.Lock()


class _Selector(selectors.EpollSelector):
    """Keeps the loop in haste while events come, and puts it on standby in between."""

    def __init__(self) -> None:
        super().__init__()
        self._haste, self._idle_at = Haste(), 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        until_idle = self._idle_at - time.monotonic()
        if until_idle > 0:
            timeout = until_idle if timeout is None else min(timeout, until_idle)
        elif timeout != 0:
            stand_by(self._haste, self.fileno(), timeout)
            timeout = 0
        events = super().select(timeout)
        if events:
            self._idle_at = time.monotonic() + IDLE_SECONDS
        return events


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop(_Selector())
    # If the program runs grpc.aio too, the two loops race for the poller's wake-ups, harmlessly.
    loop.set_exception_handler(lambda _, context: _log.debug("Server loop: %r", context))
    return loop


def _run_loop() -> None:
    """Run the loop. An interrupted start may bring a second thread here, which leaves at once."""
    if _running.acquire(blocking=False):
        _loop().run_forever()


def run(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run `work` on the loop, and wait for it.

    The wait uses a queue, because a Ctrl-C could leave a future locked.
    """
    with _starting:
        loop = _loop()
    if not _running.locked():
        start_thread(_run_loop, "spaces-grpc")
    ended: SimpleQueue[asyncio.Task[None]] = SimpleQueue()
    loop.call_soon_threadsafe(lambda: loop.create_task(work()).add_done_callback(ended.put))
    try:
        task = ended.get(timeout=_SECONDS)
    except Empty:
        raise TimeoutError("the server's thread is stuck") from None
    task.result()

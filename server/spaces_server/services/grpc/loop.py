"""The background event loop on which all of a process's gRPC servers run.

A grpc.aio server keeps answering during atexit, where a thread-pool server stops. All servers
share one loop because grpc.aio has a single poller for each process.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from spaces_core.threads.interrupts import start_thread

_log = logging.getLogger("spaces.server")

_SECONDS = 30.0

_starting, _running = threading.Lock(), threading.Lock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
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

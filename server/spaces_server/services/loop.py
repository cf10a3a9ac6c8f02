"""The background event loop on which all of a process's gRPC servers run.

A grpc.aio server keeps answering during atexit, where a thread-pool server stops. All servers
share one loop because grpc.aio has a single poller for each process.
"""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")

_log = logging.getLogger("spaces.server")
_starting = threading.Lock()


@cache
def _start() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    # If the program runs grpc.aio too, the two loops race for the poller's wake-ups, harmlessly.
    loop.set_exception_handler(lambda _, context: _log.debug("Server loop: %r", context))
    threading.Thread(target=loop.run_forever, name="spaces-grpc", daemon=True).start()
    return loop


def server_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start()


def run(coroutine: Coroutine[Any, Any, Result], timeout: float) -> Result:
    return asyncio.run_coroutine_threadsafe(coroutine, server_loop()).result(timeout)

"""The handle of a read that runs in the background."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from spaces_client.runtime.operation import Operation
from spaces_client.runtime.workers import Workers

Result = TypeVar("Result")


class Transfer(Future[Result]):
    """A `concurrent.futures.Future` that can be awaited, and cancelled while it runs."""

    def __init__(self, work: Callable[[], Result], op: Operation, workers: Workers) -> None:
        super().__init__()
        self._op = op
        # Held while the work runs, and while the outcome is chosen.
        self._working = threading.Lock()
        self._settled = False
        workers.submit(lambda: self._run(work))

    def cancel(self) -> bool:
        """Stop the read. Once this returns, nothing more is written into its destination."""
        self._op.cancel()
        with self._working:
            settled, self._settled = self._settled, True
        if not settled:
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()

    def _run(self, work: Callable[[], Result]) -> None:
        with self._working:
            if self._op.cancelled:
                return
            try:
                result = work()
            except BaseException as error:
                finish = partial(self.set_exception, error)
            else:
                finish = partial(self.set_result, result)
            if self._op.cancelled:
                return
            self._settled = True
        finish()

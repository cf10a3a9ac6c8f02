"""The handle of work that runs in the background."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

Result = TypeVar("Result")


class SpacesFuture(Future[Result]):
    """A `concurrent.futures.Future` that can also be awaited, and cancelled while its work runs.

    The library makes these. Do not use the target of a read until its future is done. `stop` is the
    function that makes the work end soon. A future without one, such as a save's, cannot be
    cancelled.
    """

    def __init__(self, stop: Callable[[], None] | None = None) -> None:
        super().__init__()
        self._stop = stop
        # Held while the work runs, and while the outcome is chosen.
        self._working = threading.Lock()
        self._stopping = self._settled = False
        if stop is None:
            self.set_running_or_notify_cancel()

    def cancel(self) -> bool:
        """Stop a read or a pull, and return whether it was stopped before it had finished.

        Any thread may call this. Once it returns, nothing more is written into the target.
        """
        if self._stop is None:
            return False
        self._stopping = True
        self._stop()
        with self._working:
            settled, self._settled = self._settled, True
        if not settled:
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self).__await__()

    def fulfil(self, work: Callable[[], Result]) -> None:
        """Run `work` on this thread, and give the future its outcome. This never raises."""
        with self._working:
            if self._stopping:
                return
            try:
                finish = partial(self.set_result, work())
            except BaseException as error:
                finish = partial(self.set_exception, error)
            if self._stopping:
                return
            self._settled = True
        finish()

"""What one call has moved so far, for its report and its caller's `progress`."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable

Progress = Callable[[int, int], object]

# Counts as a route in reports.
RELAY = "relay"

# Longer than a read takes to pin its holders.
_TELL_SECONDS = 0.125


class Meter:
    """A call may read several batches. The lock guards the bytes."""

    def __init__(
        self, progress: Progress | None = None, before_attempt: Callable[[], object] = int
    ) -> None:
        self._before_attempt = before_attempt
        self._progress, self._lock, self._telling = progress, threading.Lock(), threading.Lock()
        self.attempts = self.wire_bytes = 0
        self.busy_seconds = 0.0
        # Of the batches that are done.
        self.bytes_by_route: Counter[str] = Counter()
        # Those of the batches that have not begun.
        self.bytes_ahead = 0
        self._done = self._total = 0
        self._relayed: Counter[str] = Counter()
        self._is_open, self._tell_at = False, 0.0

    def start_over(self) -> None:
        self.bytes_by_route.clear()

    def begin(self, nbytes: int) -> None:
        """An attempt at a batch of so many bytes starts."""
        self._before_attempt()
        self._done = self.bytes_by_route.total()
        self._total = self._done + nbytes + self.bytes_ahead
        self.attempts += not self._done or self._is_open
        self._is_open = True
        self._relayed.clear()
        if not self._done:
            self._tell_at = time.monotonic() + _TELL_SECONDS

    def end(self, bytes_by_route: Counter[str]) -> None:
        self.bytes_by_route += bytes_by_route - self._relayed
        self.bytes_by_route += Counter({RELAY: self._relayed.total()})
        self._is_open = False

    def moved(self, nbytes: int, filled: int) -> None:
        with self._lock:
            self.wire_bytes += nbytes
            self._done += filled

    def relayed(self, route: str, nbytes: int) -> None:
        """Of the attempt's bytes by a route, so many have come from relays."""
        with self._lock:
            self._relayed[route] += nbytes

    def tell(self) -> None:
        """Call `progress` now and then, and on one thread at a time."""
        if self._progress is not None and time.monotonic() >= self._tell_at:
            with self._telling:
                if time.monotonic() >= self._tell_at and self._done < self._total:
                    self._tell(self._done, self._total)
                    self._tell_at = time.monotonic() + _TELL_SECONDS

    def finish(self) -> None:
        self._tell(total := self.bytes_by_route.total(), total)

    def _tell(self, done: int, total: int) -> None:
        if self._progress is not None:
            try:
                self._progress(done, total)
            except OSError as error:
                # A route would take it for its own.
                raise RuntimeError(f"`progress` has raised {error!r}") from error

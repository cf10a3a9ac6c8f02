"""What one call has moved so far, for its report and its caller's `progress`."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable

from spaces_client.read.activity import Activity

Progress = Callable[[int, int], object]

# The time between two calls of `progress`. It is longer than a read takes to pin its holders.
_TELL_SECONDS = 0.125


class Meter:
    """Counts the bytes of one call, which may read several batches. The lock guards the counts."""

    def __init__(
        self,
        progress: Progress | None = None,
        before_attempt: Callable[[], object] = int,
        activity: Activity | None = None,
    ) -> None:
        """`activity` is that of the reader which makes the call. A checkpoint has none."""
        self.activity = activity
        self._before_attempt = before_attempt
        self._progress, self._lock, self._telling = progress, threading.Lock(), threading.Lock()
        self.attempts = self.wire_bytes = 0
        self.busy_seconds = 0.0
        # The bytes of the batches that are done, and of those that have not begun.
        self.bytes_by_route: Counter[str] = Counter()
        self.bytes_ahead = 0
        self._done = self._total = 0
        # Whether a batch has just ended, so that the next one continues its attempt.
        self._is_between_batches, self._tell_at = False, 0.0

    def start_over(self) -> None:
        self.bytes_by_route.clear()
        self._is_between_batches = False

    def begin(self, nbytes: int) -> bool:
        """Note that an attempt at a batch of this many bytes starts. Gives True for a retry."""
        self._before_attempt()
        self._done = self.bytes_by_route.total()
        self._total = self._done + nbytes + self.bytes_ahead
        is_new_attempt, self._is_between_batches = not self._is_between_batches, False
        self.attempts += is_new_attempt
        if not self._done:
            self._tell_at = time.monotonic() + _TELL_SECONDS
        return is_new_attempt and self.attempts > 1

    def end(self, bytes_by_route: Counter[str]) -> None:
        """Note that a batch is done, and which routes have filled it."""
        self.bytes_by_route += bytes_by_route
        self._is_between_batches = True

    def moved(self, nbytes: int, filled: int) -> None:
        with self._lock:
            self.wire_bytes += nbytes
            self._done += filled

    def tell(self) -> None:
        """Call `progress` now and then, and on one thread at a time."""
        if self._progress is not None and time.monotonic() >= self._tell_at:
            with self._telling:
                if time.monotonic() >= self._tell_at and self._done < self._total:
                    self._tell(self._done, self._total)
                    self._tell_at = time.monotonic() + _TELL_SECONDS

    def finish(self) -> None:
        self._tell(self.bytes_by_route.total(), self.bytes_by_route.total())

    def _tell(self, done: int, total: int) -> None:
        if self._progress is not None:
            try:
                self._progress(done, total)
            except OSError as error:
                # A route would mistake an OSError for a failure of its own.
                raise RuntimeError(f"`progress` has raised {error!r}") from error

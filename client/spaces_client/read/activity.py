"""What one reader has done, and how it has spent its time.

The reader has one clock. Each call that is under way names its phase, and the time goes to the
phase with the highest priority. So the times add up to the reader's age, even if threads overlap.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from spaces_core.threads.interrupts import with_cleanup

if TYPE_CHECKING:
    from spaces_client.routes.base import Route


Result = TypeVar("Result")


class Phase(NamedTuple):
    priority: int
    kind: str
    # For "computing", which of the user's code runs.
    place: str = ""


ELSEWHERE = Phase(0, "elsewhere")
WAITING = Phase(1, "waiting")
IN_PIN_BLOCK = Phase(2, "computing", "its pin() block")
MOVING = Phase(4, "moving")


def computing(place: str) -> Phase:
    return Phase(3, "computing", place)


class Totals(NamedTuple):
    """A reader's counters at one moment."""

    # The calls that have ended, by whether they gave a version or an error.
    reads: int
    failures: int
    retries: int
    moved_bytes: int
    bytes_by_route: Counter[str]
    seconds: Counter[Phase]

    def since(self, earlier: Totals) -> Totals:
        return Totals(*(now - then for now, then in zip(self, earlier)))  # type: ignore[operator]


class Activity:
    """Any thread may call it. The lock guards all fields.

    The lock is reentrant, since the garbage collector may end a pin's block at any point.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # It is called once, when the first call begins. The clock starts then too.
        self.on_first_call: Callable[[], object] | None = None
        self._calls: dict[object, Phase] = {}
        self.phase, self._since = ELSEWHERE, 0.0
        self._seconds: defaultdict[Phase, float] = defaultdict(float)
        self._received: Counter[tuple[str, int]] = Counter()
        self._reads = self._failures = self._retries = self._moved_bytes = 0
        # The version and the run that the last call has delivered, and the error of a later one.
        self.holds: tuple[int, str] | None = None
        self.error = ""
        # One of the names that were read last, and the routes that have been used of late.
        self.tensor = ""
        self.routes: set[Route] = set()

    def enter(self, call: object, phase: Phase) -> None:
        """Note that a call begins a phase. Any object that is the call's own can stand for it."""
        with self._lock:
            if not self._since:
                if self.on_first_call is not None:
                    self.on_first_call()
                self._since, self.on_first_call = time.monotonic(), None
            self._calls[call] = phase
            self._tick()

    def leave(self, call: object, result: tuple[int, str] | Exception | None = None) -> None:
        """Note that a call has ended, perhaps with a version and its run. It may be repeated."""
        if call not in self._calls:
            return
        with self._lock:
            if self._calls.pop(call, None) is not None:
                if isinstance(result, Exception):
                    self._failures += 1
                    self.error = f"{type(result).__name__}: {result}"
                elif result is not None:
                    self._reads += 1
                    self.holds, self.error = result, ""
                self._tick()

    def spend(self, phase: Phase, work: Callable[[], Result]) -> Result:
        """Call `work`, and count its time as this phase."""
        call = object()

        def run() -> Result:
            self.enter(call, phase)
            return work()

        return with_cleanup(run, lambda: self.leave(call))

    def retried(self) -> None:
        with self._lock:
            self._retries += 1

    def moved(self, nbytes: int) -> None:
        """Count bytes as they arrive. They are counted by route only when their attempt ends."""
        with self._lock:
            self._moved_bytes += nbytes

    def count(self, route: str, rank: int, nbytes: int) -> None:
        with self._lock:
            self._received[route, rank] += nbytes

    def received(self) -> dict[str, dict[int, int]]:
        """The payload bytes so far, by route and rank, including those of repeated attempts."""
        counts: dict[str, dict[int, int]] = {}
        with self._lock:
            for (route, rank), nbytes in sorted(self._received.items()):
                counts.setdefault(route, {})[rank] = nbytes
        return counts

    def totals(self) -> Totals:
        with self._lock:
            self._tick()
            by_route = Counter({route: sum(n.values()) for route, n in self.received().items()})
            counts = self._reads, self._failures, self._retries, self._moved_bytes
            return Totals(*counts, by_route, Counter(self._seconds))

    def _tick(self) -> None:
        if self._since:
            now = time.monotonic()
            self._seconds[self.phase] += now - self._since
            self._since, self.phase = now, max(self._calls.values(), default=ELSEWHERE)

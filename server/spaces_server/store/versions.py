"""Drives a rank's version rules with real threads and time, and mirrors them in its seqlock.

An update whose kernels are still queued has ended for the job, which goes on. For readers it has
not ended: the sequence stays odd until the device events that follow those kernels have passed.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from spaces_core import limits
from spaces_core.device import devices
from spaces_core.errors import DeviceError, RacedError
from spaces_core.faults import fault_point
from spaces_core.seqlock import sequence_of
from spaces_core.threads.interrupts import start_thread_soon, with_cleanup
from spaces_core.threads.wakeups import Wakeups
from spaces_core.wording import abbreviate
from spaces_server.store.table import Table

_log = logging.getLogger("spaces.server")

_IDLE_SECONDS = 10.0
_WARN_SECONDS = 1.0
_HELD = (
    "Rank %d has waited a second to update its tensors, which are being read by %s. Readers of a "
    "snapshot() delay no step, and Spaces(max_hold=) limits this wait."
)


class Versions:
    """The table's lock guards the rules, the sequence word, the events and the start of a copy."""

    def __init__(self, table: Table) -> None:
        self.table, self._rules = table, table.rules
        self._rank, self._seqlock, self._lock = table.rank, table.seqlock, table.lock
        self.wakeups = Wakeups()
        # The thread of each update that is open.
        self._threads: dict[Hashable, int] = {}
        # The threads that are inside `exclusively`.
        self._copying: set[int] = set()
        # The device events that follow the kernels of updates that have ended.
        self._events: list[devices.Event] = []
        # The thread that waits for those events holds this lock for as long as it runs.
        self._watching = threading.Lock()
        self._closed = False
        # What the readers' pins have cost the updates. Only the threads that train write these.
        self._updates_held, self._holds_broken, self._seconds_held = 0, 0, 0.0
        self._mirror()

    @property
    def version(self) -> int:
        """The version of the last update. Readers see it once that update's kernels have ended."""
        return self._rules.version

    def begin(
        self, update: Hashable, version: int | None = None, *, is_extra: bool = False
    ) -> None:
        """Wait for the pins and mark live memory as changing. Call `end` even if this raises."""
        with self._lock:
            self._rules.request(update, version, is_extra=is_extra)
            self._threads[update] = threading.get_ident()
        self._await_readers()
        if self._copying:
            self.wakeups.wait_until(lambda: not self._copying, limits.PIN_TTL)

    def end(
        self,
        update: Hashable,
        *,
        done: bool,
        wrote: bool = True,
        after: Sequence[devices.Event] = (),
        collectives: int | None = None,
    ) -> None:
        """End an update. `after` has the device events that follow its kernels."""
        with self._lock:
            self._events += after
            self._rules.end(
                update, time.monotonic(), done=done, wrote=wrote, collectives=collectives
            )
            self._mirror()
            self._threads.pop(update, None)
            if self._events and not self._watching.locked():
                # If there is no thread to be had, the next update tries again.
                start_thread_soon(self._watch, "spaces-events")
        if self._events:
            self.wakeups.notify()
        if not self._rules.writing:
            self._seqlock.announce()

    def await_devices(self, seconds: float = limits.DEVICE_SECONDS) -> None:
        """Wait until the kernels of the updates so far have ended, and tell the readers."""
        with self._lock:
            events = list(self._events)
        if events:
            devices.wait(events, seconds)
            with self._lock:
                self._events = [event for event in self._events if event not in events]
                self._mirror()
            self._seqlock.announce()

    def updating_here(self, thread: int | None = None) -> bool:
        """Whether the calling thread, or the thread with this identifier, is inside an update."""
        return (thread or threading.get_ident()) in self._threads.values()

    def pinned_by(self) -> list[str]:
        """The names of the readers whose pins would delay an update."""
        with self._lock:
            return sorted({pin.reader for pin in self._rules.in_force(time.monotonic()).values()})

    def metrics(self) -> dict[str, float]:
        since = self._rules.held_since
        return {
            "pins": len(self.pinned_by()),
            "seconds_held": self._seconds_held + (0 if since is None else time.monotonic() - since),
            "updates_held": self._updates_held,
            "holds_broken": self._holds_broken,
        }

    def close(self) -> None:
        """Let a waiting update go on, and end the thread that waits for events."""
        with self._lock:
            self._closed = True
            self._rules.pins.clear()
        self.wakeups.notify()

    def exclusively(self, copy: Callable[[], None]) -> None:
        """Keep updates out of one short copy that would crash if its memory were freed."""
        thread = threading.get_ident()

        def guarded() -> None:
            with self._lock:
                if self._rules.writing:
                    raise RacedError(f"Rank {self._rank} is inside update().")
                self._copying.add(thread)
            copy()

        def leave() -> None:
            self._copying.discard(thread)
            self.wakeups.notify()

        with_cleanup(guarded, leave)

    def _await_readers(self) -> None:
        started = time.monotonic()
        waited = warned = False
        while True:
            with self._lock:
                count, now = self.wakeups.count, time.monotonic()
                pins = self._rules.in_force(now)
                pause = self._rules.try_start(now)
                self._mirror()
            if not pause:
                break
            if not warned and now - started >= _WARN_SECONDS:
                warned = True
                _log.warning(
                    _HELD, self._rank, abbreviate(sorted({p.reader for p in pins.values()}))
                )
            self._updates_held += not waited
            waited = True
            fault_point("update.held")
            self.wakeups.wait(count, pause if warned else min(pause, started + _WARN_SECONDS - now))
        if waited:
            self._seconds_held += now - started
        # The update has started despite these pins, so max_hold has ended them.
        if pins:
            self._holds_broken += 1
            self._seqlock.announce()

    def _watch(self) -> None:
        """Show readers each version as soon as its events have passed. Ends when it is idle."""
        if not self._watching.acquire(blocking=False):
            return
        busy_at = time.monotonic()
        while True:
            with self._lock:
                count, now = self.wakeups.count, time.monotonic()
                if self._events:
                    busy_at = now
                if self._closed or now - busy_at > _IDLE_SECONDS:
                    self._watching.release()
                    return
            with suppress(DeviceError):
                self.await_devices(1.0)
            if not self._events:
                self.wakeups.wait(count, 1.0)

    def _mirror(self) -> None:
        """Write the rules' state where readers see it. The caller holds the lock."""
        # Readers learn of a new numbering no later than of the version that it starts at.
        self.table.renumber()
        writing = self._rules.writing
        if writing or not self._events:
            self._seqlock.set_sequence(sequence_of(self._rules.version, writing=writing))

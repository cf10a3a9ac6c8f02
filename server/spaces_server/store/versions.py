"""Drives a rank's version rules with real threads and time, and mirrors them in its seqlock.

An update whose kernels are still queued has ended for the job, which goes on. For readers it goes
on too: the sequence stays odd until its events have passed.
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
from spaces_core.manifest import PinTerms
from spaces_core.seqlock import sequence_of
from spaces_core.threads.interrupts import start_thread_soon, with_cleanup
from spaces_core.threads.wakeups import Wakeups
from spaces_core.wording import abbreviate
from spaces_server.store.seqlock import Seqlock
from spaces_server.store.table import Table
from spaces_server.store.usage import Usage
from spaces_server.store.version_rules import VersionRules

_log = logging.getLogger("spaces.server")

_IDLE_SECONDS = 10.0
_WARN_SECONDS = 1.0
_HELD = (
    "Rank %d has waited a second to update its tensors, which are being read by %s. Readers of a "
    "snapshot() delay no step, and Spaces(max_hold=) limits this wait."
)


class Versions:
    """The lock guards the rules, the sequence word, the events and the start of a copy."""

    def __init__(self, rules: VersionRules, seqlock: Seqlock, table: Table, usage: Usage) -> None:
        self._rank, self._seqlock, self._table, self._usage = rules.rank, seqlock, table, usage
        self._lock, self._wakeups = threading.Lock(), Wakeups()
        self._rules = rules
        # The thread of each update that is open.
        self._threads: dict[Hashable, int] = {}
        self._copying: set[int] = set()
        # After the kernels of updates that have ended.
        self._events: list[devices.Event] = []
        self._watching, self._closed = threading.Lock(), False
        self._mirror()

    @property
    def version(self) -> int:
        """That of the last update, which readers may not see yet."""
        return self._rules.version

    def begin(
        self, update: Hashable, version: int | None = None, *, is_extra: bool = False
    ) -> None:
        """Wait for the pins and mark live memory as changing. Call `end` even if this raises."""
        with self._lock:
            self._rules.request(update, version, is_extra=is_extra)
            self._threads[update] = threading.get_ident()
        count = self._await_readers()
        deadline = time.monotonic() + limits.LEASE_SECONDS
        while self._copying and (pause := deadline - time.monotonic()) > 0:
            self._wakeups.wait(count, pause)
            count = self._wakeups.count

    def end(
        self,
        update: Hashable,
        *,
        done: bool,
        wrote: bool = True,
        after: Sequence[devices.Event] = (),
        collectives: int | None = None,
    ) -> None:
        with self._lock:
            self._events += after
            self._rules.end(
                update, time.monotonic(), done=done, wrote=wrote, collectives=collectives
            )
            self._mirror()
            self._threads.pop(update, None)
            if self._events and not self._watching.locked():
                # If there is no thread to be had, the next update tries again.
                start_thread_soon(self._watch, "spaces-events", lambda _: None)
        if self._events:
            self._wakeups.notify()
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

    def updating_here(self) -> bool:
        """Whether the calling thread is inside an update."""
        return threading.get_ident() in self._threads.values()

    def pin(self, terms: PinTerms) -> int:
        lease, version, seconds, renew, reader, *_ = terms
        with self._lock:
            now = time.monotonic()
            version = self._rules.pin(lease, version, seconds, now, renew=renew, reader=reader)
        self._wakeups.notify()
        return version

    def is_pinned(self, lease: int) -> bool:
        pin = self._rules.leases.get(lease)
        return pin is not None and (self._rules.writing or pin.expires > time.monotonic())

    def is_broken(self, lease: int) -> bool:
        """Whether `max_hold` has ended that pin."""
        with self._lock:
            return lease in self._rules.broken

    def pinned_by(self) -> list[str]:
        """The readers that would hold back an update."""
        with self._lock:
            return self._readers(time.monotonic())

    def held_for(self) -> float:
        """How long an update has been waiting."""
        since = self._rules.held_since
        return 0.0 if since is None else time.monotonic() - since

    def unpin(self, lease: int) -> None:
        with self._lock:
            self._rules.unpin(lease)
        self._wakeups.notify()

    def close(self) -> None:
        self._closed = True
        for lease in list(self._rules.leases):
            self.unpin(lease)
        self._wakeups.notify()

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
            self._wakeups.notify()

        with_cleanup(guarded, leave)

    def _await_readers(self) -> int:
        """Gives the count of wake-ups at which the update began."""
        started, usage, warned = time.monotonic(), self._usage, False
        waited = False
        while True:
            with self._lock:
                count, now = self._wakeups.count, time.monotonic()
                readers = self._readers(now) if self._rules.leases else []
                pause = self._rules.try_start(now)
                self._mirror()
            if not pause:
                break
            if not warned and now - started >= _WARN_SECONDS:
                warned = True
                _log.warning(_HELD, self._rank, abbreviate(readers))
            usage.updates_held += not waited
            waited = True
            fault_point("update.held")
            self._wakeups.wait(
                count, pause if warned else min(pause, started + _WARN_SECONDS - now)
            )
        if waited:
            usage.seconds_held += now - started
        if readers:
            usage.holds_broken += 1
            self._seqlock.announce()
        return count

    def _readers(self, now: float) -> list[str]:
        pins = {} if self._rules.writing else self._rules.in_force(now)
        return sorted({pin.reader for pin in pins.values()})

    def _watch(self) -> None:
        if not self._watching.acquire(blocking=False):
            return
        busy_at = time.monotonic()
        while True:
            with self._lock:
                count, now = self._wakeups.count, time.monotonic()
                busy_at = now if self._events else busy_at
                if self._closed or now - busy_at > _IDLE_SECONDS:
                    self._watching.release()
                    return
            with suppress(DeviceError):
                self.await_devices(1.0)
            if not self._events:
                self._wakeups.wait(count, 1.0)

    def _mirror(self) -> None:
        # Readers learn of a new numbering no later than of the version that it starts at.
        if self._rules.numbering != self._table.numbering:
            self._table.renumber(self._rules.numbering)
        if (writing := self._rules.writing) or not self._events:
            self._seqlock.set_sequence(sequence_of(self._rules.version, writing=writing))

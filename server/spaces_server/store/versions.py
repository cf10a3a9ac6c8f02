"""A rank's version, and the pins that hold its next update back.

A pin names a version. The rank keeps updating until it has published that version or a later
one, and its next update then waits until the pin is released or its lease runs out.

- Nobody waits in a cycle. `pin` answers at once with the version at which the rank will stop. A
  reader that hears of a higher one moves all its pins there, so a rank at v is let through to meet
  a peer that waits for it in a collective at v + 1.
- The owner does not starve. Once an update is waiting, new pins are put on the version that it
  will publish, so only the pins that were already there hold it back.
- Readers do not starve. A pin on a coming version is in force the moment that it is published,
  and its lease starts afresh then, however long the update took.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from spaces_core import limits
from spaces_core.errors import LimitError, RacedError, VersionConflictError
from spaces_core.seqlock import sequence_of
from spaces_server.store.seqlock import Seqlock


class _Lease(NamedTuple):
    version: int
    expires: float
    seconds: float


class Versions:
    """The condition's lock guards all fields and the sequence word."""

    def __init__(self, rank: int, seqlock: Seqlock) -> None:
        self._rank = rank
        self._seqlock = seqlock
        self._changed = threading.Condition(threading.Lock())
        self._leases: dict[int, _Lease] = {}
        # The version that a waiting, running or failed update is heading for.
        self._coming: int | None = None
        # The thread of each update() that is open, nested ones included.
        self._updaters: list[int] = []
        self._spoiled = False
        self._copies = 0

    def begin(self, version: int | None) -> None:
        """Wait for the pins and mark live memory as changing. Calls may nest."""
        with self._changed:
            current = self._seqlock.state().version
            if version is not None and not current < version <= limits.MAX_VERSION:
                raise VersionConflictError(
                    f"Rank {self._rank} is at version {current} and cannot update to {version}. "
                    "Versions only rise, and stay below 2**62."
                )
            if not self._updaters:
                self._coming, self._spoiled = current + 1, False
            self._coming = version or self._coming
            self._updaters.append(threading.get_ident())
            try:
                while (pause := self._held_for(current)) > 0:
                    self._changed.wait(pause)
            except BaseException:
                self._updaters.remove(threading.get_ident())
                if not self._updaters and not self._seqlock.state().writing:
                    self._coming = None
                raise
            self._seqlock.set_sequence(sequence_of(current, writing=True))
            self._changed.wait_for(lambda: not self._copies, limits.LEASE_SECONDS)

    def end(self, *, done: bool) -> None:
        """Leave an update. If any part of it failed, readers stay out until one succeeds."""
        with self._changed:
            me = threading.get_ident()
            self._updaters.remove(me if me in self._updaters else self._updaters[-1])
            self._spoiled |= not done
            if self._updaters or self._spoiled or self._coming is None:
                return
            for key, lease in self._leases.items():
                # Those that had run out before the update were dropped when it began.
                if lease.version <= self._coming:
                    self._leases[key] = lease._replace(expires=time.monotonic() + lease.seconds)
            self._seqlock.set_sequence(sequence_of(self._coming, writing=False))
            self._coming = None
        self._seqlock.announce()

    def updating_here(self) -> bool:
        """Whether the calling thread is inside an update."""
        return threading.get_ident() in self._updaters

    def pin(self, lease: int, version: int, seconds: float, renew: bool = False) -> int:
        """Place, move or renew a pin. Gives the version at which the rank will be held."""
        if not 0 < seconds <= limits.MAX_LEASE_SECONDS:
            raise LimitError(
                f"A lease of {seconds} s was asked of rank {self._rank}. Ask for more than 0 and "
                f"at most {limits.MAX_LEASE_SECONDS:g} s, and renew it."
            )
        with self._changed:
            now, state = time.monotonic(), self._seqlock.state()
            old = self._leases.get(lease)
            if old is not None and old.expires <= now:
                old = None
            if old is not None and renew:
                version = old.version
            in_force = old is not None and old.version <= state.version and not state.writing
            if in_force and version <= state.version:
                version = state.version
            else:
                version = max(version, state.version if self._coming is None else self._coming)
            if old is None and not renew:
                self._make_room(now)
            if old is not None or not renew:
                self._leases[lease] = _Lease(version, now + seconds, seconds)
                self._changed.notify_all()
            return version

    def unpin(self, lease: int) -> None:
        with self._changed:
            self._leases.pop(lease, None)
            self._changed.notify_all()

    def unpin_all(self) -> None:
        with self._changed:
            self._leases.clear()
            self._changed.notify_all()

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Keep updates out of one short copy that would crash if its memory were freed."""
        with self._changed:
            if self._seqlock.state().writing:
                raise RacedError(f"Rank {self._rank} is inside update().")
            self._copies += 1
        try:
            yield
        finally:
            with self._changed:
                self._copies -= 1
                self._changed.notify_all()

    def _held_for(self, current: int) -> float:
        """Seconds until the last lease on the current version runs out."""
        if not self._leases or self._seqlock.state().writing:
            return 0.0
        now = time.monotonic()
        self._forget_expired(now)
        stored = (lease.expires for lease in self._leases.values() if lease.version <= current)
        return max(stored, default=now) - now

    def _forget_expired(self, now: float) -> None:
        self._leases = {key: lease for key, lease in self._leases.items() if lease.expires > now}

    def _make_room(self, now: float) -> None:
        if len(self._leases) >= limits.MAX_LEASES:
            self._forget_expired(now)
        if len(self._leases) >= limits.MAX_LEASES:
            raise LimitError(
                f"Rank {self._rank} already has {limits.MAX_LEASES} pins. Run fewer reads at once."
            )

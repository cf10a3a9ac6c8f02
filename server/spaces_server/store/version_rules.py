"""The owner's half of the version protocol: a state machine with no I/O, threads or clocks.

    published --request--> waiting --try_start--> writing --end--> published, at a higher version

An update that fails leaves the rank writing, which keeps readers out until another one succeeds.
Nobody can tell whether that one repeats it or skips it, so `numbering` tells readers of the failure
until an update is given its number. An update that turns out to have written nothing leaves the
rank at the version that it had.

A pin names a version. The rank keeps updating until it has published that version or a later
one, and its next update then waits until the pin is released or its lease runs out.

- Nobody waits in a cycle. `pin` answers at once with the version at which the rank will stop. A
  reader that hears of a higher one moves all its pins there, so a rank at v is let through to meet
  a peer that waits for it in a collective at v + 1.
- The owner does not starve. Once an update is waiting, new pins are put on the version that it
  will publish, so only the pins that were already there hold it back.
- Readers do not starve. A pin on a coming version is in force the moment that it is published,
  and its lease starts afresh then, however long the update took.
- With `max_hold`, an update that has waited so long ends the pins in force, and goes on.

Pins only help a read to finish. That its bytes are of one version rests on spaces_core.seqlock.
The reader's half is spaces_client.read.rules.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from spaces_core import limits
from spaces_core.errors import LimitError, VersionConflictError, held_too_long
from spaces_core.numbering import Numbering

_BROKEN_KEPT = 1024


class Lease(NamedTuple):
    version: int
    expires: float
    seconds: float
    reader: str = ""


def check_lease(seconds: float, rank: int) -> None:
    if not 0 < seconds <= limits.MAX_LEASE_SECONDS:
        raise LimitError(
            f"A lease of {seconds} s was asked of rank {rank}. Ask for more than 0 and at most "
            f"{limits.MAX_LEASE_SECONDS:g} s, and renew it."
        )


class VersionRules:
    """Updates that overlap, nested or on several threads, publish one version together."""

    def __init__(self, rank: int, version: int = 0, max_hold: float = math.inf) -> None:
        self.rank, self._max_hold = rank, max_hold
        self.version, self.writing = version, False
        self.numbering = Numbering()
        self.leases: dict[int, Lease] = {}
        # The last pins that `max_hold` has ended, and since when an update has been waiting.
        self.broken: deque[int] = deque(maxlen=_BROKEN_KEPT)
        self.held_since: float | None = None
        self._open: set[Hashable] = set()
        # The version that a waiting, running or failed update is heading for.
        self._coming = 0
        self._spoiled = self._numbered = self._is_extra = False
        # Whether an update has failed since the last version.
        self._missed = False
        # Whether an update that has ended may have written since the last version.
        self._written = False
        # The job's collectives are counted from the first version on, since a pipeline's stages
        # may each update at another point of a step. These are that version, its count, and the
        # count at the last version.
        self._since: int | None = None
        self._first_count = self._last_count = 0

    def request(
        self, update: Hashable, version: int | None = None, *, is_extra: bool = False
    ) -> None:
        """An update wants to write, and to publish `version` or else the next one."""
        if version is not None and not self.version < version <= limits.MAX_VERSION:
            raise VersionConflictError(
                f"Rank {self.rank} is at version {self.version} and cannot update to {version}. "
                "Versions only rise, and stay below 2**62. Number an update by the steps that are "
                "done once it has ended."
            )
        if not self._open:
            self._coming, self._spoiled = self.version + 1, False
            self._numbered, self._is_extra = False, is_extra
        self._numbered |= version is not None and not is_extra
        self._coming = version or self._coming
        self._open.add(update)

    def in_force(self, now: float) -> dict[int, Lease]:
        """The pins that hold back an update."""
        self._forget_expired(now)
        return {key: pin for key, pin in self.leases.items() if pin.version <= self.version}

    def try_start(self, now: float) -> float:
        """Start writing and give 0, or give the seconds until the last pin in force runs out."""
        if self.leases and not self.writing and (pins := self.in_force(now)):
            self.held_since = now if self.held_since is None else self.held_since
            until = min(max(pin.expires for pin in pins.values()), self.held_since + self._max_hold)
            if until > now:
                return until - now
            for key in pins:
                self.broken.append(key)
                del self.leases[key]
        self.writing, self.held_since = True, None
        return 0.0

    def end(
        self,
        update: Hashable,
        now: float,
        *,
        done: bool,
        wrote: bool = True,
        collectives: int | None = None,
    ) -> None:
        """An update has finished, failed, or given up waiting. Saying so twice does no harm."""
        self._missed |= not done
        if update not in self._open:
            return
        self._spoiled |= self.writing and not done
        self._written |= self.writing and wrote
        is_last = self.writing and len(self._open) == 1
        # An update that has written nothing does not repair what a failed one has left.
        repairs = wrote or not self._missed
        if is_last and not self._written:
            self.writing = False
        elif is_last and repairs and not self._spoiled:
            for key, pin in self.leases.items():
                # Those that had run out before the update were dropped when it started.
                if pin.version <= self._coming:
                    self.leases[key] = pin._replace(expires=now + pin.seconds)
            self.version = self._coming
            self._renumber(self._last_count if collectives is None else collectives)
            self.writing = self._missed = self._written = False
        self._open.remove(update)
        self.held_since = self.held_since if self._open else None

    def pin(
        self, lease: int, version: int, seconds: float, now: float, *, renew: bool, reader: str = ""
    ) -> int:
        """Place, move or renew a pin. Gives the version at which the rank will be held."""
        check_lease(seconds, self.rank)
        if lease in self.broken:
            raise held_too_long(self.rank)
        old = self.leases.get(lease)
        if old is not None and old.expires <= now:
            old = None
        if old is not None and renew:
            version = old.version
        in_force = old is not None and old.version <= self.version and not self.writing
        if in_force and version <= self.version:
            version = self.version
        else:
            version = max(version, self._coming if self._open or self.writing else self.version)
        if old is None and not renew:
            self._make_room(now)
        if old is not None or not renew:
            self.leases[lease] = Lease(version, now + seconds, seconds, reader)
        return version

    def unpin(self, lease: int) -> None:
        self.leases.pop(lease, None)

    def _renumber(self, collectives: int) -> None:
        """Note how the version that has just been published came about."""
        numbering, version = self.numbering, self.version
        if self._numbered:
            if numbering.failures or numbering.extra_versions:
                numbering = Numbering(counted_at=version)
        else:
            if self._missed:
                numbering = numbering._replace(failures=(numbering.failures + version) % 2**64)
            if self._is_extra:
                numbering = numbering._replace(extra_versions=numbering.extra_versions + 1)
            if self._missed or self._is_extra:
                numbering = numbering._replace(counted_at=version)
        # The count falls if the job has made a new process group.
        if self._since is None or self._numbered or collectives < self._last_count:
            self._since, self._first_count, self._last_count = version, collectives, collectives
            numbering = numbering._replace(paces_since=0, paces=())
        in_all, new = collectives - self._first_count, collectives - self._last_count
        self.numbering = numbering.with_version(version, self._since, in_all, new)
        self._last_count = collectives

    def _forget_expired(self, now: float) -> None:
        self.leases = {key: pin for key, pin in self.leases.items() if pin.expires > now}

    def _make_room(self, now: float) -> None:
        if len(self.leases) >= limits.MAX_LEASES:
            self._forget_expired(now)
        if len(self.leases) >= limits.MAX_LEASES:
            raise LimitError(
                f"Rank {self.rank} already has {limits.MAX_LEASES} pins. Run fewer reads at once."
            )

"""The holder's half of the version protocol: a state machine with no I/O, threads or clocks.

    published --request--> waiting --try_start--> writing --end--> published, at a higher version

An update that fails leaves the rank writing, which keeps readers out until another one succeeds.
Nobody can tell whether the next update repeats the failed one or skips it. So `numbering` tells
readers of the failure, until an update is given its version. An update that turns out to have
written nothing leaves the rank at the version that it had.

A live pin names a version. The rank keeps updating until it has published that version or a later
one. The pin is then *in force*: the next update waits until the pin is released or runs out.

- Nobody waits in a cycle. `pin` answers at once with the version at which the rank will stop. A
  reader that hears of a higher version moves all its pins there. So a rank at version v is let
  through to meet a peer that waits for it in a collective at v + 1.
- The holder does not starve. Once an update is waiting, new pins are put on the version that it
  will publish, so only the pins that were already there delay it.
- Readers do not starve. A pin on a coming version is in force the moment that the version is
  published. Its ttl starts afresh then, however long the update took.
- An update that has waited for `max_hold` seconds ends the pins in force, and goes on.

The reader's half is spaces_client.read.rules.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from spaces_core import limits
from spaces_core.errors import LimitError, VersionConflictError, held_too_long
from spaces_core.manifest import MAX_HOLD, PinTerms
from spaces_core.numbering import Numbering
from spaces_server.store.pins import Pin, PinTable


class VersionRules:
    """Updates that overlap, nested or on several threads, publish one version together."""

    def __init__(self, rank: int, version: int = 0, max_hold: float = math.inf) -> None:
        self.rank, self._max_hold = rank, max_hold
        self.version, self.writing = version, False
        self.numbering = Numbering()
        self.pins = PinTable(rank)
        # Since when an update has been waiting for pins.
        self.held_since: float | None = None
        # The updates that have been requested and have not ended.
        self._open: set[Hashable] = set()
        # The version that a waiting, running or failed update is heading for.
        self._coming = 0
        # Whether one of the open updates has failed while writing.
        self._spoiled = False
        # Whether the coming version was given by the caller, and whether it is not a step.
        self._numbered = self._is_extra = False
        # Whether an update has failed since the last version.
        self._missed = False
        # Whether an update that has ended may have written since the last version.
        self._written = False
        # The job's collectives are counted from the first version on, since a pipeline's stages
        # may each update at another point of a step. These are that version, the count at that
        # version, and the count at the last version.
        self._since: int | None = None
        self._first_count = self._last_count = 0

    def request(
        self, update: Hashable, version: int | None = None, *, is_extra: bool = False
    ) -> None:
        """Note that an update wants to write, and then to publish `version` or else the next one.

        `is_extra` marks a version that comes from a load or a repeated snapshot, and not from a
        step.
        """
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

    def in_force(self, now: float) -> dict[Hashable, Pin]:
        """Give the pins that an update would have to wait for."""
        if self.writing or not self.pins:
            return {}
        self.pins.expire(now)
        return {key: pin for key, pin in self.pins.items() if self._is_in_force(pin)}

    def try_start(self, now: float) -> float:
        """Start writing and give 0, or give the seconds until the last pin in force runs out."""
        if pins := self.in_force(now):
            if self.held_since is None:
                self.held_since = now
            until = min(max(pin.expires for pin in pins.values()), self.held_since + self._max_hold)
            if until > now:
                return until - now
            for pin_id in pins:
                self.pins.end(pin_id, MAX_HOLD)
        self.writing, self.held_since = True, None
        for pin in self.pins.values():
            self._pause(pin)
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
        """Note that an update has finished, failed, or given up waiting.

        Repeating this does no harm. `collectives` is how many the job's process group has made.
        """
        self._missed |= not done
        if update not in self._open:
            return
        self._spoiled |= self.writing and not done
        self._written |= self.writing and wrote
        is_last = self.writing and len(self._open) == 1
        # An update that has written nothing does not repair what a failed one has left.
        repairs = wrote or not self._missed
        if is_last and not self._written:
            self._resume_pins(now, self.version)
            self.writing = False
        elif is_last and repairs and not self._spoiled:
            self._resume_pins(now, self._coming)
            self.version = self._coming
            self._renumber(self._last_count if collectives is None else collectives)
            self.writing = self._missed = self._written = False
        self._open.remove(update)
        if not self._open:
            self.held_since = None

    def pin(self, terms: PinTerms, now: float) -> int:
        """Place, move, renew or release a pin. Gives the version that is pinned."""
        if not 0 <= terms.ttl <= limits.MAX_PIN_TTL:
            raise LimitError(
                f"A pin with a ttl of {terms.ttl} s was asked of rank {self.rank}. Ask for at most "
                f"{limits.MAX_PIN_TTL:g} s, and renew it."
            )
        if not terms.ttl:
            self.pins.pop(terms.pin_id, None)
            return self.version
        if self.pins.causes.get(terms.pin_id) == MAX_HOLD:
            raise held_too_long(self.rank)
        old = self.pins.find(terms.pin_id, now)
        if terms.renew and old is not None:
            pin = replace(old, ttl=terms.ttl)
        else:
            layout_ids = frozenset(terms.layout_ids)
            pin = Pin(terms.version, terms.ttl, terms.reader, terms.live, layout_ids)
        if pin.live:
            # A pin that is in force keeps its place ahead of a waiting update.
            keeps_place = old is not None and self._is_in_force(old) and self._is_in_force(pin)
            is_leaving = (self._open or self.writing) and not keeps_place
            pin.version = max(pin.version, self._coming if is_leaving else self.version)
        if old is not None or not terms.renew:
            self.pins.place(terms.pin_id, pin, now)
            self._pause(pin)
        return pin.version

    def _is_in_force(self, pin: Pin) -> bool:
        return pin.live and pin.version <= self.version and not self.writing

    def _pause(self, pin: Pin) -> None:
        """Keep a pin from running out during the update that it is waiting for."""
        if pin.live and self.writing and pin.version <= self._coming:
            pin.expires = math.inf

    def _resume_pins(self, now: float, published: int) -> None:
        """Start afresh the ttl of the pins that were paused, or that now come into force."""
        for pin in self.pins.values():
            if pin.expires == math.inf or (pin.live and pin.version <= published):
                pin.renew(now)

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
            numbering = numbering._replace(rates_since=0, rates=())
        in_all, new = collectives - self._first_count, collectives - self._last_count
        self.numbering = numbering.with_version(version, self._since, in_all, new)
        self._last_count = collectives

"""Tells whether one version means the same training step on several ranks.

Ranks that number their updates agree by construction. The others only count their updates, so each
publishes what could have put its count off. The job's collectives are the best witness, since every
rank makes all of them: a rank that has skipped an update has made more of them by the same version.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

ADVICE = "Have every rank number its steps, with update(version=) or track(optimizer, version=)."

# A reader may be a few changes of pace behind the rank.
_RATES_KEPT = 4


class CollectiveRate(NamedTuple):
    """From `version` on, which came after `collectives`, each version takes `per_version` more."""

    version: int
    collectives: int
    per_version: int


class Numbering(NamedTuple):
    """What a rank has counted since its last numbered update. See spaces.proto.

    It changes only when something unusual happens, as every change makes a new manifest.
    """

    failures: int = 0
    extra_versions: int = 0
    counted_at: int = 0
    rates_since: int = 0
    rates: tuple[CollectiveRate, ...] = ()

    def collectives_at(self, version: int) -> int | None:
        """How many there have been between `rates_since` and a version, if that is known."""
        for start, collectives, per_version in reversed(self.rates):
            if start <= version:
                return collectives + (version - start) * per_version
        return None

    def with_version(self, version: int, since: int, collectives: int, last: int) -> Numbering:
        """After a version that came `collectives` after the version `since`, `last` of them new."""
        if self.collectives_at(version) == collectives or not collectives:
            return self
        rates = (*self.rates, CollectiveRate(version, collectives, last))[-_RATES_KEPT:]
        return self._replace(rates_since=since, rates=rates)


def why_parted(ranks: Collection[Numbering], version: int) -> str | None:
    """Why this version may mean different steps on these ranks. None if there is no sign of it."""
    are_counted = all(rank.counted_at <= version for rank in ranks)
    if are_counted and len({rank.extra_versions for rank in ranks}) > 1:
        return (
            "A load or a repeated snapshot() has raised the version of only some of them. Load "
            "before you publish, and take each snapshot on all ranks"
        )
    collectives = {rank.collectives_at(version) for rank in ranks}
    if len({rank.rates_since for rank in ranks}) == 1 and None not in collectives:
        if len(collectives) == 1:
            return None
        return "They reached it after different numbers of collectives, so one has missed an update"
    if are_counted and len({rank.failures for rank in ranks}) > 1:
        return "An update has raised on only some of them, and may not have been repeated"
    return None

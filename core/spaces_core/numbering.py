"""Tells whether one version means the same training step on several ranks.

Ranks that give their updates version numbers agree by construction. Other ranks only count their
updates, so each of them publishes what could have put its count off. The job's collectives are the
best evidence, since every rank makes all of them. A rank that has skipped an update has made more
collectives than the others by the time that it reaches the same version.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

ADVICE = "Have every rank number its steps, with update(version=) or track(optimizer, version=)."

# A reader may be a few changes of rate behind the rank.
_RATES_KEPT = 4


class CollectiveRate(NamedTuple):
    """A rank had made `collectives` by `version`, and `per_version` for each version since."""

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
        """How many collectives the rank made from `rates_since` to a version, if that is known."""
        for start, collectives, per_version in reversed(self.rates):
            if start <= version:
                return collectives + (version - start) * per_version
        return None

    def with_version(self, version: int, since: int, collectives: int, last: int) -> Numbering:
        """The numbering after a new version.

        The rank has made `collectives` since the version `since`, and `last` of them since the
        previous version.
        """
        if self.collectives_at(version) == collectives or not collectives:
            return self
        rates = (*self.rates, CollectiveRate(version, collectives, last))[-_RATES_KEPT:]
        return self._replace(rates_since=since, rates=rates)


def why_parted(ranks: Collection[Numbering], version: int) -> str | None:
    """Say why this version may mean different steps on these ranks, if there is a sign of it."""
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

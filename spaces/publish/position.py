"""Where in its job a rank makes a call, which tells the ranks when one of them has missed a call.

Ranks pair their calls by counting them. After a missed call the counts are off by one for good, so
each call also carries counters that grow as the job goes on:

- Numbers in its arguments, such as the step in a save's path. Where these differ, the call fails.
- Clocks, which are the space's version and the process group's count of collectives. A correct
  program may let these differ: a pipeline's middle stages send more than its ends. So where they
  part, the call only warns, and a clock is believed only while it has grown alike on all ranks.

When a call fails, a rank whose counters are past another's has been paired with a call that it
missed. It tries again under the next number, where the others will meet it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spaces.adapters.groups import collectives_so_far

Counters = dict[str, int]

_CLOCKS = {"version": "the space's version", "collectives": "the process group's collectives"}


def read_clocks(version: int) -> Counters:
    return {"version": version, "collectives": collectives_so_far()}


class Spread(NamedTuple):
    """The least and the greatest value of each counter that all of some ranks have."""

    earliest: Counters
    latest: Counters

    @classmethod
    def of(cls, ranks: Sequence[Counters]) -> Spread:
        names = set(ranks[0]).intersection(*ranks)
        return cls(*({n: pick(one[n] for one in ranks) for n in names} for pick in (min, max)))


class Position(NamedTuple):
    counters: Counters
    # The counters that can be believed, and that have grown since this rank's call before.
    advanced: frozenset[str] = frozenset()
    # The clocks on which the ranks have agreed so far.
    clocks: frozenset[str] = frozenset()

    def is_past(self, other: Counters) -> bool:
        shared = self.advanced & other.keys()
        return bool(shared) and all(self.counters[name] > other[name] for name in shared)

    def lag(self, spread: Spread) -> str:
        """The clocks that another rank is ahead on, in words. Empty if there is none."""
        return " and ".join(
            f"{_CLOCKS[name]} ({self.counters[name]} here, {spread.latest[name]} there)"
            for name in sorted(self.clocks)
            if spread.latest.get(name, 0) > self.counters[name]
        )


class PositionLog:
    """What one rank's calls of one kind have shown about their counters."""

    def __init__(self) -> None:
        self._before: Counters = {}
        # Each clock's value when the ranks first agreed on it, and those that grew alike since.
        self._agreed: Counters = {}
        self._grown_alike: set[str] = set()
        # Those that have gone down, or that differed in a call which succeeded.
        self._unreliable: set[str] = set()

    def advance(self, counters: Counters) -> Position:
        before, self._before = self._before, self._before | counters
        self._unreliable.update(n for n, value in counters.items() if value < before.get(n, 0))
        counters = {n: value for n, value in counters.items() if n not in self._unreliable}
        believed = (n for n in counters if n not in _CLOCKS or n in self._grown_alike)
        advanced = frozenset(n for n in believed if counters[n] > before.get(n, counters[n]))
        return Position(counters, advanced, frozenset(counters.keys() & self._agreed.keys()))

    def succeeded(self, spread: Spread) -> None:
        for name, value in spread.earliest.items():
            if value != spread.latest[name]:
                self._unreliable.add(name)
            elif value and name in _CLOCKS and value > self._agreed.setdefault(name, value):
                self._grown_alike.add(name)

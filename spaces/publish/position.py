"""Where in its job a rank makes a call, which tells the ranks when one of them has missed a call.

Ranks pair their calls by counting them. After a missed call the counts would be off by one for
good, so each call also carries counters that grow as the job goes on. There are two kinds:

- Step numbers in the call's arguments, such as the one in a save's path. If one has grown, it
  decides.
- Clocks, which are the space's version and the process group's count of collectives. A clock is
  trusted once the ranks have agreed on it in a call, until they differ in a call that succeeds.

The ranks have parted if they differ in every trusted counter that has grown since their last call.
The call then fails on the ranks that are behind. A rank that is ahead has been paired with a call
that it missed, so it tries again under the next number, where the others will meet it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from spaces.adapters.groups import collectives_so_far

Counters = dict[str, int]

_CLOCKS = {"version": "the space's version", "collectives": "the process group's collectives"}


def read_clocks(version: int) -> Counters:
    return {"version": version, "collectives": collectives_so_far()}


class CounterRange(NamedTuple):
    """The least and the greatest value of each counter that all of some ranks have."""

    earliest: Counters
    latest: Counters

    @classmethod
    def of(cls, ranks: Sequence[Counters]) -> CounterRange:
        names = set(ranks[0]).intersection(*ranks)
        earliest = {name: min(counters[name] for counters in ranks) for name in names}
        return cls(earliest, {name: max(counters[name] for counters in ranks) for name in names})


class Position(NamedTuple):
    counters: Counters
    # The trusted counters that have grown, each with its value at this rank's previous call.
    advanced: Mapping[str, int] = MappingProxyType({})

    def is_past(self, other: Counters) -> bool:
        """Whether this rank is ahead of a rank that has the `other` counters."""
        shared = self.advanced.keys() & other.keys()
        return bool(shared) and all(self.counters[name] > other[name] for name in shared)

    def parted_by(self, spread: CounterRange) -> str:
        """Names the clocks by which the ranks have parted. It is empty if they have not parted.

        Step numbers that differ are left to the call, whose error can name the path or the key.
        """
        earliest, latest = spread
        names = sorted(self.advanced.keys() & earliest.keys())
        # A clock that stands still on some rank does not measure the job's steps.
        if not all(n in _CLOCKS and self.advanced[n] < earliest[n] < latest[n] for n in names):
            return ""
        return " and ".join(f"{_CLOCKS[n]} ({earliest[n]} and {latest[n]})" for n in names)


class PositionLog:
    """What one rank's calls of one kind have shown about their counters."""

    def __init__(self) -> None:
        self._before: Counters = {}
        # The clocks on which the ranks have agreed.
        self._agreed: set[str] = set()
        # The counters that have gone down, or that differed in a call which succeeded.
        self._unreliable: set[str] = set()

    def advance(self, counters: Counters) -> Position:
        """The position of a call that is made now, with these counters."""
        before, self._before = self._before, self._before | counters
        self._unreliable.update(n for n, value in counters.items() if value < before.get(n, 0))
        counters = {n: value for n, value in counters.items() if n not in self._unreliable}
        trusted = (n for n in counters if n not in _CLOCKS or n in self._agreed)
        advanced = {n: before[n] for n in trusted if counters[n] > before.get(n, counters[n])}
        return Position(counters, advanced)

    def forget_steps(self) -> None:
        """The job has restored a step, so its step numbers start anew."""
        self._before = {name: value for name, value in self._before.items() if name in _CLOCKS}
        self._unreliable &= _CLOCKS.keys()

    def succeeded(self, spread: CounterRange) -> None:
        for name, value in spread.earliest.items():
            if value != spread.latest[name]:
                self._unreliable.add(name)
            elif value and name in _CLOCKS:
                self._agreed.add(name)

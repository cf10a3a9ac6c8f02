"""The chains that relays form, if they ask in the order of their ranks."""

from __future__ import annotations

from spaces.cost.traffic.totals import TrafficTotals
from spaces_core.limits import relay_part_bytes

# How many of a reader's tasks share its link at one time.
_AT_ONCE = 16


class Chains:
    """The chains among the replicas of one reader.

    Replicas that want the same number of bytes from a holder want the same bytes, and share a
    chain.
    """

    def __init__(self, totals: TrafficTotals, per_host: int) -> None:
        self._totals, self._per_host = totals, per_host
        # For each chain, by holder and size: its last reader, its first reader on the same host as
        # the last, and the number of hosts before that one.
        self._ends: dict[tuple[int, int], tuple[int, int, int]] = {}

    def join(self, rank: int, holders: list[int], sizes: list[int]) -> list[int]:
        """Add a rank to the chain of each holder and size. Returns the rank's sender in each."""
        senders, behind = [], []
        for key in zip(holders, sizes):
            last, first, hops = self._ends.get(key, (key[0], key[0], -1))
            if last // self._per_host == rank // self._per_host:
                senders.append(last)
            else:
                senders.append(first)
                first, hops = rank, hops + 1
            self._ends[key] = rank, first, hops
            behind.append(hops * min(relay_part_bytes(key[1]), key[1]))
        self._totals.bytes_behind[rank] += sum(sorted(behind)[-_AT_ONCE:])
        return senders

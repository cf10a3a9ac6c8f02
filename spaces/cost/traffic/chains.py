"""The chains that relays form, if they ask in the order of their ranks."""

from __future__ import annotations

from spaces.cost.traffic.totals import TrafficTotals
from spaces_core.limits import relay_part_bytes

# A reader's tasks that share its link.
_AT_ONCE = 16


class Chains:
    """For replicas of one reader. Those that want as many bytes of a holder want the same ones."""

    def __init__(self, totals: TrafficTotals, per_host: int) -> None:
        self._totals, self._per_host = totals, per_host
        # For each chain: its last reader, the first on that one's host, and the hosts before that.
        self._ends: dict[tuple[int, int], tuple[int, int, int]] = {}

    def join(self, rank: int, holders: list[int], sizes: list[int]) -> list[int]:
        """Gives the ranks that send it those holders' bytes."""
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

"""Prices broadcasts, for comparison with pulls.

Each box is sent once to each host that wants it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise

from spaces.cost.layout import RankSet
from spaces.cost.traffic.flows import Flow, Side
from spaces.cost.traffic.totals import TrafficTotals


def add_broadcasts(
    totals: TrafficTotals, flows: list[Flow], source: Side, target: Side, per_host: int
) -> None:
    sizes: defaultdict[tuple[RankSet, RankSet], list[int]] = defaultdict(list)
    for flow in flows:
        sizes[flow.holders, flow.receivers].append(flow.nbytes)
    turns: Counter[RankSet] = Counter()
    for (held, wanted), boxes in sizes.items():
        holders = source.ranks(held)
        hops = list(_hops(holders, target.ranks(wanted), per_host, turns[held]))
        turns[held] += sum(a // per_host != b // per_host for a, b in hops)
        senders, receivers = zip(*hops)
        totals.add(senders, receivers, sum(boxes), len(boxes))


def _hops(
    holders: list[int], receivers: list[int], per_host: int, turn: int
) -> Iterator[tuple[int, int]]:
    """The (sender, receiver) pairs that bring one box to all of its receivers.

    On each host, one receiver gets the box, and passes it down a chain to the others there. That
    first receiver gets it from a holder on its own host if there is one. Otherwise the holders take
    turns, starting at `turn`.
    """
    replica = set(holders)
    at_home = {rank // per_host: rank for rank in holders}
    yield from ((rank, rank) for rank in receivers if rank in replica)
    lacking = (rank for rank in receivers if rank not in replica)
    for host, chain in groupby(lacking, lambda rank: rank // per_host):
        sender = at_home.get(host, holders[turn % len(holders)])
        turn += host not in at_home
        yield from pairwise([sender, *chain])

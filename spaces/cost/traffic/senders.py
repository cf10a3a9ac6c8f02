"""Finds which rank sends each box to each receiver, in a pull and, for comparison, in a broadcast.

In a pull, each receiver chooses among the replicas with the selector of a real pull. A thousand
receivers make millions of choices, but few different ones. A receiver's rank and host decide only
which replicas it considers, and in what order. Two receivers whose candidates differ only by a
renumbering therefore choose alike, and their choices are computed once.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from spaces.cost.layout import RankSet
from spaces.cost.traffic.flows import Flow, Side
from spaces.cost.traffic.totals import OTHER_HOST, OWN, SAME_HOST, TrafficTotals
from spaces_client.plan.sharding import Replica
from spaces_client.plan.tiling import ReplicaSelector
from spaces_core.geometry.boxes import Box
from spaces_core.limits import relay_part_bytes
from spaces_core.manifest import Geometry

# How many of a reader's tasks share its link at one time.
_AT_ONCE = 16

_ANY_GEOMETRY = Geometry((), "", Box((), ()))

# For each set of holders, the candidates in order of preference, renumbered as they first appear.
_Pattern = tuple[tuple[int, ...], ...]


class _Chains:
    """The chains that the replicas of one reader form, if they ask in the order of their ranks.

    Replicas that want the same number of bytes from a holder want the same bytes, and share a
    chain.
    """

    def __init__(self, totals: TrafficTotals) -> None:
        self._totals = totals
        # For each chain, by holder and size: its last reader, its first reader on the same host as
        # the last, and the number of hosts before that one.
        self._ends: dict[tuple[int, int], tuple[int, int, int]] = {}

    def join(self, rank: int, holders: list[int], sizes: list[int]) -> list[int]:
        """Add a rank to the chain of each holder and size. Returns the rank's sender in each."""
        senders, behind = [], []
        for key in zip(holders, sizes):
            last, first, hops = self._ends.get(key, (key[0], key[0], -1))
            if last // self._totals.per_host == rank // self._totals.per_host:
                senders.append(last)
            else:
                senders.append(first)
                first, hops = rank, hops + 1
            self._ends[key] = rank, first, hops
            behind.append(hops * min(relay_part_bytes(key[1]), key[1]))
        self._totals.bytes_behind[rank] += sum(sorted(behind)[-_AT_ONCE:])
        return senders


def _replicas(ranks: Iterable[int]) -> list[Replica]:
    return [Replica(rank, _ANY_GEOMETRY) for rank in ranks]


class _FetchList:
    """Boxes to fetch in order. Each is given as the number of its set of holders, and its bytes."""

    def __init__(self, boxes: tuple[tuple[int, int], ...]) -> None:
        self._boxes = boxes
        self._outcomes: dict[_Pattern, NDArray[np.int64]] = {}

    def run(self, candidates: list[list[Replica]]) -> NDArray[np.int64]:
        """An array of three rows: the chosen ranks, their bytes, and their numbers of transfers."""
        numbers: dict[int, int] = {}
        pattern = tuple(
            tuple([numbers.setdefault(replica.rank, len(numbers)) for replica in group])
            for group in candidates
        )
        if pattern not in self._outcomes:
            self._outcomes[pattern] = self._choose(pattern)
        outcome = self._outcomes[pattern].copy()
        outcome[0] = np.fromiter(numbers, np.int64, len(numbers))[outcome[0]]
        return outcome

    def _choose(self, pattern: _Pattern) -> NDArray[np.int64]:
        selector, candidates = ReplicaSelector(), list(map(_replicas, pattern))
        chosen: defaultdict[int, list[int]] = defaultdict(list)
        for group, nbytes in self._boxes:
            chosen[pattern[group][selector.assign(candidates[group], nbytes)]].append(nbytes)
        return np.array([(n, sum(sizes), len(sizes)) for n, sizes in chosen.items()], np.int64).T


def add_pulls(
    totals: TrafficTotals, flows: list[Flow], source: Side, target: Side, *, relay: bool
) -> None:
    per_host = totals.per_host
    replicas = cache(lambda group: _replicas(source.ranks(group)))
    fetch_list = cache(_FetchList)
    for receivers, wanted in _by_receivers(flows, target).items():
        fetch_lists = []
        for part in _independent(wanted):
            groups: dict[RankSet, int] = {}
            boxes = tuple((groups.setdefault(f.holders, len(groups)), f.nbytes) for f in part)
            fetch_lists.append((fetch_list(boxes), list(map(replicas, groups))))
        chains = _Chains(totals)
        # Each holder makes a delta once for all the readers that want it.
        compared = np.zeros_like(totals.bytes_compared)
        for rank in target.ranks(receivers):
            selector = _selector(rank, per_host, seed=0 if relay else rank)
            outcomes = [
                each.run([selector.nearest(group)[1] for group in holders])
                for each, holders in fetch_lists
            ]
            senders, nbytes, transfers = np.concatenate(outcomes, axis=1)
            far = senders // per_host != rank // per_host
            compared[senders[far]] = np.maximum(compared[senders[far]], nbytes[far])
            totals.bytes_compared[rank] += nbytes[far].sum()
            if relay:
                senders[far] = chains.join(rank, senders[far].tolist(), nbytes[far].tolist())
            totals.add(senders, rank, nbytes, transfers)
        totals.bytes_compared += compared


def _selector(rank: int, per_host: int, seed: int) -> ReplicaSelector:
    low = rank - rank % per_host
    high = low + per_host

    def distance(replica: Replica) -> int:
        if low <= replica.rank < high:
            return OWN if replica.rank == rank else SAME_HOST
        return OTHER_HOST

    return ReplicaSelector(distance, seed)


def _by_receivers(flows: list[Flow], target: Side) -> dict[RankSet, list[Flow]]:
    """For each set of data-parallel replicas in the target, the flows that its ranks want."""
    wanted: defaultdict[RankSet, list[Flow]] = defaultdict(list)
    for flow in flows:
        stages, only = flow.receivers
        columns = range(target.layout.tp) if only is None else [only]
        for stage in stages:
            for column in columns:
                wanted[RankSet((stage,), column)].append(flow)
    return wanted


def _independent(flows: list[Flow]) -> Iterable[list[Flow]]:
    """Divide the flows into lists that share no holder, so that each can be chosen on its own."""
    # Only a tied embedding is on two stages: the first and the last.
    joined = {stage: 0 for flow in flows for stage in flow.holders.stages[1:]}
    by_stage: defaultdict[int, list[Flow]] = defaultdict(list)
    for flow in flows:
        stage = flow.holders.stages[0]
        by_stage[joined.get(stage, stage)].append(flow)
    return by_stage.values()


def add_broadcasts(totals: TrafficTotals, flows: list[Flow], source: Side, target: Side) -> None:
    """In a broadcast, each box is sent once to each host that wants it."""
    per_host = totals.per_host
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

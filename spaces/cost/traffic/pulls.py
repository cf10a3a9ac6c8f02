"""Prices pulls. Each receiver chooses among the replicas with the selector of a real pull.

A thousand receivers make millions of choices, but few different ones. A receiver's rank and host
decide only which replicas it considers, and in what order. Two receivers whose candidates differ
only by a renumbering therefore choose alike, and their choices are computed once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from spaces.cost.layout import RankSet
from spaces.cost.traffic.chains import Chains
from spaces.cost.traffic.flows import Flow, Side
from spaces.cost.traffic.totals import OTHER_HOST, OWN, SAME_HOST, TrafficTotals
from spaces_client.plan.sharding import Replica
from spaces_client.plan.tiling import ReplicaSelector
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import Geometry

_ANY_GEOMETRY = Geometry((), "", Box((), ()))

# For each set of holders, the candidates in order of preference, renumbered as they first appear.
_Pattern = tuple[tuple[int, ...], ...]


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
    totals: TrafficTotals,
    flows: list[Flow],
    source: Side,
    target: Side,
    per_host: int,
    *,
    relay: bool,
) -> None:
    replicas = cache(lambda group: _replicas(source.ranks(group)))
    fetch_list = cache(_FetchList)
    for receivers, wanted in _by_receivers(flows, target).items():
        fetch_lists = []
        for part in _independent(wanted):
            groups: dict[RankSet, int] = {}
            boxes = tuple((groups.setdefault(f.holders, len(groups)), f.nbytes) for f in part)
            fetch_lists.append((fetch_list(boxes), list(map(replicas, groups))))
        chains = Chains(totals, per_host)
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

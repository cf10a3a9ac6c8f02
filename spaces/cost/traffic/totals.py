"""Adds up each rank's transfers, and turns them into seconds."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from spaces.cost.cluster import BYTES_PER_GBIT, Cluster

OWN, SAME_HOST, OTHER_HOST = range(3)

# Of a rank's tensors, to make deltas or to apply them, as measured in docs/performance.md.
DELTA_BYTES_PER_SECOND = 1.3e9


@dataclass(frozen=True)
class RankCost:
    """One rank's share of a schedule."""

    rank: int
    bytes_sent: int
    bytes_received: int
    # What it copies from its own memory. That is neither sent nor received.
    bytes_local: int
    # Boxes sent and boxes received.
    transfers: int
    seconds: float


@dataclass(frozen=True)
class Cost:
    """What one schedule costs. It takes as long as its slowest rank."""

    bytes_moved: int
    bytes_between_hosts: int
    transfers: int
    seconds: float
    slowest_rank: int
    # The ranks of both layouts, in rising order.
    ranks: tuple[RankCost, ...] = field(repr=False)


class TrafficTotals:
    """The arrays are indexed by direction (out, in), by link and by rank.

    For each byte of a tensor, `delta_ratio` bytes cross the network.
    """

    def __init__(self, cluster: Cluster, ranks: list[int], delta_ratio: float = 1.0) -> None:
        self._cluster, self._ranks, self._delta_ratio = cluster, ranks, delta_ratio
        # What each rank waits for, on its way down a chain. And what it makes or applies deltas of.
        self.bytes_behind, self.bytes_compared = np.zeros((2, ranks[-1] + 1), np.int64)
        self._bytes = np.zeros((2, 3, ranks[-1] + 1), np.int64)
        self._transfers = np.zeros_like(self._bytes)

    def add(
        self, senders: ArrayLike, receivers: ArrayLike, nbytes: ArrayLike, transfers: ArrayLike
    ) -> None:
        """Each argument is a list with an item per pair of ranks, or one number for all pairs."""
        ends, per_host = np.broadcast_arrays(senders, receivers), self._cluster.ranks_per_host
        links = (ends[0] != ends[1]).astype(int) + (ends[0] // per_host != ends[1] // per_host)
        for direction, ranks in enumerate(ends):
            at = links * self._bytes.shape[2] + ranks
            np.add.at(self._bytes[direction].reshape(-1), at, nbytes)
            np.add.at(self._transfers[direction].reshape(-1), at, transfers)

    def cost(self) -> Cost:
        """A rank sends while it receives, and uses its links one after the other in each."""
        cluster = self._cluster
        nbytes, transfers = self._bytes[..., self._ranks], self._transfers[..., self._ranks]
        nbytes[:, OTHER_HOST] = np.rint(nbytes[:, OTHER_HOST] * self._delta_ratio)
        rates = [cluster.local_gbits or np.inf, cluster.intra_host_gbits, cluster.inter_host_gbits]
        by_link = nbytes / (np.array(rates)[:, None] * BYTES_PER_GBIT)
        by_link += transfers * cluster.transfer_seconds
        by_link[0, OWN] = 0
        if cluster.local_gbits is None:
            by_link[1, OWN] = 0
        seconds = by_link.sum(axis=1).max(axis=0)
        if self._delta_ratio < 1:
            seconds = np.maximum(seconds, self.bytes_compared[self._ranks] / DELTA_BYTES_PER_SECOND)
        behind = self.bytes_behind[self._ranks] * self._delta_ratio
        seconds += behind / (cluster.inter_host_gbits * BYTES_PER_GBIT)
        sent, received = nbytes[:, SAME_HOST:].sum(axis=1)
        counts = transfers[:, SAME_HOST:].sum(axis=(0, 1))
        columns = (column.tolist() for column in (sent, received, nbytes[1, OWN], counts, seconds))
        return Cost(
            bytes_moved=int(received.sum()),
            bytes_between_hosts=int(nbytes[1, OTHER_HOST].sum()),
            transfers=int(counts.sum()) // 2,
            seconds=float(seconds.max()),
            slowest_rank=self._ranks[int(seconds.argmax())],
            ranks=tuple(map(RankCost, self._ranks, *columns)),
        )

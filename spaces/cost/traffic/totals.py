"""Adds up each rank's transfers, and turns them into seconds."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from spaces.cost.cluster import BYTES_PER_GBIT, Cluster

# The kinds of link between a sender and a receiver.
OWN, SAME_HOST, OTHER_HOST = range(3)

# How fast a rank makes or applies deltas, in bytes of its tensors; see docs/performance.md.
DELTA_BYTES_PER_SECOND = 1.3e9


@dataclass(frozen=True)
class RankCost:
    """What one rank sends, receives and copies, and how long that takes."""

    rank: int
    bytes_sent: int
    bytes_received: int
    # The bytes that the rank copies from its own memory, which are neither sent nor received.
    bytes_local: int
    # The boxes that the rank sends, plus those that it receives.
    transfers: int
    seconds: float


@dataclass(frozen=True)
class Cost:
    """What it costs to move a model in one way. The move takes as long as its slowest rank."""

    bytes_moved: int
    bytes_between_hosts: int
    transfers: int
    seconds: float
    slowest_rank: int
    # The ranks of both layouts, in rising order.
    ranks: tuple[RankCost, ...] = field(repr=False)


class TrafficTotals:
    """Sums of bytes and transfers, in arrays indexed by direction (out, in), link and rank.

    For each byte of a tensor, `delta_ratio` bytes cross the network.
    """

    def __init__(self, cluster: Cluster, ranks: list[int], delta_ratio: float = 1.0) -> None:
        self._cluster, self._ranks, self._delta_ratio = cluster, ranks, delta_ratio
        self.per_host = cluster.ranks_per_host
        # For each rank: the bytes that must pass earlier relays before its own arrive, and the
        # bytes of which it makes or applies deltas.
        self.bytes_behind, self.bytes_compared = np.zeros((2, ranks[-1] + 1), np.int64)
        self._bytes = np.zeros((2, 3, ranks[-1] + 1), np.int64)
        self._transfers = np.zeros_like(self._bytes)

    def add(
        self, senders: ArrayLike, receivers: ArrayLike, nbytes: ArrayLike, transfers: ArrayLike
    ) -> None:
        """Add transfers. Each argument has an item for each pair of ranks, or is one for all."""
        ends, per_host = np.broadcast_arrays(senders, receivers), self.per_host
        links = (ends[0] != ends[1]).astype(int) + (ends[0] // per_host != ends[1] // per_host)
        for direction, ranks in enumerate(ends):
            at = links * self._bytes.shape[2] + ranks
            np.add.at(self._bytes[direction].reshape(-1), at, nbytes)
            np.add.at(self._transfers[direction].reshape(-1), at, transfers)

    def cost(self) -> Cost:
        """A rank sends while it receives. In each direction, it uses one link after another."""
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

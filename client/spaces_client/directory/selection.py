"""Some names of a space, and the versions that its ranks have of them. It makes no call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

import numpy as np

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.sharding import Sharding
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.boxes import holes_in
from spaces_core.manifest import FROZEN_VERSION


class Selection:
    """One thread uses it. It looks at each name only when the directory's layout has changed."""

    def __init__(self, directory: Directory, names: Callable[[], Iterable[str]]) -> None:
        self._directory, self._names = directory, names
        # The directory's layout for which the fields below hold.
        self._layout = -1
        self._shardings: list[Sharding] = []
        self._ranks_with_live: set[int] = set()
        # The layout ids of each rank's snapshots.
        self._frozen: dict[int, Ints] = {}
        # For a set of ranks, whether they hold all of each name.
        self._is_whole: dict[frozenset[int], bool] = {}

    def newest(self, peers: Sequence[Peer]) -> dict[Peer, int]:
        """The highest version among each peer's pieces. A peer with no piece is left out."""
        while True:
            self._follow_layout()
            newest = {p: p.state.version for p in peers if p.rank in self._ranks_with_live}
            frozen = {
                peer: self._directory.records(peer, self._frozen[peer.rank])
                for peer in peers
                if peer.rank in self._frozen
            }
            for peer, records in frozen.items():
                if records is not None:
                    newest[peer] = max(int(records[FROZEN_VERSION].max()), newest.get(peer, -1))
            has_lost_a_piece = any(records is None for records in frozen.values())
            if not has_lost_a_piece or self._layout == self._directory.layout:
                return newest

    def highest(self, versions: Mapping[Peer, float]) -> float | None:
        """The highest version that the holders of all parts have reached. Replicas may lag."""
        self._follow_layout()
        for version in sorted(set(versions.values()), reverse=True):
            ranks = frozenset(peer.rank for peer, at in versions.items() if at >= version)
            if ranks not in self._is_whole:
                self._is_whole[ranks] = not any(_has_holes(s, ranks) for s in self._shardings)
            if self._is_whole[ranks]:
                return version
        return None

    def are_whole_on(self, ranks: Set[int]) -> bool:
        """Whether these ranks hold all of each tensor of which they hold a part."""
        self._follow_layout()
        theirs = (sharding for sharding in self._shardings if not ranks.isdisjoint(sharding.ranks))
        return not any(_has_holes(sharding, ranks) for sharding in theirs)

    def _follow_layout(self) -> None:
        layout = self._directory.layout
        if layout == self._layout:
            return
        by_sharding: dict[Sharding, list[bytes]] = defaultdict(list)
        for holders in map(self._directory.holders, self._names()):
            by_sharding[holders.sharding].append(holders.layout_ids)
        live: set[int] = set()
        frozen: dict[int, list[Ints]] = defaultdict(list)
        for sharding, of_each_name in by_sharding.items():
            layout_ids = np.frombuffer(b"".join(of_each_name), np.int64)
            for replica, place in sharding.replicas.items():
                if replica.geometry.frozen:
                    frozen[replica.rank].append(layout_ids[place :: len(sharding.replicas)])
                else:
                    live.add(replica.rank)
        self._frozen = {rank: np.concatenate(ids) for rank, ids in frozen.items()}
        self._shardings, self._ranks_with_live, self._is_whole = list(by_sharding), live, {}
        self._layout = layout


def _has_holes(sharding: Sharding, ranks: Set[int]) -> bool:
    boxes = [replica.geometry.box for replica in sharding.replicas if replica.rank in ranks]
    return any(holes_in(shape, [boxes]) for shape, _ in sharding.claims)

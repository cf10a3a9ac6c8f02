"""The manifests of all ranks as a reader keeps them: records by rank, and holders by name."""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_core.documents import malformed
from spaces_core.geometry.arrays import Ints, ints
from spaces_core.limits import INTERNAL_PREFIX, MAX_TENSORS, check_amount
from spaces_core.manifest import FIELDS, LAYOUT_ID, PIECE_ID, Manifest

_NOWHERE = Sharding(())


class _RankPieces:
    """One rank's pieces, in rising order of layout ids.

    A piece that is removed keeps its column, with the piece id 0, until half of them are removed.
    """

    def __init__(self) -> None:
        # The array has spare columns at its end. It has as many rows as the rank sends.
        self._records: Ints = np.empty((FIELDS, 0), np.int64)
        self.names: list[str] = []
        self.replicas: list[Replica] = []
        self._removed = 0

    @property
    def records(self) -> Ints:
        return self._records[:, : len(self.names)]

    def __len__(self) -> int:
        return len(self.names) - self._removed

    def reaches(self, layout_id: int) -> bool:
        """Whether any known layout id is as high as this one."""
        return bool(self.names) and self._records[LAYOUT_ID, len(self.names) - 1] >= layout_id

    def find(self, layout_ids: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """The column of each layout id, and whether that column really has it."""
        if not self.names:
            return layout_ids, np.zeros(len(layout_ids), bool)
        records = self.records
        columns = records[LAYOUT_ID, :-1].searchsorted(layout_ids)
        is_listed = records[LAYOUT_ID, columns] == layout_ids
        return columns, is_listed & (records[PIECE_ID, columns] != 0)

    def append(self, records: Ints, names: Sequence[str], replicas: Sequence[Replica]) -> None:
        start, stop = len(self.names), len(self.names) + len(names)
        if stop > self._records.shape[1]:
            grown = np.empty((len(records), max(stop, 2 * start)), np.int64)
            grown[:, :start], self._records = self.records[: len(records)], grown
        self._records[:, start:stop] = records
        self.replicas += replicas
        self.names += names

    def remove(self, columns: Ints) -> None:
        self._records[PIECE_ID, columns] = 0
        self._removed += len(columns)
        if self._removed > len(self.names) // 2:
            kept = self.records[PIECE_ID].nonzero()[0].tolist()
            self._records, self._removed = self._records.take(kept, 1), 0
            self.replicas = [self.replicas[at] for at in kept]
            self.names = [self.names[at] for at in kept]


class ManifestIndex:
    """The directory's lock guards this index, except that anyone may look into `cached`."""

    def __init__(self) -> None:
        self._ranks: dict[int, _RankPieces] = defaultdict(_RankPieces)
        # For each name, its replicas and their layout ids.
        self._by_name: dict[str, tuple[list[Replica], array[int]]] = {}
        self.cached: dict[str, Holders] = {}
        # The public names in order, or None if they have to be listed anew.
        self._public: list[str] | None = None
        # The public names that have come since that list was sorted.
        self._unsorted: list[str] = []
        # Equal replicas or shardings are one object, so that the planner can compare identities.
        self._replica, self._sharding = lru_cache(4096)(Replica), lru_cache(128)(Sharding)

    def holders(self, name: str) -> Holders:
        if name not in self._by_name:
            return Holders(name, _NOWHERE, b"")
        replicas, layout_ids = self._by_name[name]
        sharding = self._sharding(tuple(replicas))
        return self.cached.setdefault(name, Holders(name, sharding, layout_ids.tobytes()))

    def public_names(self, prefix: str) -> list[str]:
        """The names of all ranks that have this prefix, in order and without the internal ones."""
        if self._public is None:
            names = [name for name in self._by_name if not name.startswith(INTERNAL_PREFIX)]
            self._public, self._unsorted = sorted(names), []
        elif self._unsorted:
            self._public, self._unsorted = sorted(self._public + self._unsorted), []
        start = bisect_left(self._public, prefix)
        stop = bisect_right(self._public, prefix, start, key=lambda name: name[: len(prefix)])
        return self._public[start:stop]

    def names(self, rank: int) -> list[str]:
        """The name of each of a rank's pieces."""
        known = self._ranks[rank]
        return list(compress(known.names, known.records[PIECE_ID].tolist()))

    def records(self, rank: int, layout_ids: Ints) -> Ints | None:
        """A rank's records for these layout ids, or None if any of them has been removed."""
        known = self._ranks[rank]
        columns, there = known.find(layout_ids)
        return known.records[:, columns] if np.count_nonzero(there) == len(there) else None

    def keeps_layout_ids(self, rank: int, manifest: Manifest) -> bool:
        """Whether the manifest has nothing but new records for layout ids that are known."""
        if manifest.complete:
            return False
        known = self._ranks[rank]
        gone = len(manifest.removed) > 0 and known.find(ints(manifest.removed))[1].any()
        return not gone and bool(known.find(manifest.records[LAYOUT_ID])[1].all())

    def check(self, rank: int, manifest: Manifest) -> None:
        """Raise unless the manifest can follow from what is known of its rank."""
        if not (manifest.complete or manifest.names or manifest.removed):
            # This is each new snapshot. `apply` passes over any layout id that it does not know.
            return
        known, layout_ids = self._ranks[rank], manifest.records[LAYOUT_ID]
        if manifest.removed and not set(manifest.removed).isdisjoint(layout_ids.tolist()):
            raise malformed("A manifest", "it both lists and removes a piece")
        new = layout_ids[~known.find(layout_ids)[1]]
        # New layout ids are higher than all others, and come with their names.
        if len(new) and (len(new) > len(manifest.names) or known.reaches(new[0])):
            raise malformed("A manifest", "it does not follow from the rank's earlier ones")
        if not manifest.complete:
            count = len(known) + len(new) - len(manifest.removed)
            check_amount(count, MAX_TENSORS, "The rank", "pieces")

    def apply(self, rank: int, manifest: Manifest) -> bool:
        """Take in a rank's manifest, and give whether any layout id came or went.

        If this is interrupted, the caller must `forget` the rank.
        """
        known = self._ranks[rank]
        records, names, removed = manifest.records, manifest.names, manifest.removed
        if manifest.complete and known.names:
            removed = np.setdiff1d(known.records[LAYOUT_ID], records[LAYOUT_ID]).tolist()
        went = len(removed) > 0 and self._remove(known, removed)
        replicas = [self._replica(rank, geometry) for geometry in manifest.geometries]
        replicas = list(map(replicas.__getitem__, manifest.geometry_of))
        if records.shape[1] and known.reaches(records[LAYOUT_ID, 0]):
            columns, there = known.find(records[LAYOUT_ID])
            known.records[:, columns[there]] = records[:, there]
            new = (~there[len(there) - len(names) :]).tolist()
            records, names = records[:, ~there], list(compress(names, new))
            replicas = list(compress(replicas, new))
        if names:
            known.append(records, names, replicas)
            self._list(zip(names, replicas, records[LAYOUT_ID].tolist()))
        return went or bool(names)

    def forget(self, rank: int) -> None:
        """Drop all that is known of a rank, in whatever state it is."""
        self._ranks.pop(rank, None)
        self._public = None
        self._by_name.clear()
        self.cached.clear()
        for known in self._ranks.values():
            layout_ids, ids = known.records[[LAYOUT_ID, PIECE_ID]].tolist()
            self._list(compress(zip(known.names, known.replicas, layout_ids), ids))

    def _list(self, pieces: Iterable[tuple[str, Replica, int]]) -> None:
        by_name, cached = self._by_name, self.cached
        for name, replica, layout_id in pieces:
            if (found := by_name.get(name)) is None:
                by_name[name] = [replica], array("q", (layout_id,))
                if self._public is not None and not name.startswith(INTERNAL_PREFIX):
                    self._unsorted.append(name)
                continue
            found[0].append(replica)
            found[1].append(layout_id)
            if name in cached:
                del cached[name]

    def _remove(self, known: _RankPieces, removed: Sequence[int]) -> bool:
        columns, there = known.find(ints(list(set(removed))))
        columns = columns[there]
        for column in columns.tolist():
            name = known.names[column]
            replicas, layout_ids = self._by_name[name]
            self.cached.pop(name, None)
            at = replicas.index(known.replicas[column])
            del replicas[at], layout_ids[at]
            if not replicas:
                del self._by_name[name]
                if not name.startswith(INTERNAL_PREFIX):
                    self._public = None
        known.remove(columns)
        return len(columns) > 0

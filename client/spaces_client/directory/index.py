"""The manifests of all ranks as a reader keeps them: records by rank, and holders by name."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_core.geometry.arrays import Ints, ints
from spaces_core.manifest import ENTRY, FROZEN_VERSION, ID, Manifest

_NOWHERE = Sharding(())


class _RankEntries:
    """One rank's entries, in rising order. A removed one has the id 0, until it is swept out."""

    def __init__(self, fields: int) -> None:
        # It has spare columns at its end.
        self._records: Ints = np.empty((fields, 0), np.int64)
        self.names: list[str] = []
        self.replicas: list[Replica] = []
        self._removed = 0

    @property
    def records(self) -> Ints:
        return self._records[:, : len(self.names)]

    def reaches(self, entry: int) -> bool:
        """Whether any entry is that high."""
        return bool(self.names) and self._records[ENTRY, len(self.names) - 1] >= entry

    def find(self, entries: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """The column of each entry, and whether it is really there."""
        if not self.names:
            return entries, np.zeros(len(entries), bool)
        records = self.records
        columns = records[ENTRY, :-1].searchsorted(entries)
        return columns, (records[ENTRY, columns] == entries) & (records[ID, columns] != 0)

    def append(self, records: Ints, names: Sequence[str], replicas: Sequence[Replica]) -> None:
        start, stop = len(self.names), len(self.names) + len(names)
        if stop > self._records.shape[1]:
            grown = np.empty((len(self._records), max(stop, 2 * start)), np.int64)
            grown[:, :start], self._records = self.records, grown
        self._records[:, start:stop] = records
        self.replicas += replicas
        self.names += names

    def remove(self, columns: Ints) -> None:
        self._records[ID, columns] = 0
        self._removed += len(columns)
        if self._removed > len(self.names) // 2:
            self._keep(self.records[ID].nonzero()[0])
            self._removed = 0

    def _keep(self, columns: Ints) -> None:
        self._records, kept = self._records.take(columns, 1), columns.tolist()
        self.replicas = [self.replicas[at] for at in kept]
        self.names = [self.names[at] for at in kept]


class ManifestIndex:
    """Its directory's lock guards it, except for a look into `cached`."""

    def __init__(self) -> None:
        self._ranks: dict[int, _RankEntries] = {}
        # For each name, its replicas and their entries.
        self._by_name: dict[str, tuple[list[Replica], array[int]]] = {}
        self.cached: dict[str, Holders] = {}
        # Equal ones are one object, so that the planner can tell them by their identity.
        self._replica, self._sharding = lru_cache(4096)(Replica), lru_cache(128)(Sharding)

    def holders(self, name: str) -> Holders:
        if name not in self._by_name:
            return Holders(name, _NOWHERE, b"")
        replicas, entries = self._by_name[name]
        sharding = self._sharding(tuple(replicas))
        return self.cached.setdefault(name, Holders(name, sharding, entries.tobytes()))

    def names(self, rank: int | None = None) -> list[str]:
        """Of all ranks, or of one. A rank lists a name once for each piece."""
        if rank is None:
            return list(self._by_name)
        known = self._ranks.get(rank)
        return [] if known is None else list(compress(known.names, known.records[ID].tolist()))

    def pieces(self, rank: int) -> Iterable[tuple[str, Replica, int]]:
        """Each with its frozen version."""
        if (known := self._ranks.get(rank)) is None:
            return ()
        versions, ids = known.records[[FROZEN_VERSION, ID]].tolist()
        return compress(zip(known.names, known.replicas, versions), ids)

    def records(self, rank: int, entries: Ints) -> Ints | None:
        """None if any of the entries has been removed."""
        if (known := self._ranks.get(rank)) is None:
            return None
        columns, there = known.find(entries)
        return known.records[:, columns] if np.count_nonzero(there) == len(there) else None

    def keeps_entries(self, rank: int, manifest: Manifest) -> bool:
        """Whether it only has new records for known entries."""
        if manifest.complete or (known := self._ranks.get(rank)) is None:
            return False
        gone = len(manifest.removed) > 0 and known.find(ints(manifest.removed))[1].any()
        return not gone and bool(known.find(manifest.records[ENTRY])[1].all())

    def apply(self, rank: int, manifest: Manifest) -> bool:
        """Gives whether entries came or went. If it is interrupted, the rank must be forgotten."""
        records, names = manifest.records, manifest.names
        if (known := self._ranks.get(rank)) is None:
            known = self._ranks[rank] = _RankEntries(len(records))
        removed = manifest.removed
        if manifest.complete and known.names:
            removed = np.setdiff1d(known.records[ENTRY], records[ENTRY]).tolist()
        went = len(removed) > 0 and self._remove(known, removed)
        replicas = [self._replica(rank, geometry) for geometry in manifest.geometries]
        replicas = list(map(replicas.__getitem__, manifest.geometry_of))
        if records.shape[1] and known.reaches(records[ENTRY, 0]):
            columns, there = known.find(records[ENTRY])
            known.records[:, columns[there]] = records[:, there]
            new = (~there[len(there) - len(names) :]).tolist()
            records, names = records[:, ~there], list(compress(names, new))
            replicas = list(compress(replicas, new))
        if names:
            known.append(records, names, replicas)
            self._list(zip(names, replicas, records[ENTRY].tolist()))
        return went or bool(names)

    def forget(self, rank: int) -> None:
        """Drop all that is known of a rank, in whatever state it is."""
        self._ranks.pop(rank, None)
        self._by_name.clear()
        self.cached.clear()
        for known in self._ranks.values():
            entries, ids = known.records[[ENTRY, ID]].tolist()
            self._list(compress(zip(known.names, known.replicas, entries), ids))

    def _list(self, pieces: Iterable[tuple[str, Replica, int]]) -> None:
        by_name, cached = self._by_name, self.cached
        for name, replica, entry in pieces:
            if (found := by_name.get(name)) is None:
                by_name[name] = [replica], array("q", (entry,))
                continue
            found[0].append(replica)
            found[1].append(entry)
            if name in cached:
                del cached[name]

    def _remove(self, known: _RankEntries, removed: Sequence[int]) -> bool:
        columns, there = known.find(ints(list(set(removed))))
        columns = columns[there]
        for column in columns.tolist():
            name = known.names[column]
            replicas, entries = self._by_name[name]
            self.cached.pop(name, None)
            del replicas[at := replicas.index(known.replicas[column])], entries[at]
            if not replicas:
                del self._by_name[name]
        known.remove(columns)
        return len(columns) > 0

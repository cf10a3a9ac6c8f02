"""What the records of a name's pieces tell: their versions, and which names are one memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np

from spaces_client.locate.directory import Directory
from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_client.plan.views import View
from spaces_core.arrays import ints
from spaces_core.manifest import ADDRESS, FROZEN_VERSION


def _record(holders: Holders, replica: Replica, directory: Directory) -> list[int] | None:
    entry = np.frombuffer(holders.entries, np.int64)[holders.sharding.replicas[replica]]
    for peer in directory.peers[replica.rank : replica.rank + 1]:
        if (found := directory.records(peer, ints([entry]))) is not None:
            return list(found[:, 0].tolist())
    return None


def versions(holders: Holders, replicas: Iterable[Replica], directory: Directory) -> set[int]:
    """A frozen piece has a version of its own, and a live one its holder's, as last heard."""
    found: set[int] = set()
    for replica in replicas:
        if not replica.geometry.frozen:
            found.update(p.state.version for p in directory.peers[replica.rank : replica.rank + 1])
        elif record := _record(holders, replica, directory):
            found.add(record[FROZEN_VERSION])
    return found


def oldest_snapshots(everyone: Iterable[Holders], directory: Directory) -> dict[int, int]:
    """For each rank that has frozen pieces of these names, the lowest of their versions."""
    by_sharding: dict[Sharding, list[bytes]] = {}
    for _, sharding, entries in everyone:
        by_sharding.setdefault(sharding, []).append(entries)
    oldest, peers = dict[int, int](), directory.peers
    for sharding, lists in by_sharding.items():
        table = np.frombuffer(b"".join(lists), np.int64).reshape(len(lists), -1)
        for (rank, frozen), column in zip(
            ((one.rank, one.geometry.frozen) for one in sharding.replicas), table.T
        ):
            if frozen and rank < len(peers):
                found = directory.records(peers[rank], column)
                version = 0 if found is None else int(found[FROZEN_VERSION].min())
                oldest[rank] = min(version, oldest.get(rank, version))
    return oldest


def source_key(source: str | View, directory: Directory) -> Hashable:
    """Equal for names or views that are known to be the same memory on every rank."""
    if isinstance(source, View):
        parts = ((source_key(p.info.name, directory), p.spans, p.origin) for p in source.parts)
        return source.shape, *parts
    holders, places = directory.holders(source), set()
    for replica in holders.sharding.replicas:
        if replica.geometry.box.volume:
            record = _record(holders, replica, directory)
            if record is None or not record[ADDRESS]:
                return source
            places.add((replica.rank, replica.geometry, record[ADDRESS], record[FROZEN_VERSION]))
    return frozenset(places) or source

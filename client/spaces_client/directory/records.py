"""What the records of a name's pieces tell: their versions, and which names are one memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import compress

import numpy as np

from spaces_client.directory.directory import Directory
from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_client.plan.views import View
from spaces_core.geometry.arrays import ints
from spaces_core.manifest import ADDRESS, FROZEN_VERSION


def _record(holders: Holders, replica: Replica, directory: Directory) -> list[int] | None:
    layout_id = np.frombuffer(holders.layout_ids, np.int64)[holders.sharding.replicas[replica]]
    for peer in directory.peers[replica.rank : replica.rank + 1]:
        if (found := directory.records(peer, ints([layout_id]))) is not None:
            return list(found[:, 0].tolist())
    return None


def versions(holders: Holders, replicas: Iterable[Replica], directory: Directory) -> set[int]:
    """The versions of these replicas, as last heard.

    A frozen piece has a version of its own, and a live piece has its holder's.
    """
    found: set[int] = set()
    for replica in replicas:
        if not replica.geometry.frozen:
            found.update(p.state.version for p in directory.peers[replica.rank : replica.rank + 1])
        elif record := _record(holders, replica, directory):
            found.add(record[FROZEN_VERSION])
    return found


def snapshots_before(
    version: int, everyone: Iterable[Holders], directory: Directory
) -> dict[str, frozenset[Replica]]:
    """For each name that has frozen replicas, the ones whose version is below `version`."""
    by_sharding: dict[Sharding, list[Holders]] = {}
    for holders in everyone:
        by_sharding.setdefault(holders.sharding, []).append(holders)
    before, peers = dict[str, frozenset[Replica]](), directory.peers
    for sharding, alike in by_sharding.items():
        frozen = [r for r in sharding.replicas if r.geometry.frozen and r.rank < len(peers)]
        if not frozen:
            continue
        names, _, layout_ids = zip(*alike)
        table = np.frombuffer(b"".join(layout_ids), np.int64).reshape(len(alike), -1)
        old = np.ones((len(alike), len(frozen)), bool)
        for at, replica in enumerate(frozen):
            found = directory.records(peers[replica.rank], table[:, sharding.replicas[replica]])
            if found is not None:
                old[:, at] = found[FROZEN_VERSION] < version
        rows = list(map(np.ndarray.tobytes, old))
        sets = {row: frozenset(compress(frozen, row)) for row in set(rows)}
        before.update(zip(names, map(sets.__getitem__, rows)))
    return before


def source_key(source: str | View, directory: Directory) -> Hashable:
    """A key that is equal for names or views that are the same memory on every rank."""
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

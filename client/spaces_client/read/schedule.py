"""A plan made ready to run: its copies as tasks on their routes, and the records of its pieces."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import NO_COPIES, Copies, CopyPattern
from spaces_client.plan.planner import Plan
from spaces_client.plan.sharding import Holders, Replica
from spaces_client.routes.base import Route, TransferFn
from spaces_client.routes.router import Router
from spaces_core.geometry.arrays import Ints, stretches
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.manifest import FIELDS, FROZEN_VERSION, LAYOUT_ID, PIECE_ID

_MAX_THREADS = 16
# Below this, handing a task to another thread takes longer than copying it.
_THREADED_BYTES = 2 << 20

NO_RECORDS: Ints = np.zeros((FIELDS, 0), np.int64)


class PlanOptions(NamedTuple):
    """What sets a read apart, often learnt from its failed attempts. A plan made so is not kept."""

    # Holders known to be below this version are a last resort.
    version: int = 0
    # Has no effect.
    served: bool = False
    # The read will not be repeated, so its plan would only push others out of the cache.
    once: bool = False
    # In a read inside a hold, the only ranks whose live pieces are held at that version.
    pinned: frozenset[int] | None = None
    # If any, copying is left to so many threads, since other ranks need the host's other cores.
    cores: int = 0


REUSABLE = PlanOptions()


class TransferTask(NamedTuple):
    route: Route
    transfer: TransferFn
    name: str
    nbytes: int
    live: bool


class _Share(NamedTuple):
    """The columns of a plan's records that are one peer's, their entries, and the frozen ones."""

    columns: slice
    entries: Ints
    frozen: Ints


@dataclass(eq=False)
class ReadPlan:
    """`layout`, `revision` and `route_generation` are the directory's, when it last held."""

    run_id: str = ""
    layout: int = 0
    revision: int = 0
    route_generation: int = 0
    expires: float = float("inf")
    holders: dict[str, Holders] = field(default_factory=dict)
    # The distances that the choice among replicas went by.
    distances: dict[Replica, int] = field(default_factory=dict)
    shares: dict[Peer, _Share] = field(default_factory=dict)
    tasks: list[TransferTask] = field(default_factory=list)
    live: set[Peer] = field(default_factory=set)
    # The holders of its frozen pieces that can keep those, each with the name of one.
    keepers: dict[Peer, str] = field(default_factory=dict)
    # Holders that are needed and that no allowed route reaches, with one name of theirs and why.
    stranded: dict[Peer, tuple[str, str]] = field(default_factory=dict)
    own_copies: Copies = NO_COPIES
    bytes_by_route: Counter[str] = field(default_factory=Counter)
    threads: int = 1
    interruptible: bool = True
    # The rest follows the memory behind the entries.
    records: Ints = field(default_factory=lambda: NO_RECORDS)
    # The peers that supply frozen pieces, by version.
    frozen: dict[int, set[Peer]] = field(default_factory=dict)
    # The addresses of the last destinations, which do not overlap the sources of `own_copies`.
    targets: tuple[list[int] | None, Ints] = None, NO_COPIES.dest_indices

    def behind(self, version: int) -> list[Peer]:
        """Its holders that are not known to have reached the version."""
        live = [peer for peer in self.live if peer.state.version < version]
        return live + [peer for at, peers in self.frozen.items() if at < version for peer in peers]

    def with_records(self, directory: Directory) -> ReadPlan | None:
        """The plan on the pieces that its entries have now, or None if an entry is gone."""
        revision = directory.revision
        records = np.zeros((FIELDS, sum(len(s.entries) for s in self.shares.values())), np.int64)
        for peer, share in self.shares.items():
            if (found := directory.records(peer, share.entries)) is None:
                return None
            records[: len(found), share.columns] = found
        if records[PIECE_ID].tobytes() == self.records[PIECE_ID].tobytes():
            self.revision = revision
            return self
        targets = (None, NO_COPIES.dest_indices) if len(self.own_copies) else self.targets
        frozen = self._frozen_in(records)
        return replace(self, revision=revision, records=records, frozen=frozen, targets=targets)

    def with_old_records(self, old: Mapping[Peer, Ints]) -> ReadPlan:
        """The plan on these peers' old snapshots, as far as they have its entries."""
        records = self.records.copy()
        for peer, share in self.shares.items():
            own = records[:, share.columns]
            if (found := old.get(peer)) is not None and found.size:
                at = found[LAYOUT_ID, :-1].searchsorted(share.entries)
                there = found[LAYOUT_ID, at] == share.entries
                own[: len(found), there] = found[:, at[there]]
        frozen = self._frozen_in(records)
        return replace(self, records=records, frozen=frozen, targets=(None, NO_COPIES.dest_indices))

    def _frozen_in(self, records: Ints) -> dict[int, set[Peer]]:
        frozen: dict[int, set[Peer]] = {}
        for peer, share in self.shares.items():
            for version in set(records[FROZEN_VERSION, share.columns][share.frozen].tolist()):
                frozen.setdefault(version, set()).add(peer)
        return frozen

    def is_outdated_on(self, peer: Peer, directory: Directory) -> bool:
        """Whether the directory already knows that one of its pieces on that peer has gone."""
        columns, entries, _ = self.shares[peer]
        now = directory.records(peer, entries)
        return now is None or not np.array_equal(now[PIECE_ID], self.records[PIECE_ID, columns])


def shares_of(plan: Plan, peers: list[Peer]) -> dict[Peer, _Share]:
    frozen = plan.copies.each(lambda pattern: pattern.geometry.frozen)
    return {
        peers[plan.ranks[some.start]]: _Share(some, plan.entries[some], frozen[some].nonzero()[0])
        for some in stretches(plan.ranks)
    }


def schedule(
    plan: ReadPlan,
    copies: Copies,
    router: Router,
    options: PlanOptions,
    seed: int,
    step: Callable[[Copies], None],
) -> None:
    """Give a plan its tasks. `step` is called with the copies of each, and may raise."""
    now, turns = time.monotonic(), []
    for route, carried in _by_route(plan, copies, router):
        rests = (r.rests_until for r in router.routes(route.peer) if r.rests_until > now)
        plan.expires = min([plan.expires, *rests])
        plan.bytes_by_route[route.name] += (total := carried.nbytes)
        count = route.task_count(total)
        if options.cores and not route.waits:
            count = min(count, options.cores)
        for turn, some in enumerate(route.split(carried, count, plan.records)):
            step(some)
            task = TransferTask(
                route, route.prepare(some), some.name(0), some.nbytes, some.has_live
            )
            # Requests go out before copying starts, and readers start at different peers.
            turns.append(((not route.waits, turn, hash((seed, route.peer.rank))), task))
    plan.tasks = [task for _, task in sorted(turns, key=itemgetter(0))]
    plan.interruptible = all(task.route.interruptible for task in plan.tasks)
    plan.threads = _thread_count(plan.tasks, options.cores)


def _by_route(plan: ReadPlan, copies: Copies, router: Router) -> Iterator[tuple[Route, Copies]]:
    for peer, share in plan.shares.items():
        if len(share.frozen) < len(share.entries):
            plan.live.add(peer)
        held = copies[share.columns]
        if len(share.frozen):
            name = held.name(int(share.frozen[0]))
            if not name.startswith(INTERNAL_PREFIX):
                plan.keepers[peer] = name
        if peer.own is not None:
            plan.own_copies = held
        # Many patterns differ in nothing that a route asks about.
        kinds = {_kind(pattern): pattern for pattern in held.patterns}
        routes = {kind: router.choose(peer, p.geometry, p.device >= 0) for kind, p in kinds.items()}
        for route in dict.fromkeys(routes.values()):
            some = held.where(partial(_takes, routes, route))
            if route is None:
                plan.stranded[peer] = some.name(0), router.why_closed(peer)
            else:
                yield from ((route, group) for group in route.groups(some))


def _kind(pattern: CopyPattern) -> Hashable:
    return pattern.geometry.direct, pattern.geometry.export, pattern.device


def _takes(routes: Mapping[Hashable, Route | None], route: Route | None, copy: CopyPattern) -> bool:
    return routes[_kind(copy)] is route


def _thread_count(tasks: list[TransferTask], cores: int) -> int:
    """Each kind of route gets as many threads as it can use. If any, `cores` limits copying."""
    copied = sum(task.nbytes for task in tasks if not task.route.waits)
    kinds: dict[type[Route], list[int]] = {}
    for task in tasks:
        if task.route.waits or copied >= _THREADED_BYTES:
            kinds.setdefault(type(task.route), []).append(task.nbytes)
    threads = 0
    for kind, sizes in kinds.items():
        wanted = min(len(sizes), kind.threads(sum(sizes)))
        threads += min(wanted, cores) if cores and not kind.waits else wanted
    return min(threads, _MAX_THREADS)

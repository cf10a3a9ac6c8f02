"""A plan made ready to run: its copies as tasks on their routes, and the records of its pieces."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import NO_COPIES, NO_RECORDS, Copies, CopyPattern
from spaces_client.plan.planner import Plan
from spaces_client.plan.sharding import Holders, Replica
from spaces_client.routes.base import Route, TransferFn
from spaces_client.routes.checksums import ChecksumRoute
from spaces_client.routes.router import Router
from spaces_core.geometry.arrays import NO_INTS, Ints, stretches
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.manifest import FIELDS, FROZEN_VERSION, LAYOUT_ID, PIECE_ID

_MAX_THREADS = 16
# Below this, handing a task to another thread takes longer than copying it.
_THREADED_BYTES = 2 << 20


class PlanOptions(NamedTuple):
    """What sets a read apart from the usual. A plan made with any of these is not cached."""

    # Holders known to be below this version are a last resort.
    version: int = 0
    # The read will not be repeated, so its plan would only push others out of the cache.
    once: bool = False
    # In a read of a pinned version, the only ranks whose live pieces are pinned at it.
    pinned: frozenset[int] | None = None
    # If not 0, the most threads that may copy, since other ranks need the host's other cores.
    cores: int = 0
    # The read compares checksums, and copies nothing. It must also be `once`.
    checksums: bool = False


REUSABLE = PlanOptions()


class TransferTask(NamedTuple):
    """The work of one thread on one route. `name` is that of one of its tensors, for errors."""

    route: Route
    transfer: TransferFn
    name: str
    nbytes: int
    live: bool
    casts: bool


class _Share(NamedTuple):
    """The pieces that one peer supplies."""

    # Where they are among the plan's records.
    columns: slice
    layout_ids: Ints
    # Indices of the frozen ones.
    frozen: Ints


@dataclass(eq=False)
class ReadPlan:
    """The tasks of a read, and everything that decides whether they can be run again."""

    # The directory's run and its three counters, as of the last time that the plan was checked.
    run_id: str = ""
    layout: int = 0
    revision: int = 0
    route_generation: int = 0
    # When a faster route, which was resting, may be tried again.
    expires: float = float("inf")
    holders: dict[str, Holders] = field(default_factory=dict)
    # The distances on which the choice among replicas was based.
    distances: dict[Replica, int] = field(default_factory=dict)
    shares: dict[Peer, _Share] = field(default_factory=dict)
    tasks: list[TransferTask] = field(default_factory=list)
    nbytes: int = 0
    threads: int = 1
    interruptible: bool = True
    # The peers that supply live pieces.
    live: set[Peer] = field(default_factory=set)
    # The peers that supply snapshots, which can be pinned, each with the name of one such tensor.
    snapshot_holders: dict[Peer, str] = field(default_factory=dict)
    # Holders that no allowed route reaches, each with one tensor's name and the reason.
    stranded: dict[Peer, tuple[str, str]] = field(default_factory=dict)
    # The copies out of this process's own pieces.
    own_copies: Copies = NO_COPIES

    # The remaining fields change when a piece is replaced by one with the same layout.
    records: Ints = field(default_factory=lambda: NO_RECORDS)
    # The peers that supply frozen pieces, by version.
    frozen: dict[int, set[Peer]] = field(default_factory=dict)
    # The addresses of the last destinations, as a list and as an array. They were checked not to
    # overlap the sources of `own_copies`.
    targets: tuple[list[int] | None, Ints] = None, NO_INTS

    def behind(self, version: int) -> list[Peer]:
        """The plan's holders that are not known to have reached the version."""
        live = [peer for peer in self.live if peer.state.version < version]
        return live + [peer for at, peers in self.frozen.items() if at < version for peer in peers]

    def with_records(self, directory: Directory) -> ReadPlan | None:
        """This plan on the pieces that its layouts have now, or None if a layout is gone."""
        revision = directory.revision
        count = sum(len(share.layout_ids) for share in self.shares.values())
        records = np.zeros((FIELDS, count), np.int64)
        for peer, share in self.shares.items():
            found = directory.records(peer, share.layout_ids)
            if found is None:
                return None
            records[: len(found), share.columns] = found
        if records[PIECE_ID].tobytes() == self.records[PIECE_ID].tobytes():
            self.revision = revision
            return self
        targets = (None, NO_INTS) if len(self.own_copies) else self.targets
        frozen = self._frozen_in(records)
        return replace(self, revision=revision, records=records, frozen=frozen, targets=targets)

    def with_old_records(self, old: Mapping[Peer, Ints]) -> ReadPlan:
        """This plan on these peers' old snapshots, as far as those have the same layouts."""
        records = self.records.copy()
        for peer, share in self.shares.items():
            own, found = records[:, share.columns], old.get(peer, NO_RECORDS)
            if found.size:
                at = found[LAYOUT_ID, :-1].searchsorted(share.layout_ids)
                there = found[LAYOUT_ID, at] == share.layout_ids
                own[: len(found), there] = found[:, at[there]]
        frozen = self._frozen_in(records)
        return replace(self, records=records, frozen=frozen, targets=(None, NO_INTS))

    def _frozen_in(self, records: Ints) -> dict[int, set[Peer]]:
        frozen: dict[int, set[Peer]] = {}
        for peer, share in self.shares.items():
            for version in set(records[FROZEN_VERSION, share.columns][share.frozen].tolist()):
                frozen.setdefault(version, set()).add(peer)
        return frozen

    def is_outdated_on(self, peer: Peer, directory: Directory) -> bool:
        """Whether the directory already knows that a piece which this peer supplies has gone."""
        columns, layout_ids, _ = self.shares[peer]
        now = directory.records(peer, layout_ids)
        return now is None or not np.array_equal(now[PIECE_ID], self.records[PIECE_ID, columns])


def shares_of(plan: Plan, peers: list[Peer]) -> dict[Peer, _Share]:
    frozen = plan.copies.each(lambda pattern: pattern.geometry.frozen)
    return {
        peers[plan.ranks[run.start]]: _Share(run, plan.layout_ids[run], frozen[run].nonzero()[0])
        for run in stretches(plan.ranks)
    }


def schedule(
    plan: ReadPlan,
    copies: Copies,
    router: Router,
    directory: Directory,
    options: PlanOptions,
    seed: int,
    on_task: Callable[[Copies], None],
) -> None:
    """Give a plan its tasks. `on_task` is called with the copies of each, and may raise."""
    now, turns, cores = time.monotonic(), [], options.cores
    for route, carried in _by_route(plan, copies, router, directory, options):
        rests = (r.rests_until for r in router.routes(route.peer) if r.rests_until > now)
        plan.expires = min([plan.expires, *rests])
        count = route.task_count(carried.nbytes)
        if cores and not route.waits:
            count = min(count, cores)
        for turn, part in enumerate(route.split(carried, count, plan.records)):
            on_task(part)
            transfer, casts = route.prepare(part), not all(p.exact for p in part.patterns)
            task = TransferTask(route, transfer, part.name(0), part.nbytes, part.has_live, casts)
            # Requests go out before copying starts, and readers start at different peers.
            turns.append(((not route.waits, turn, hash((seed, route.peer.rank))), task))
    plan.tasks = [task for _, task in sorted(turns, key=itemgetter(0))]
    plan.nbytes = sum(task.nbytes for task in plan.tasks)
    plan.interruptible = all(task.route.interruptible for task in plan.tasks)
    plan.threads = _thread_count(plan.tasks, cores)


def _by_route(
    plan: ReadPlan, copies: Copies, router: Router, directory: Directory, options: PlanOptions
) -> Iterator[tuple[Route, Copies]]:
    """Choose the route of each copy, and note in the plan what each holder supplies."""
    for peer, share in plan.shares.items():
        held = copies[share.columns]
        if len(share.frozen) < len(share.layout_ids):
            plan.live.add(peer)
        if len(share.frozen):
            name = held.name(int(share.frozen[0]))
            if not name.startswith(INTERNAL_PREFIX):
                plan.snapshot_holders[peer] = name
        if options.checksums:
            yield ChecksumRoute(peer, directory), held
            continue
        if peer.own is not None:
            plan.own_copies = held
        for route, carried in held.grouped(partial(_route_of, router, peer, {})):
            if route is None:
                plan.stranded[peer] = carried.name(0), router.why_closed(peer)
            else:
                yield from ((route, group) for group in route.groups(carried))


def _route_of(
    router: Router, peer: Peer, chosen: dict[Hashable, Route | None], pattern: CopyPattern
) -> Route | None:
    """Many patterns differ in nothing that a route asks about, so they share one choice."""
    kind = pattern.geometry.direct, pattern.geometry.export, pattern.device
    if kind not in chosen:
        chosen[kind] = router.choose(peer, pattern.geometry, pattern.device >= 0)
    return chosen[kind]


def _thread_count(tasks: list[TransferTask], cores: int) -> int:
    """Each kind of route gets as many threads as it can use. `cores`, if any, limits copying."""
    copied = sum(task.nbytes for task in tasks if not task.route.waits)
    by_kind: dict[tuple[type[Route], str], list[TransferTask]] = {}
    for task in tasks:
        if task.route.waits or copied >= _THREADED_BYTES:
            by_kind.setdefault((type(task.route), task.route.name), []).append(task)
    threads = 0
    for alike in by_kind.values():
        route, uncast_bytes = alike[0].route, sum(task.nbytes for task in alike if not task.casts)
        wanted = min(len(alike), route.thread_count(uncast_bytes))
        threads += min(wanted, cores) if cores and not route.waits else wanted
    return min(threads, _MAX_THREADS)

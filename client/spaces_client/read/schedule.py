"""Plans made ready to run on their routes, and the cache that keeps them while they hold."""

from __future__ import annotations

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from spaces_client.locate.directory import Directory
from spaces_client.locate.locator import Locator
from spaces_client.locate.peer import Peer
from spaces_client.plan.moves import ByteCopy, TargetLayout
from spaces_client.plan.planner import Holders, Replica, ReplicaSelector
from spaces_client.plan.views import View
from spaces_client.routes.base import STEPS_KEPT, Route, TransferFn
from spaces_client.routes.router import Router
from spaces_client.runtime.operation import Operation
from spaces_core.faults import fault_point
from spaces_core.system.iovec import MAX_VECTORS

# The cache's budget, in copies, which take about 1 KiB each. So many vectors weigh as much as one.
_MAX_WEIGHT = 32768
_VECTORS_PER_COPY = 16
_MAX_THREADS = 16
# Below this, handing a task to another thread takes longer than copying it.
_THREADED_BYTES = 2 << 20
# So many copies take as long as one of the locator's steps, and so many pass between two checks.
_COPIES_PER_STEP, _COPIES_PER_CHECK = 4, 1024

_OWN, _SAME_HOST, _OTHER_HOST = range(3)
_BEHIND, _UNREACHABLE = 4, 8


class PlanOptions(NamedTuple):
    """What sets a read apart, often learnt from its failed attempts. Such a plan is not kept."""

    # Holders known to be below this version are a last resort.
    version: int = 0
    # Frozen pieces were replaced under the read, so the owner must hold them while they travel.
    served: bool = False
    # The read will not be repeated, so its plan would only push others out of the cache.
    once: bool = False
    # If any, only these ranks are held at that version.
    pinned: frozenset[int] = frozenset()
    # If any, copying is left to so many threads, since other ranks need the host's other cores.
    cores: int = 0


REUSABLE = PlanOptions()


class TransferTask(NamedTuple):
    route: Route
    transfer: TransferFn
    name: str
    nbytes: int
    live: bool


@dataclass(eq=False)
class ReadPlan:
    layout: int
    route_generation: int
    expires: float = float("inf")
    holders: dict[str, Holders] = field(default_factory=dict)
    tasks: list[TransferTask] = field(default_factory=list)
    # The peers that supply live pieces, and those that supply frozen ones, by version.
    live: set[Peer] = field(default_factory=set)
    frozen: dict[int, set[Peer]] = field(default_factory=dict)
    # Holders that are needed and that no allowed route reaches, with one name of theirs and why.
    stranded: dict[Peer, tuple[str, str]] = field(default_factory=dict)
    own_copies: list[ByteCopy] = field(default_factory=list)
    # The addresses of the last destinations that were found not to overlap those copies' sources.
    cleared: list[int] | None = None
    bytes_by_route: Counter[str] = field(default_factory=Counter)
    threads: int = 1
    # An owner holds a frozen piece only from the start of the request, so none may wait its turn.
    at_once: bool = False
    interruptible: bool = True
    weight: int = 1


PlanKey = tuple[tuple[View, ...], tuple[TargetLayout, ...]]


class PlanCache:
    """The lock guards the cache and its weight."""

    def __init__(self, directory: Directory, locator: Locator, router: Router, seed: int) -> None:
        self._directory, self._locator, self._router, self._seed = directory, locator, router, seed
        self._lock = threading.Lock()
        self._cache: OrderedDict[PlanKey, ReadPlan] = OrderedDict()
        self._weight = 0

    def get(self, key: PlanKey, options: PlanOptions, op: Operation) -> ReadPlan:
        """A plan from the views into destinations of those layouts, once they are covered."""
        self._directory.sync_own()
        self._directory.check_on_failed()
        if options != REUSABLE:
            return self._build(*key, options, op)
        plan = self._cache.get(key)
        if plan is None or not self._holds(plan):
            plan = self._build(*key, options, op)
            self._keep(key, plan)
        return plan

    def clear(self) -> None:
        with self._lock:
            self._cache.clear()
            self._weight = 0

    def _keep(self, key: PlanKey, plan: ReadPlan) -> None:
        with self._lock:
            try:
                if (old := self._cache.pop(key, None)) is not None:
                    self._weight -= old.weight
                while self._cache and self._weight + plan.weight > _MAX_WEIGHT:
                    self._weight -= self._cache.popitem(last=False)[1].weight
                self._cache[key] = plan
                self._weight += plan.weight
            except BaseException:
                self._weight = sum(kept.weight for kept in self._cache.values())
                raise

    def _holds(self, plan: ReadPlan) -> bool:
        directory = self._directory
        if plan.route_generation != directory.route_generation or plan.expires < time.monotonic():
            return False
        if plan.layout != (layout := directory.layout):
            if any(directory.holders(name) is not held for name, held in plan.holders.items()):
                return False
            plan.layout = layout
        return True

    def _build(
        self,
        views: Sequence[View],
        layouts: Sequence[TargetLayout],
        options: PlanOptions,
        op: Operation,
    ) -> ReadPlan:
        directory = self._directory
        while True:
            peers, plan = directory.peers, ReadPlan(directory.layout, directory.route_generation)
            selector = ReplicaSelector(partial(self._distance, peers, options), self._seed)
            copies: list[tuple[int, ByteCopy]] = []
            for slot, (view, layout) in enumerate(zip(views, layouts)):
                for part in view.parts:
                    regions, holders = self._locator.plan(part, selector, op)
                    plan.holders.setdefault(part.info.name, holders)
                    copies += ((copy.rank, ByteCopy.of(copy, slot, layout)) for copy in regions)
            # Ranks and piece ids mean nothing in a job that took the old one's place meanwhile.
            if peers is directory.peers:
                fault_point("plan.located", op)
                located = ((peers[rank], copy) for rank, copy in copies)
                self._add_tasks(plan, self._choose_routes(plan, located, options, op), options, op)
                return plan

    def _distance(self, peers: list[Peer], options: PlanOptions, replica: Replica) -> int:
        if peers is not self._directory.peers:
            return _UNREACHABLE
        peer, version = peers[replica.rank], replica.piece.frozen_version
        distance = _SAME_HOST if peer.member.host == self._router.host else _OTHER_HOST
        if peer.own is not None:
            distance = _OWN
        elif peer.last_error is not None or self._router.choose(peer, replica.piece) is None:
            distance += _UNREACHABLE
        unpinned = version is None and options.pinned and peer.rank not in options.pinned
        if unpinned or (peer.state.version if version is None else version) < options.version:
            distance += _BEHIND
        return distance

    def _choose_routes(
        self,
        plan: ReadPlan,
        copies: Iterable[tuple[Peer, ByteCopy]],
        options: PlanOptions,
        op: Operation,
    ) -> dict[Route, list[ByteCopy]]:
        by_route: dict[Route, list[ByteCopy]] = {}
        for count, (peer, copy) in enumerate(copies, 1):
            if not count % _COPIES_PER_CHECK:
                self._locator.step(op, _COPIES_PER_CHECK // _COPIES_PER_STEP)
            piece, version = copy.piece, copy.piece.frozen_version
            (plan.live if version is None else plan.frozen.setdefault(version, set())).add(peer)
            if peer.own is not None and piece.address:
                plan.own_copies.append(copy)
            if (route := self._router.choose(peer, piece, served=options.served)) is None:
                plan.stranded[peer] = piece.info.name, self._router.why_closed(peer)
            else:
                by_route.setdefault(route, []).append(copy)
        return by_route

    def _add_tasks(
        self,
        plan: ReadPlan,
        by_route: dict[Route, list[ByteCopy]],
        options: PlanOptions,
        op: Operation,
    ) -> None:
        now, turns = time.monotonic(), []
        for route, copies in by_route.items():
            rests = (r.rests_until for r in self._router.routes(route.peer) if r.rests_until > now)
            plan.expires = min([plan.expires, *rests])
            total = sum(copy.source.nbytes for copy in copies)
            plan.bytes_by_route[route.name] += total
            count = 1 if options.served else route.task_count(total)
            if options.cores and not route.waits:
                count = min(count, options.cores)
            for turn, share in enumerate(route.split(copies, count)):
                self._locator.step(op, len(share) // _COPIES_PER_STEP)
                # Requests go out before copying starts, and readers start at different peers.
                order = not route.waits, turn, hash((self._seed, route.peer.rank))
                turns.append((order, _task(route, share)))
                plan.weight += _weight(share)
        plan.tasks = [task for _, task in sorted(turns, key=itemgetter(0))]
        plan.at_once = options.served
        plan.interruptible = all(route.interruptible for route in by_route)
        plan.threads = len(plan.tasks) if plan.at_once else _thread_count(plan.tasks, options.cores)


def _task(route: Route, copies: list[ByteCopy]) -> TransferTask:
    nbytes = sum(copy.source.nbytes for copy in copies)
    live = any(copy.piece.frozen_version is None for copy in copies)
    return TransferTask(route, route.prepare(copies), copies[0].piece.info.name, nbytes, live)


def _weight(copies: list[ByteCopy]) -> int:
    vectors = sum(max(copy.source.runs().number, copy.target.runs().number) for copy in copies)
    return 2 + len(copies) + min(vectors, STEPS_KEPT * MAX_VECTORS) // _VECTORS_PER_COPY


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

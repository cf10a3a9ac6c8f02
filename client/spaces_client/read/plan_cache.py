"""Builds plans, and keeps them for as long as they are valid.

A plan is valid while its names are laid out as they were, and its routes are as good as they were.
When a piece is replaced by one with the same layout, the plan only gets new records.
"""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import partial

from spaces_client.directory.directory import Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import Peer
from spaces_client.directory.records import snapshots_before
from spaces_client.plan.copies import Copies, TargetLayout
from spaces_client.plan.planner import Plan, plan_copies
from spaces_client.plan.sharding import Holders, Replica
from spaces_client.plan.tiling import ReplicaSelector, Tiling
from spaces_client.plan.views import View, ViewPart
from spaces_client.read.schedule import REUSABLE, PlanOptions, ReadPlan, schedule, shares_of
from spaces_client.routes.lowering import STEPS_KEPT
from spaces_client.routes.router import Router
from spaces_core.device.staging import STAGING_BYTES
from spaces_core.faults import fault_point
from spaces_core.host.iovec import MAX_VECTORS, STEP_VECTORS
from spaces_core.threads.operation import Operation

# Small plans share a budget of bytes. Large ones are counted, so that small ones never evict them.
_SMALL_BYTES, _LARGE_FROM, _LARGE_KEPT = 32 << 20, 1 << 20, 8
# About how much memory a plan needs for each task, pattern, copy and I/O vector.
_TASK_BYTES, _PATTERN_BYTES, _COPY_BYTES, _VECTOR_BYTES = 8192, 1024, 512, 128
# Scheduling this many patterns takes about as long as one of the locator's steps.
_PATTERNS_PER_STEP = 4

# The distance of a replica is one of these three, plus the penalties that apply.
_OWN, _SAME_HOST, _OTHER_HOST = range(3)
_BEHIND, _UNREACHABLE = 4, 8

PlanKey = tuple[tuple[View, ...], tuple[TargetLayout, ...]]


@dataclass
class _CachedPlan:
    plan: ReadPlan
    nbytes: int
    # The last version that another replica reached before the plan's holders, and when.
    outrun: tuple[int, float] = -1, 0.0


class PlanCache:
    """The plans of one client. The lock guards which plans are kept, and their bytes."""

    def __init__(self, directory: Directory, locator: Locator, router: Router, seed: int) -> None:
        self._directory, self._locator, self._router, self._seed = directory, locator, router, seed
        self._lock = threading.Lock()
        self._small: OrderedDict[PlanKey, _CachedPlan] = OrderedDict()
        self._large: OrderedDict[PlanKey, _CachedPlan] = OrderedDict()
        self._small_bytes = 0

    def __len__(self) -> int:
        return len(self._small) + len(self._large)

    def get(self, key: PlanKey, options: PlanOptions, op: Operation) -> ReadPlan:
        """Give a plan for the key's views and layouts. This waits until they have no hole."""
        self._directory.sync_own()
        self._directory.check_on_failed()
        if options.once or options.cores:
            return self._build(key, options, op).plan
        kept, peers = self._small.get(key) or self._large.get(key), self._directory.peers
        plan = None if kept is None else self._brought_up_to_date(kept.plan)
        if kept is not None and plan is not None:
            kept.plan = plan
            if options == REUSABLE or self._chooses_alike(plan, peers, options):
                return plan
            if self._router.shares_transfers and _stays_shared(kept, options, op):
                return plan
        kept = self._build(key, options, op)
        if options == REUSABLE:
            self._keep(key, kept)
        return kept.plan

    def clear(self) -> None:
        with self._lock:
            self._small.clear()
            self._large.clear()
            self._small_bytes = 0

    def _keep(self, key: PlanKey, new: _CachedPlan) -> None:
        with self._lock:
            try:
                self._large.pop(key, None)
                if key in self._small:
                    self._small_bytes -= self._small.pop(key).nbytes
                if new.nbytes >= _LARGE_FROM:
                    self._large[key] = new
                else:
                    self._small[key] = new
                    self._small_bytes += new.nbytes
                while len(self._large) > _LARGE_KEPT:
                    self._large.popitem(last=False)
                while self._small_bytes > _SMALL_BYTES:
                    self._small_bytes -= self._small.popitem(last=False)[1].nbytes
            except BaseException:
                # A Ctrl-C may have come between a change and its count.
                self._small_bytes = sum(kept.nbytes for kept in self._small.values())
                raise

    def _brought_up_to_date(self, plan: ReadPlan) -> ReadPlan | None:
        directory = self._directory
        if plan.route_generation != directory.route_generation or plan.expires < time.monotonic():
            return None
        for peers in plan.frozen.values():
            for peer in peers:
                peer.read_news()
        layout = directory.layout
        if plan.layout != layout:
            if any(directory.holders(name) is not held for name, held in plan.holders.items()):
                return None
            plan.layout = layout
        return plan if plan.revision == directory.revision else plan.with_records(directory)

    def _chooses_alike(self, plan: ReadPlan, peers: list[Peer], options: PlanOptions) -> bool:
        """Whether the options leave the order of the replicas as it was, as most waits do."""
        if not plan.distances:
            return True
        old, was = self._old_snapshots(options, plan.holders.values()), plan.distances
        distance = partial(self._distance, peers, options)
        kinds = {(held.sharding, old.get(name, ())) for name, held in plan.holders.items()}
        for sharding, behind in kinds:
            changes = {distance(behind, one) - was[one] for one in sharding.replicas if one in was}
            if len(changes) > 1:
                return False
        return True

    def _build(self, key: PlanKey, options: PlanOptions, op: Operation) -> _CachedPlan:
        fault_point("plan.build")
        directory = self._directory
        while True:
            peers = directory.peers
            blank = ReadPlan(directory.roster.id, directory.layout, 0, directory.route_generation)
            found = self._locate(key, peers, options, op)
            # If a new job has taken the old one's place meanwhile, what was found is void.
            if peers is not directory.peers:
                continue
            blank.holders, blank.shares = found.holders, shares_of(found, peers)
            blank.distances = {r: self._distance(peers, options, (), r) for r in found.contested}
            plan = blank.with_records(directory)
            if plan is not None:
                break
        fault_point("plan.located", op)
        kept = _CachedPlan(plan, _TASK_BYTES)

        def weigh(task: Copies) -> None:
            self._locator.step(op, len(task.patterns) // _PATTERNS_PER_STEP)
            kept.nbytes += _bytes_of(task) if options == REUSABLE else 0

        schedule(plan, found.copies, self._router, directory, options, self._seed, weigh)
        return kept

    def _old_snapshots(
        self, options: PlanOptions, everyone: Iterable[Holders]
    ) -> dict[str, frozenset[Replica]]:
        """For each name, the frozen replicas that are below the version that the read needs."""
        if not options.version:
            return {}
        return snapshots_before(options.version, everyone, self._directory)

    def _distance(
        self, peers: list[Peer], options: PlanOptions, old: Container[Replica], replica: Replica
    ) -> int:
        """How bad a choice a replica is. `old` has the frozen replicas that are behind."""
        directory = self._directory
        if peers is not directory.peers:
            return _UNREACHABLE
        peer, geometry = peers[replica.rank], replica.geometry
        far = _SAME_HOST if peer.member.host == directory.host else _OTHER_HOST
        if peer.own is not None:
            far = _OWN
        elif peer.last_error or self._router.choose(peer, geometry) is None:
            far += _UNREACHABLE
        if geometry.frozen:
            behind = replica in old
        else:
            unpinned = peer.rank not in (options.pinned or [peer.rank])
            behind = unpinned or peer.state.version < options.version
        return far + _BEHIND * behind

    def _locate(self, key: PlanKey, peers: list[Peer], options: PlanOptions, op: Operation) -> Plan:
        (views, layouts), known = key, self._directory.holders
        everyone = (known(part.info.name) for view in views for part in view.parts)
        old = self._old_snapshots(options, everyone)

        def cover(part: ViewPart) -> tuple[Holders, Tiling]:
            distance = partial(self._distance, peers, options, old.get(part.info.name, ()))
            return self._locator.tile(part, ReplicaSelector(distance, self._seed), op)

        return plan_copies(views, layouts, known, cover, ReplicaSelector(), old.get)


def _stays_shared(kept: _CachedPlan, options: PlanOptions, op: Operation) -> bool:
    """Whether a reader that shares its transfers keeps its usual plan, although a better exists.

    Replicas publish a version at different moments. Readers that each took the first to get there
    would have different plans, and nothing to share. So they wait a moment for the usual holders.
    """
    plan, now, grace = kept.plan, time.monotonic(), op.stall_timeout * 2 / 3
    is_level = not plan.behind(options.version)
    if options.pinned is not None:
        return is_level and options.pinned.issuperset(peer.rank for peer in plan.live)
    if kept.outrun[0] != options.version:
        kept.outrun = options.version, now
    return is_level or (now < kept.outrun[1] + grace and op.remaining() > grace)


def _bytes_of(task: Copies) -> int:
    """About how much memory a task takes once it has run."""
    is_staged = not all(pattern.raw for pattern in task.patterns)
    trips = 2 * task.nbytes // STAGING_BYTES if is_staged else 0
    vectors = len(task) * max([one.most_runs for one in task.patterns]) + trips * STEP_VECTORS
    vectors = min(vectors, STEPS_KEPT * MAX_VECTORS)
    fixed = _TASK_BYTES + len(task.patterns) * _PATTERN_BYTES
    return fixed + len(task) * _COPY_BYTES + vectors * _VECTOR_BYTES

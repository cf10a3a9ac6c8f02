"""The read loop: plan, move, check, and try again until one whole version has arrived."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from spaces_client.locate.directory import RETRY_SECONDS, Directory
from spaces_client.locate.locator import Locator
from spaces_client.locate.peer import Peer, PeerFailedError
from spaces_client.plan.moves import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.overlap import check_no_overlap
from spaces_client.read.pinning import VersionPinner
from spaces_client.read.schedule import PlanCache, PlanKey, PlanOptions, ReadPlan, TransferTask
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.router import Router
from spaces_client.runtime.operation import Operation
from spaces_client.runtime.profiling import profiled
from spaces_client.runtime.workers import Workers, parked
from spaces_core import errors
from spaces_core.boxes import row_major
from spaces_core.dtypes import ITEMSIZE
from spaces_core.system.tensors import await_kernels, devices_of

Result = TypeVar("Result")


class Outcome(NamedTuple):
    version: int
    bytes_by_route: dict[str, int]


class PinnedVersion(NamedTuple):
    """A pinned version, and the function that reads batches at it."""

    version: int
    read: Callable[[Batch, Operation], Outcome]


class Batch:
    """Views and the checked destinations that they go into."""

    def __init__(self, views: Sequence[View], tensors: Sequence[torch.Tensor], new: bool) -> None:
        self.key = tuple(views), tuple(map(targets.layout_of, tensors, views))
        self.tensors, self.devices = tensors, devices_of(tensors)
        # Whether the destinations were made for this read, so that nothing else refers to them.
        self.new = new
        self.touched = False


class Engine:
    """The lock guards the byte counters."""

    def __init__(
        self,
        directory: Directory,
        locator: Locator,
        router: Router,
        workers: Workers,
        seed: int,
        lease: float,
    ) -> None:
        self._directory, self._locator, self._router = directory, locator, router
        self._workers, self._lease = workers, lease
        self.plans = PlanCache(directory, locator, router, seed)
        self._lock = threading.Lock()
        self._received: Counter[tuple[str, int]] = Counter()

    def received(self) -> dict[str, dict[int, int]]:
        """Payload bytes so far by route and rank, those of repeated attempts included."""
        counts: dict[str, dict[int, int]] = {}
        with self._lock:
            for (route, rank), nbytes in sorted(self._received.items()):
                counts.setdefault(route, {})[rank] = nbytes
        return counts

    def read(
        self,
        batch: Batch,
        op: Operation,
        min_version: int = 0,
        *,
        once: bool = False,
        cores: int = 0,
    ) -> Outcome:
        """Fill the batch's destinations with one version, which is at least `min_version`.

        `once` and `cores` are as in `PlanOptions`.
        """
        pinner = VersionPinner(self._directory, op, self._lease, min_version)
        return self._read(batch, op, pinner, PlanOptions(once=once, cores=cores))

    @contextmanager
    def hold(self, views: Sequence[View], op: Operation) -> Iterator[PinnedVersion]:
        """Pin the views' holders at one version, for reads of them that cannot be one batch.

        The pins last while bytes keep moving, and lapse after a pause of one lease.
        """
        layouts = tuple(TargetLayout(row_major(v.shape), ITEMSIZE[v.dtype], True) for v in views)
        pinner = VersionPinner(self._directory, op, self._lease, 0)

        def attempt(plan: ReadPlan) -> PinnedVersion | None:
            if not pinner.has_pinned(plan):
                return None
            options = PlanOptions(
                pinner.version, once=True, pinned=frozenset(p.rank for p in plan.live)
            )
            return PinnedVersion(pinner.version, partial(self._read_held, pinner, options))

        try:
            self._locator.survey(op)
            yield self._retry((tuple(views), layouts), op, pinner, PlanOptions(), attempt)
        finally:
            pinner.release()

    def _read_held(
        self, held: VersionPinner, options: PlanOptions, batch: Batch, op: Operation
    ) -> Outcome:
        pinner = VersionPinner(self._directory, op, self._lease, held.version, within=held)
        outcome = self._read(batch, op, pinner, options)
        if outcome.version != held.version:
            raise errors.VersionConflictError(
                f"Version {held.version} was being read, but its holders have moved on to "
                f"{outcome.version}: a snapshot was replaced, or the reader paused for longer than "
                "its lease. Try again, or raise SPACES_LEASE."
            )
        return outcome

    def _read(
        self, batch: Batch, op: Operation, pinner: VersionPinner, options: PlanOptions
    ) -> Outcome:
        def attempt(plan: ReadPlan) -> Outcome | None:
            if not pinner.accepts(versions := self._run(plan, batch, pinner, op)):
                return None
            return Outcome(max(versions, default=pinner.version), dict(plan.bytes_by_route))

        try:
            with profiled("spaces.read"):
                await_kernels(batch.devices)
                return self._retry(batch.key, op, pinner, options, attempt)
        finally:
            pinner.release()
            if batch.touched and not batch.new:
                targets.mark_written(batch.tensors)

    def _retry(
        self,
        key: PlanKey,
        op: Operation,
        pinner: VersionPinner,
        options: PlanOptions,
        attempt: Callable[[ReadPlan], Result | None],
    ) -> Result:
        """Plan and attempt until that gives a result. None says that the versions differed."""
        replaced, route_generation = 0, self._directory.route_generation
        # When each peer first failed this read.
        failed: dict[Peer, float] = {}
        while True:
            if route_generation != (route_generation := self._directory.route_generation):
                options = options._replace(version=0)
                pinner.lower()
            plan = self.plans.get(key, options, op)
            try:
                self._check(plan)
                if not pinner.settle(plan):
                    options = options._replace(version=pinner.version)
                elif (result := attempt(plan)) is not None:
                    return result
                else:
                    pinner.missed(plan)
            except errors.RacedError:
                pinner.missed(plan)
            except PeerFailedError as failure:
                if isinstance(failure.cause, errors.PieceGoneError):
                    # Once is a stale manifest. Twice is an owner that outruns this reader.
                    replaced += 1
                    options = options._replace(served=replaced > 1 and bool(plan.frozen))
                    if replaced == 2 and plan.live:
                        pinner.missed(plan)
                self._recover(failure, plan, failed, op)
                continue
            if not op.remaining():
                raise pinner.failure(plan)

    def _check(self, plan: ReadPlan) -> None:
        for peer, name in plan.stranded.items():
            raise PeerFailedError(peer, errors.WrongPeerError(self._router.why_closed(peer)), name)
        me = self._directory.me
        if me in plan.live and me is not None and me.own is not None and me.own.updating_here():
            raise errors.VersionConflictError(
                f"Rank {me.rank} cannot read its own live pieces from inside update(), where they "
                "have no version. Read before the block or after it."
            )

    def _run(self, plan: ReadPlan, batch: Batch, pinner: VersionPinner, op: Operation) -> set[int]:
        """Move all the bytes once. Gives the versions that they came from."""
        run = ReadAttempt(batch.tensors, op, pinner.progress)
        if plan.own_moves and not batch.new and plan.cleared != run.addresses:
            check_no_overlap(plan.own_moves, batch.tensors)
            plan.cleared = run.addresses
        batch.touched = True
        run_task = partial(self._run_at_once if plan.at_once else self._run_task, run)
        found = self._workers.map(run_task, plan.tasks, plan.threads, run.abort)
        return {version for version in found if version is not None}.union(plan.frozen)

    def _run_at_once(self, run: ReadAttempt, task: TransferTask) -> int | None:
        with parked():
            return self._run_task(run, task)

    def _run_task(self, run: ReadAttempt, task: TransferTask) -> int | None:
        route, peer = task.route, task.route.peer
        try:
            state = task.transfer(run)
        except errors.PieceGoneError as cause:
            raise PeerFailedError(peer, cause, task.name) from None
        except errors.PeerUnavailableError as cause:
            if run.op.remaining():
                route.failed()
            raise PeerFailedError(peer, cause, task.name) from None
        route.worked()
        self._directory.observe(peer, state)
        with self._lock:
            self._received[route.name, peer.rank] += task.nbytes
        return state.version if task.live else None

    def _recover(
        self, failure: PeerFailedError, plan: ReadPlan, failed: dict[Peer, float], op: Operation
    ) -> None:
        """Learn what is needed for a better plan, or raise if there will be none."""
        directory, peer, cause = self._directory, failure.peer, failure.cause
        name = failure.name or next(iter(plan.holders))
        op.check()
        if isinstance(cause, errors.PieceGoneError):
            directory.refresh([peer], op)
            if op.remaining() and peer.last_error is None:
                return
            cause = peer.last_error or errors.PeerUnavailableError("it kept replacing its pieces")
        if not isinstance(cause, errors.PeerUnavailableError):
            raise cause from None
        again = peer in failed
        since = failed.setdefault(peer, time.monotonic())
        # A member's peers never come back. The others have been asked for a late replica.
        hopeless = (
            again
            and directory.me is not None
            and any(isinstance(sign, errors.WrongPeerError) for sign in (cause, peer.last_error))
            and all(directory.has_answered(other, since) for other in directory.peers)
        )
        if hopeless or not op.remaining():
            raise peer.unavailable(cause, f"No other rank offers its part of {name!r}.") from None
        directory.routes_changed()
        if peer.own is None and peer.last_error is None:
            directory.report(peer, errors.PeerUnavailableError(str(cause)))
        directory.refresh(directory.peers, op, RETRY_SECONDS)
        self._locator.raise_refusal()
        if again:
            directory.wait_for(lambda: False, op, RETRY_SECONDS)

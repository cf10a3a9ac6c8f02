"""Reads batches: gives each read its rules and a driver, and moves the bytes of its plans."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from spaces_client.locate.directory import Directory
from spaces_client.locate.locator import Locator
from spaces_client.locate.peer import PeerFailedError
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.driver import ReadDriver
from spaces_client.read.overlap import check_no_overlap
from spaces_client.read.plan_cache import PlanCache
from spaces_client.read.rules import ReadRules
from spaces_client.read.schedule import REUSABLE, PlanOptions, ReadPlan, TransferTask
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.router import Router
from spaces_client.runtime.operation import Operation
from spaces_client.runtime.profiling import profiled
from spaces_client.runtime.workers import Workers, parked
from spaces_core import errors
from spaces_core.arrays import ints
from spaces_core.boxes import row_major
from spaces_core.dtypes import ITEMSIZE
from spaces_core.faults import fault_point
from spaces_core.interrupts import with_cleanup
from spaces_core.system import devices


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
        self.tensors, self.devices = tensors, devices.devices_of(tensors)
        # Whether the destinations were made for this read, so that nothing else refers to them.
        self.new = new
        self.touched = False


def _await_users(batch: Batch, op: Operation) -> None:
    """Wait for the kernels that the caller has queued, as they may use the destinations' memory."""
    # That of a new destination may have been in use until after the call.
    known = [event for event in op.events if event.device in batch.devices and not batch.new]
    if events := known + devices.record(batch.devices - {event.device for event in known}):
        devices.wait(events, max(op.remaining(), op.stall_timeout), op.check)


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
        self._directory, self._locator = directory, locator
        self._members = () if directory.me is None else directory.peers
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

    def count(self, route: str, rank: int, nbytes: int) -> None:
        with self._lock:
            self._received[route, rank] += nbytes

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
        options = PlanOptions(once=once, cores=cores) if once or cores else REUSABLE
        driver = self._driver(op, min_version, options)
        return self._read(batch, op, driver, driver.progress)

    @contextmanager
    def hold(self, views: Sequence[View], op: Operation) -> Iterator[PinnedVersion]:
        """Pin the views' holders at one version, for reads of them that cannot be one batch.

        The pins last while bytes keep moving, and lapse after a pause of one lease.
        """
        layouts = tuple(TargetLayout(row_major(v.shape), ITEMSIZE[v.dtype], True) for v in views)
        holder = self._driver(op, 0, REUSABLE, hold=True)
        try:
            self._locator.survey(op)
            holder.run(self.plans, (tuple(views), layouts), lambda _: ())
            holder.check_numbering()
            yield PinnedVersion(holder.rules.target, partial(self._read_held, holder))
            holder.release()
        except BaseException:
            holder.release()
            raise

    def _driver(
        self, op: Operation, floor: int, options: PlanOptions, hold: bool = False
    ) -> ReadDriver:
        rules = ReadRules(floor, options, op.deadline, self._lease, self._members, hold)
        return ReadDriver(self._directory, self._locator, rules, op)

    def _read_held(self, holder: ReadDriver, batch: Batch, op: Operation) -> Outcome:
        version, ranks = holder.rules.target, frozenset(p.rank for p in holder.rules.plan.live)
        driver = self._driver(op, version, PlanOptions(version, once=True, pinned=ranks))

        def progress() -> None:
            holder.progress()
            driver.progress()

        outcome = self._read(batch, op, driver, progress)
        if outcome.version != version:
            raise errors.VersionConflictError(
                f"Version {version} was being read, but its holders have moved on to "
                f"{outcome.version}: a snapshot was replaced, or the reader paused for longer than "
                "its lease. Try again, or raise SPACES_LEASE."
            )
        return outcome

    def _read(
        self, batch: Batch, op: Operation, driver: ReadDriver, progress: Callable[[], None]
    ) -> Outcome:
        def run() -> None:
            with profiled("spaces.read"):
                _await_users(batch, op)
                driver.run(self.plans, batch.key, partial(self._copy, batch, op, progress))

        def clean_up() -> None:
            driver.release()
            if batch.touched and not batch.new:
                targets.mark_written(batch.tensors)

        with_cleanup(run, clean_up)
        driver.check_numbering()
        return Outcome(driver.rules.target, dict(driver.rules.plan.bytes_by_route))

    def _copy(
        self, batch: Batch, op: Operation, progress: Callable[[], None], plan: ReadPlan
    ) -> set[int]:
        """Move all the bytes once. Gives the versions that they came from."""
        listed, (last, addresses) = list(map(torch.Tensor.data_ptr, batch.tensors)), plan.targets
        if listed != last:
            addresses = ints(listed)
            if len(plan.own_copies) and not batch.new:
                check_no_overlap(plan.own_copies, plan.records, batch.tensors, addresses)
            plan.targets = listed, addresses
        attempt = ReadAttempt(batch.tensors, addresses, plan.records, op, progress, plan.revision)
        fault_point("read.attempt", attempt)
        batch.touched = True
        run_task = partial(self._run_at_once if plan.at_once else self._run_task, attempt)
        here = plan.interruptible or threading.current_thread() is not threading.main_thread()
        run = partial(
            self._workers.map, run_task, plan.tasks, plan.threads, attempt.abort, here=here
        )
        found = attempt.pipeline.run(run)
        return {version for version in found if version is not None}.union(plan.frozen)

    def _run_at_once(self, attempt: ReadAttempt, task: TransferTask) -> int | None:
        with parked():
            return self._run_task(attempt, task)

    def _run_task(self, attempt: ReadAttempt, task: TransferTask) -> int | None:
        route, peer = task.route, task.route.peer
        try:
            state = task.transfer(attempt)
        except errors.PieceGoneError as cause:
            raise PeerFailedError(peer, cause, task.name) from None
        except errors.PeerUnavailableError as cause:
            if attempt.op.remaining():
                route.failed()
            raise PeerFailedError(peer, cause, task.name) from None
        route.worked()
        self._directory.observe(peer, state)
        self.count(route.name, peer.rank, task.nbytes)
        return state.version if task.live else None

"""Reads batches: gives each read its rules and a driver, and moves the bytes of its plans."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Container, Sequence
from functools import partial
from typing import NamedTuple

import torch

from spaces_client.directory.directory import Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import PeerFailedError
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.copy_reports import CopyReports
from spaces_client.read.driver import ReadDriver
from spaces_client.read.meter import RELAY, Meter
from spaces_client.read.overlap import check_no_overlap
from spaces_client.read.pins import Pins
from spaces_client.read.plan_cache import PlanCache
from spaces_client.read.rules import ANY, Goal, ReadRules, VersionConstraint
from spaces_client.read.schedule import REUSABLE, PlanOptions, ReadPlan, TransferTask
from spaces_client.routes.base import ByteCounts, ReadAttempt
from spaces_client.routes.router import Router
from spaces_core import errors
from spaces_core.device import devices
from spaces_core.faults import fault_point
from spaces_core.geometry.arrays import addresses_of
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.profiling import profiled
from spaces_core.threads.interrupts import with_cleanup
from spaces_core.threads.operation import Operation
from spaces_core.threads.workers import Workers


class Outcome(NamedTuple):
    version: int
    run_id: str


class Batch:
    """Views and the checked destinations that they go into."""

    # Whether those are a pull's target, and what an earlier pull has left in them.
    is_pull = False
    holds: Outcome | None = None
    # The dest_indices of those that are only the pull's own buffers.
    buffers: Container[int] = ()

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
        devices.wait(events, op.device_timeout, op.check)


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
        self.reports = CopyReports()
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
        wanted: VersionConstraint = ANY,
        options: PlanOptions = REUSABLE,
        meter: Meter | None = None,
        hold: Pins | None = None,
    ) -> Outcome:
        """Fill the batch's destinations with one version."""
        driver = self.driver(op, wanted, options, hold=hold)

        def run() -> None:
            with profiled("spaces.read"):
                _await_users(batch, op)
                driver.run(self.plans, batch.key, partial(self._copy, batch, op, driver, meter))

        def clean_up() -> None:
            driver.pins.release()
            if batch.touched and not batch.new:
                targets.mark_written(batch.tensors)

        with_cleanup(run, clean_up)
        driver.check_numbering()
        if meter is not None:
            meter.end(driver.rules.plan.bytes_by_route)
        return Outcome(driver.rules.target, driver.rules.plan.run_id)

    def driver(
        self,
        op: Operation,
        wanted: VersionConstraint,
        options: PlanOptions,
        goal: Goal = Goal.COPIED,
        hold: Pins | None = None,
    ) -> ReadDriver:
        rules = ReadRules(wanted, options, op.deadline, self._lease, self._members, goal)
        return ReadDriver(self._directory, self._locator, rules, op, hold)

    def _copy(
        self, batch: Batch, op: Operation, driver: ReadDriver, meter: Meter | None, plan: ReadPlan
    ) -> set[int]:
        """Move all the bytes once. Gives the versions that they came from."""

        def progress(attempt: ReadAttempt, nbytes: int, filled: int) -> None:
            op.progressed()
            if meter is not None:
                meter.moved(nbytes, filled)
            driver.guard.renew(attempt)
            # Last, as the caller's function may take long.
            if meter is not None:
                meter.tell()

        listed, (last, addresses) = list(map(torch.Tensor.data_ptr, batch.tensors)), plan.targets
        if listed != last:
            addresses = addresses_of(listed)
            if len(plan.own_copies) and not batch.new:
                check_no_overlap(plan.own_copies, plan.records, batch.tensors, addresses)
            plan.targets = listed, addresses
        attempt = ReadAttempt(batch.tensors, addresses, plan.records, op, progress, plan.revision)
        attempt.old = driver.rules.has_chosen
        attempt.is_pull, attempt.buffers = batch.is_pull, batch.buffers
        if batch.holds is not None and batch.holds.run_id == plan.run_id:
            attempt.base = batch.holds.version
        attempt.versions.update(plan.frozen)
        fault_point("read.attempt", attempt)
        batch.touched, started = True, time.perf_counter()
        run_task = partial(self._run_task, attempt, meter)
        here = plan.interruptible or threading.current_thread() is not threading.main_thread()
        run = partial(
            self._workers.map, run_task, plan.tasks, plan.threads, attempt.abort, here=here
        )
        if meter is not None:
            meter.begin(plan.bytes_by_route.total())
        try:
            found = attempt.pipeline.run(run)
        except Exception:
            op.set_back()
            raise
        finally:
            if meter is not None:
                meter.busy_seconds += time.perf_counter() - started
        return {version for version in found if version is not None}.union(plan.frozen)

    def _run_task(
        self, attempt: ReadAttempt, meter: Meter | None, task: TransferTask
    ) -> int | None:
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
        tally = attempt.tallies.get(task.transfer) or ByteCounts(task.nbytes)
        for name, nbytes in (route.name, tally.from_owner), (RELAY, tally.from_relays):
            if nbytes:
                self.count(name, peer.rank, nbytes)
        if meter is not None and tally.filled_by_relays:
            meter.relayed(route.name, tally.filled_by_relays)
        unseen = not route.waits and peer.own is None
        if unseen and not task.name.startswith(INTERNAL_PREFIX):
            self.reports.add(peer, task.nbytes)
        return state.version if task.live else None

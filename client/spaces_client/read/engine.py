"""Reads batches: gives each read its rules and a driver, and moves the bytes of its plans."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

from spaces_client.directory.directory import Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import PeerFailedError
from spaces_client.read import targets
from spaces_client.read.activity import MOVING, WAITING, Activity
from spaces_client.read.batch import ANY, Batch, Outcome, VersionConstraint
from spaces_client.read.driver import ReadDriver
from spaces_client.read.meter import Meter
from spaces_client.read.pins import Pins
from spaces_client.read.plan_cache import PlanCache
from spaces_client.read.reports import Reports
from spaces_client.read.rules import Goal, ReadRules
from spaces_client.read.schedule import REUSABLE, PlanOptions, ReadPlan, TransferTask
from spaces_client.read.targets import check_no_overlap
from spaces_client.routes.base import ByteCounts, ReadAttempt
from spaces_client.routes.router import Router
from spaces_core import errors
from spaces_core.device import devices
from spaces_core.faults import fault_point
from spaces_core.geometry.arrays import addresses_of
from spaces_core.host.huge_pages import prepare_for_filling
from spaces_core.host.libc import HUGE_PAGE
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.profiling import profiled
from spaces_core.threads.haste import Haste
from spaces_core.threads.interrupts import with_cleanup
from spaces_core.threads.operation import Operation
from spaces_core.threads.workers import Workers


def _await_users(batch: Batch, op: Operation) -> None:
    """Wait for the kernels that the caller has queued, as they may use the destinations' memory."""
    # A new destination's memory may have been in use even after the caller's events.
    known = [event for event in op.events if event.device in batch.devices and not batch.new]
    events = known + devices.record(batch.devices - {event.device for event in known})
    if events:
        devices.wait(events, op.device_timeout, op.check)


class Engine:
    """Runs the reads of one client."""

    def __init__(
        self,
        directory: Directory,
        locator: Locator,
        router: Router,
        workers: Workers,
        seed: int,
        pin_seconds: float,
        reports: Reports,
    ) -> None:
        self._directory, self._locator = directory, locator
        self._members = () if directory.me is None else directory.peers
        self._workers, self._pin_seconds = workers, pin_seconds
        self.plans = PlanCache(directory, locator, router, seed)
        self.reports, self.activity = reports, reports.activity
        self.received, self.count = self.activity.received, self.activity.count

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
        # The byte counts of the last attempt, which is the one that has filled the destinations.
        counts: list[ByteCounts] = []
        # The library's own messages are left out of the reports.
        name = _first_name(batch)
        activity = None if name is None or name.startswith(INTERNAL_PREFIX) else self.activity
        # A pull or a pin counts the read, and the time outside its batches' transfers, by itself.
        is_whole_call, copies = hold is None and (meter is None or meter.activity is None), 0

        def copy(plan: ReadPlan) -> set[int]:
            nonlocal counts, copies
            attempt = _attempt_at(plan, batch, op, partial(_progress, driver, meter, activity))
            attempt.old = driver.rules.has_chosen
            fault_point("read.attempt", attempt)
            batch.touched, counts = True, attempt.counts
            copies += 1
            is_retry = copies > 1 if meter is None else meter.begin(plan.nbytes)
            if activity is None:
                return self._copy(plan, attempt, meter)
            if is_retry:
                activity.retried()
            activity.routes.update([task.route for task in plan.tasks])
            try:
                activity.enter(driver, MOVING)
                return self._copy(plan, attempt, meter)
            finally:
                if is_whole_call:
                    activity.enter(driver, WAITING)
                else:
                    activity.leave(driver)

        def run() -> None:
            if activity is not None:
                activity.tensor = name or ""
                if is_whole_call:
                    activity.enter(driver, WAITING)
            try:
                with profiled("spaces.read"):
                    _await_users(batch, op)
                    driver.run(self.plans, batch.key, copy)
            except errors.SpacesError as error:
                self.activity.leave(driver, error)
                raise
            self.activity.leave(driver, (driver.rules.target, driver.rules.plan.run_id))

        def clean_up() -> None:
            self.activity.leave(driver)
            driver.pins.release()
            if batch.touched and not batch.new:
                targets.mark_written(batch.tensors)

        with Haste():
            with_cleanup(run, clean_up)
        driver.check_numbering()
        if meter is not None:
            filled: Counter[str] = Counter()
            for count in counts:
                filled[count.route] += count.filled
            meter.end(filled)
        return Outcome(driver.rules.target, driver.rules.plan.run_id)

    def driver(
        self,
        op: Operation,
        wanted: VersionConstraint,
        options: PlanOptions,
        goal: Goal = Goal.COPIED,
        hold: Pins | None = None,
    ) -> ReadDriver:
        rules = ReadRules(wanted, options, op.deadline, self._pin_seconds, self._members, goal)
        return ReadDriver(self._directory, self._locator, rules, op, hold)

    def _copy(self, plan: ReadPlan, attempt: ReadAttempt, meter: Meter | None) -> set[int]:
        """Move all the bytes once, and give the versions that they came from."""
        started, run_task = time.perf_counter(), partial(self._run_task, attempt)
        here = plan.interruptible or threading.current_thread() is not threading.main_thread()
        run = partial(
            self._workers.map, run_task, plan.tasks, plan.threads, attempt.abort, here=here
        )
        try:
            found = attempt.pipeline.run(run)
        except Exception:
            attempt.op.set_back()
            raise
        finally:
            if meter is not None:
                meter.busy_seconds += time.perf_counter() - started
            for route, rank, received, _ in attempt.counts:
                if received:
                    self.count(route, rank, received)
        return {version for version in found if version is not None}.union(plan.frozen)

    def _run_task(self, attempt: ReadAttempt, task: TransferTask) -> int | None:
        """Give the version of the task's live pieces, if it has any."""
        route, peer = task.route, task.route.peer
        try:
            state = task.transfer(attempt)
        except (errors.PieceGoneError, errors.PeerUnavailableError) as cause:
            if not isinstance(cause, errors.PieceGoneError) and attempt.op.remaining():
                route.failed()
            raise PeerFailedError(peer, cause, task.name) from None
        route.worked()
        self._directory.observe(peer, state)
        is_unseen_by_holder = not route.waits and peer.own is None
        if is_unseen_by_holder and not task.name.startswith(INTERNAL_PREFIX):
            self.reports.add(peer, task.nbytes)
        return state.version if task.live else None


def _first_name(batch: Batch) -> str | None:
    for view in batch.key[0]:
        for part in view.parts:
            return part.info.name
    return None


def _attempt_at(
    plan: ReadPlan, batch: Batch, op: Operation, progress: Callable[[ReadAttempt, int, int], None]
) -> ReadAttempt:
    pointers = list(map(torch.Tensor.data_ptr, batch.tensors))
    last_pointers, addresses = plan.targets
    if pointers != last_pointers:
        addresses = addresses_of(pointers)
        if len(plan.own_copies) and not batch.new:
            check_no_overlap(plan.own_copies, plan.records, batch.tensors, addresses)
        if plan.nbytes >= 2 * HUGE_PAGE and batch.differing is None:
            prepare_for_filling(batch.tensors)
        plan.targets = pointers, addresses
    attempt = ReadAttempt(op, batch, addresses, plan.records, plan.revision, plan.run_id, progress)
    attempt.versions.update(plan.frozen)
    return attempt


def _progress(
    driver: ReadDriver,
    meter: Meter | None,
    activity: Activity | None,
    attempt: ReadAttempt,
    nbytes: int,
    filled: int,
) -> None:
    attempt.op.progressed()
    if activity is not None:
        activity.moved(nbytes)
    if meter is not None:
        meter.moved(nbytes, filled)
    driver.guard.renew(attempt)
    # This comes last, as the user's function may take long.
    if meter is not None:
        meter.tell()

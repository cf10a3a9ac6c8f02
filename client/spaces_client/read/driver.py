"""Carries out the steps that a read's rules decide on, with real calls, waits and time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic

from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import Peer, PeerFailedError
from spaces_client.read.conflicts import StaleSnapshots, version_conflict, version_gone
from spaces_client.read.numbering import check_numbering
from spaces_client.read.old_snapshots import at_version
from spaces_client.read.pins import Pins
from spaces_client.read.plan_cache import PlanCache, PlanKey
from spaces_client.read.rules import ReadRules, Step
from spaces_client.read.schedule import ReadPlan
from spaces_core.errors import PeerUnavailableError, RacedError, WrongPeerError, read_inside_update
from spaces_core.faults import fault_point
from spaces_core.manifest import DROPPED
from spaces_core.threads.operation import Operation

# How long a rank that is behind is waited for before the plan looks for a replica that is not.
_CATCH_UP_SECONDS = 0.25


class ReadDriver:
    """Belongs to the reading thread. A read inside a hold is given that one's `pins`."""

    _stale: StaleSnapshots | None = None

    def __init__(
        self,
        directory: Directory,
        locator: Locator,
        rules: ReadRules,
        op: Operation,
        hold: Pins | None = None,
    ) -> None:
        self._directory, self._locator, self.rules, self._op = directory, locator, rules, op
        self.pins = Pins(directory, rules, op)
        # The pins that keep its version in place.
        self.guard = hold or self.pins

    def run(
        self, plans: PlanCache, key: PlanKey, copy: Callable[[ReadPlan], Collection[int]]
    ) -> None:
        """Return when the rules are done. `copy` gives the versions that its bytes came from."""
        rules, step = self.rules, Step.PLAN
        while step is not Step.DONE:
            try:
                if step is Step.PLAN:
                    plan = self._plan(plans, key)
                    step = rules.planned(plan, self._now())
                    self._check(plan)
                elif step is Step.COPY:
                    step = rules.copied(copy(rules.plan), self._now())
                elif step is Step.PIN:
                    step = rules.pinned(self.pins.place(), self._now())
                elif step is Step.CATCH_UP:
                    self._catch_up()
                    step = rules.waited(self._now())
                elif step is Step.REFRESH:
                    self._refresh(rules.suspect)
                    step = rules.refreshed(self._now())
                elif step is Step.FAIL_OVER:
                    self._fail_over()
                    step = Step.PLAN
                elif step is Step.GONE:
                    self._confirm_holders()
                    raise version_gone(rules)
                else:
                    raise version_conflict(rules, self._op.timeout)
            except (RacedError, PeerFailedError) as failure:
                self._op.check()
                self.guard.raise_if_broken()
                if self.guard is not self.pins and self.guard.ended_by(DROPPED):
                    step = Step.GONE
                elif self.pins.await_room() or isinstance(failure, RacedError):
                    step = rules.raced(self._now())
                else:
                    step = rules.failed(failure.peer, failure.cause, failure.name, self._now())

    def check_numbering(self) -> None:
        check_numbering(self.rules.plan, self.rules.target, self._directory, self._op)

    def _now(self) -> float:
        """For an event of the rules, which learn here that the deadline has moved."""
        self.rules.deadline = self._op.deadline
        return monotonic()

    def _plan(self, plans: PlanCache, key: PlanKey) -> ReadPlan:
        rules = self.rules
        plan = plans.get(key, rules.plan_options(self._directory.route_generation), self._op)
        if plan.frozen and rules.has_chosen and max(plan.frozen) > rules.target:
            rules.plan = plan
            return at_version(plan, rules.target, self._directory, self._op)
        return plan

    def _confirm_holders(self) -> None:
        """What is known of them may be that of a job that has since come back."""
        self._directory.refresh(holders := list(self.rules.plan.shares), self._op)
        for peer in holders:
            if peer.last_error is not None:
                raise PeerFailedError(peer, peer.last_error)

    def _check(self, plan: ReadPlan) -> None:
        for peer, (name, reason) in plan.stranded.items():
            raise PeerFailedError(peer, WrongPeerError(reason), name)
        me = self._directory.me
        if me in plan.live and me is not None and me.own is not None and me.own.updating_here():
            raise read_inside_update(me.rank)

    def _refresh(self, peer: Peer) -> None:
        if peer.last_error is not None or not self.rules.plan.is_outdated_on(peer, self._directory):
            self._directory.refresh([peer], self._op)

    def _catch_up(self) -> None:
        directory, rules = self._directory, self.rules
        for peer in rules.behind():
            if (state := peer.peek_state()) is not None:
                directory.observe(peer, state)
        if not (behind := rules.behind()):
            return
        self._stale = self._stale or StaleSnapshots()
        self._stale.check(rules, directory, self._op)
        # Every holder of the plan's names is watched: a replica may get there first.
        shardings = {holders.sharding for holders in rules.plan.holders.values()}
        ranks = {rank for sharding in shardings for rank in sharding.ranks}
        ranks -= {peer.rank for peer in rules.plan.live if peer.state.version >= rules.target}
        fault_point("read.behind")
        directory.wait_for(
            lambda: not rules.behind() or directory.revision != rules.plan.revision,
            self._op,
            _CATCH_UP_SECONDS,
            watching={*behind, *(peer for peer in directory.peers if peer.rank in ranks)},
        )

    def _fail_over(self) -> None:
        directory, peer = self._directory, self.rules.suspect
        directory.routes_changed()
        if peer.own is None and peer.last_error is None:
            directory.report(peer, PeerUnavailableError(self.rules.complaint))
        directory.refresh(directory.peers, self._op, RETRY_SECONDS)
        self._locator.raise_refusal()
        if self.rules.failed_before:
            directory.wait_for(lambda: False, self._op, RETRY_SECONDS)

"""Carries out the steps that a read's rules decide on, with real calls, waits and time."""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic

from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import Peer, PeerFailedError
from spaces_client.read import conflicts
from spaces_client.read.pins import Pins
from spaces_client.read.plan_cache import PlanCache, PlanKey
from spaces_client.read.rules import ReadRules, Step
from spaces_client.read.schedule import ReadPlan
from spaces_core.errors import (
    PeerUnavailableError,
    RacedError,
    SpacesError,
    WrongPeerError,
    read_inside_update,
)
from spaces_core.faults import fault_point
from spaces_core.manifest import DROPPED
from spaces_core.threads.operation import Operation
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest

# How long a read waits for a rank that is behind, before it looks for a replica that is not.
_CATCH_UP_SECONDS = 0.25


class ReadDriver:
    """Runs one read, on the reading thread. A read inside a Hold is given the Hold's pins."""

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
        # The pins that keep the read's version in place, which are the Hold's or else its own.
        self.guard = hold or self.pins
        self._stale_since: conflicts.StaleSince = {}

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
                    raise conflicts.version_gone(rules)
                else:
                    raise conflicts.version_conflict(rules, self._op.timeout)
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
        conflicts.check_numbering(self.rules, self._directory, self._op)

    def _now(self) -> float:
        """The time for an event of the rules. They also learn here if the deadline has moved."""
        self.rules.deadline = self._op.deadline
        return monotonic()

    def _plan(self, plans: PlanCache, key: PlanKey) -> ReadPlan:
        rules = self.rules
        plan = plans.get(key, rules.plan_options(self._directory.route_generation), self._op)
        if plan.frozen and rules.has_chosen and max(plan.frozen) > rules.target:
            rules.plan = plan
            return self._with_old_snapshots(plan, rules.target)
        return plan

    def _with_old_snapshots(self, plan: ReadPlan, version: int) -> ReadPlan:
        """Turn a plan to an older version, on those holders that still have a snapshot of it."""
        ahead = {peer for newer, peers in plan.frozen.items() if newer > version for peer in peers}
        peers = [
            peer for peer in ahead if any(old.version == version for old in peer.old_snapshots)
        ]
        found = {peer: peer.own.old_records(version).records for peer in peers if peer.own}
        remote = [peer for peer in peers if peer.own is None]
        request = pb.ManifestRequest(old_version=version)
        answers = self._directory.call_all(remote, "GetManifest", request, self._op)
        for peer, answer in answers.items():
            if isinstance(answer, SpacesError):
                raise PeerFailedError(peer, answer)
            found[peer] = decode_manifest(answer).records
        return plan.with_old_records(found) if found else plan

    def _confirm_holders(self) -> None:
        """Ask the holders afresh, as what is known of them may be from before a restart."""
        self._directory.refresh(self.rules.plan.shares, self._op)
        for peer in self.rules.plan.shares:
            if peer.last_error is not None:
                raise PeerFailedError(peer, peer.last_error)

    def _check(self, plan: ReadPlan) -> None:
        """Raise if the plan cannot be carried out."""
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
        behind = rules.behind()
        if not behind:
            return
        conflicts.check_stale_snapshots(rules, self._stale_since, directory, self._op)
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

"""Carries out the steps that a read's rules decide on, with real calls, waits and time."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic

from spaces_client.locate.directory import RETRY_SECONDS, Directory
from spaces_client.locate.locator import Locator
from spaces_client.locate.peer import Peer, PeerFailedError
from spaces_client.read.conflicts import version_conflict
from spaces_client.read.numbering import check_numbering
from spaces_client.read.plan_cache import PlanCache, PlanKey
from spaces_client.read.rules import ReadRules, Step
from spaces_client.read.schedule import ReadPlan
from spaces_client.runtime.operation import Operation
from spaces_core import limits
from spaces_core.errors import (
    PeerUnavailableError,
    RacedError,
    SpacesError,
    WrongPeerError,
    read_inside_update,
)
from spaces_core.faults import fault_point
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

# How long a rank that is behind is waited for before the plan looks for a replica that is not.
_CATCH_UP_SECONDS = 0.25
_RELEASE_SECONDS = 1.0

PinAnswers = dict[Peer, int | SpacesError]


class ReadDriver:
    """Belongs to the reading thread. Only `progress` is called from others."""

    def __init__(
        self, directory: Directory, locator: Locator, rules: ReadRules, op: Operation
    ) -> None:
        self._directory, self._locator, self.rules, self._op = directory, locator, rules, op
        self._lease = 0

    def run(
        self, plans: PlanCache, key: PlanKey, copy: Callable[[ReadPlan], Collection[int]]
    ) -> None:
        """Return when the rules are done. `copy` gives the versions that its bytes came from."""
        rules, step = self.rules, Step.PLAN
        while step is not Step.DONE:
            try:
                if step is Step.PLAN:
                    options = rules.plan_options(self._directory.route_generation)
                    step = rules.planned(plans.get(key, options, self._op), monotonic())
                    self._check(rules.plan)
                elif step is Step.COPY:
                    step = rules.copied(copy(rules.plan), monotonic())
                elif step is Step.PIN:
                    step = rules.pinned(self._pin(), monotonic())
                elif step is Step.CATCH_UP:
                    self._catch_up()
                    step = rules.waited(monotonic())
                elif step is Step.REFRESH:
                    self._refresh(rules.suspect)
                    step = rules.refreshed(monotonic())
                elif step is Step.FAIL_OVER:
                    self._fail_over()
                    step = Step.PLAN
                else:
                    raise version_conflict(rules, self._op.timeout)
            except RacedError:
                step = rules.raced(monotonic())
            except PeerFailedError as failure:
                self._op.check()
                step = rules.failed(failure.peer, failure.cause, failure.name, monotonic())

    def progress(self) -> None:
        if self.rules.pins:
            for peer in self.rules.progressed(monotonic()):
                self._send_pin(peer, {}, renew=True)

    def release(self) -> None:
        """Unpin, and wait a moment for that, as the process may be about to exit."""
        if not self.rules.pins:
            return
        answers: SimpleQueue[object] = SimpleQueue()
        awaited = 0
        for peer in self.rules.pins:
            if peer.own is not None:
                peer.own.unpin(self._lease)
                continue
            request = pb.UnpinRequest(lease=self._lease)
            peer.channel.send("Unpin", request, self.rules.lease_seconds, answers.put)
            awaited += peer.last_error is None
        self.rules.pins = {}
        deadline = monotonic() + _RELEASE_SECONDS
        with suppress(Empty):
            for _ in range(awaited):
                answers.get(timeout=max(0.0, deadline - monotonic()))

    def check_numbering(self) -> None:
        if self._directory.renumbered:
            holders = self.rules.plan.live.union(*self.rules.plan.frozen.values())
            check_numbering(holders, self.rules.target, self._directory, self._op)

    def _check(self, plan: ReadPlan) -> None:
        for peer, (name, reason) in plan.stranded.items():
            raise PeerFailedError(peer, WrongPeerError(reason), name)
        me = self._directory.me
        if me in plan.live and me is not None and me.own is not None and me.own.updating_here():
            raise read_inside_update(me.rank)

    def _refresh(self, peer: Peer) -> None:
        if peer.last_error is not None or not self.rules.plan.is_outdated_on(peer, self._directory):
            self._directory.refresh([peer], self._op)

    def _pin(self) -> PinAnswers:
        self._lease = self._lease or secrets.randbits(63) | 1
        peers = self.rules.start_pinning(monotonic())
        answers: PinAnswers = {}
        for peer in peers:
            self._send_pin(peer, answers, renew=False)
        self._directory.wait_for(lambda: len(answers) == len(peers), self._op)
        silence = PeerUnavailableError("it did not answer in time")
        return {peer: answers.get(peer, silence) for peer in peers}

    def _send_pin(self, peer: Peer, answers: PinAnswers, *, renew: bool) -> None:
        lease, version, seconds = self._lease, self.rules.target, self.rules.lease_seconds
        if peer.own is not None:
            answers[peer] = peer.own.pin(lease, version, seconds, renew)
            return

        def done(outcome: pb.PinReply | SpacesError) -> None:
            if isinstance(outcome, SpacesError):
                answers[peer] = outcome
            else:
                self._directory.observe(peer, decode_state(outcome.state))
                answers[peer] = outcome.version
            if not renew and peer not in self.rules.pins:
                # The read has ended, and its Unpin may have overtaken this call.
                peer.channel.send("Unpin", pb.UnpinRequest(lease=lease), seconds, lambda _: None)
            self._directory.wake()

        request = pb.PinRequest(lease=lease, version=version, seconds=seconds, renew=renew)
        peer.channel.send("Pin", request, limits.MAX_WAIT_SECONDS, done)

    def _catch_up(self) -> None:
        directory, rules = self._directory, self.rules
        for peer in rules.behind():
            if (state := peer.peek_state()) is not None:
                directory.observe(peer, state)
        if not (behind := rules.behind()):
            return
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

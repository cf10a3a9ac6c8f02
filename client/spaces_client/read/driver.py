"""Carries out the steps that a read's rules decide on, and says why a read has had to give up."""

from __future__ import annotations

from collections.abc import Callable, Collection
from time import monotonic

from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.peer import Peer, PeerFailedError
from spaces_client.directory.records import versions
from spaces_client.read.pins import Pins
from spaces_client.read.plan_cache import PlanCache, PlanKey
from spaces_client.read.rules import ReadRules, Step
from spaces_client.read.schedule import ReadPlan
from spaces_client.read.turns import Turn
from spaces_core import errors
from spaces_core.errors import RacedError, SpacesError, VersionConflictError
from spaces_core.faults import fault_point
from spaces_core.limits import STALL_SECONDS
from spaces_core.manifest import DROPPED
from spaces_core.numbering import ADVICE, why_parted
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate, list_ranks
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest

# How long a read waits for a rank that is behind, before it looks for a replica that is not.
_CATCH_UP_SECONDS = 0.25


class ReadDriver:
    """Runs one read, on the reading thread. A read inside a `VersionPin` is given its pins."""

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
        # The pins that keep the read's version in place, which are a `VersionPin`'s or its own.
        self.guard = hold or self.pins
        self._turn = Turn(directory, op)
        # For a holder and a version of its snapshot, since when it has had a newer version too.
        self._stale_since: dict[tuple[Peer, int], float] = {}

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
                    raise _version_gone(rules)
                else:
                    raise _version_conflict(rules, self._op.timeout)
            except (RacedError, PeerFailedError) as failure:
                self._op.check()
                self.guard.raise_if_broken()
                if self.guard is not self.pins and self.guard.ended_by(DROPPED):
                    step = Step.GONE
                elif self.pins.await_turn(self._turn):
                    rules.join(self._turn.take())
                    step = rules.raced(self._now())
                elif isinstance(failure, RacedError):
                    step = rules.raced(self._now())
                else:
                    step = rules.failed(failure.peer, failure.cause, failure.name, self._now())

    def check_numbering(self) -> None:
        """Raise if the version that was read means different steps on its holders."""
        plan, version, op = self.rules.plan, self.rules.target, self._op
        holders = plan.live.union(*plan.frozen.values())
        if len(holders) < 2 or not version:
            return
        # A snapshot's numbering comes with the manifest that lists it. A live piece's may be newer.
        stale = [peer for peer in plan.live if peer.newest_manifest > peer.state.manifest_version]
        if stale:
            self._directory.refresh(stale, op, op.stall_timeout)
        numberings = {peer.numbering for peer in holders}
        if len(numberings) == 1 or why_parted(numberings, version) is None:
            return
        # The cause may only be that one of the cached manifests is older than the others.
        self._directory.refresh(holders, op, op.stall_timeout)
        cause = why_parted([peer.numbering for peer in holders], version)
        if cause is not None:
            ranks = list_ranks(sorted(peer.rank for peer in holders))
            raise VersionConflictError(
                f"Version {version} does not mean one step on {ranks}. {cause}. {ADVICE}"
            )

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
        found = {peer: peer.own.old_records(version) for peer in peers if peer.own}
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
            raise PeerFailedError(peer, errors.WrongPeerError(reason), name)
        me = self._directory.me
        if me in plan.live and me is not None and me.own is not None and me.own.updating_here():
            raise errors.read_inside_update(me.rank)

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
        self._check_stale_snapshots()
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

    def _check_stale_snapshots(self) -> None:
        """Raise if a snapshot stays behind its own holder's other pieces, which no wait cures."""
        directory, plan, now = self._directory, self.rules.plan, monotonic()
        newest = {peer: peer.state.version for peer in plan.live}
        for version, peers in sorted(plan.frozen.items(), reverse=True):
            for peer in peers:
                if newest.setdefault(peer, version) <= version or version < self.rules.floor:
                    continue
                # The holder may be between its step and its next snapshot.
                if now - self._stale_since.setdefault((peer, version), now) < STALL_SECONDS:
                    continue
                answers = directory.call_all([peer], "GetMetrics", pb.MetricsRequest(), self._op)
                # A rank that does not answer may well be taking that snapshot.
                if isinstance(answers[peer], pb.Metrics) and not answers[peer].snapshotting:
                    raise self._left_behind(peer, version, newest[peer])
                self._stale_since[peer, version] = now

    def _left_behind(self, peer: Peer, old: int, new: int) -> SpacesError:
        names: dict[bool, list[str]] = {True: [], False: []}
        for name, holders in self.rules.plan.holders.items():
            own = [replica for replica in holders.sharding.replicas if replica.rank == peer.rank]
            if own:
                names[versions(holders, own, self._directory) == {old}].append(repr(name))
        return VersionConflictError(
            f"On rank {peer.rank}, the snapshot of {abbreviate(names[True])} has version {old}, "
            f"but {abbreviate(names[False])} has {new}, and one read gives one version. Read "
            "them separately, or have the trainer put them into one snapshot."
        )

    def _fail_over(self) -> None:
        directory, peer = self._directory, self.rules.suspect
        directory.routes_changed()
        if peer.own is None and peer.last_error is None:
            directory.report(peer, errors.PeerUnavailableError(self.rules.complaint))
        directory.refresh(directory.peers, self._op, RETRY_SECONDS)
        self._locator.raise_refusal()
        if self.rules.failed_before:
            directory.wait_for(lambda: False, self._op, RETRY_SECONDS)


def _version_gone(rules: ReadRules) -> SpacesError:
    """The error of a read whose one version has been replaced or skipped."""
    plan = rules.plan
    advice = "It was skipped, had other shapes, or is past what snapshot(keep=) keeps."
    if plan.live:
        advice = "Live tensors have only their newest version, and snapshot(keep=) keeps more."
    return errors.VersionGoneError(
        f"Version {rules.wanted.least} of {next(iter(plan.holders))!r} is not to be had: its "
        f"holders are past it. {advice}"
    )


def _version_conflict(rules: ReadRules, timeout: float) -> SpacesError:
    """The error of a read whose time ran out."""
    plan = rules.plan
    name = next(iter(plan.holders))
    for peer in rules.behind():
        if peer.last_error is not None:
            return peer.unavailable(peer.last_error, f"It holds part of {name!r}.")
    found: dict[str, list[int]] = {}
    for peer in sorted(plan.live, key=lambda peer: peer.rank):
        state = f"version {peer.state.version}"
        if peer.state.writing:
            state += ", inside an update() that has not ended or that raised"
        found.setdefault(state, []).append(peer.rank)
    for version, peers in plan.frozen.items():
        found[f"a snapshot of version {version}"] = sorted(peer.rank for peer in peers)
    states = "; ".join(f"{list_ranks(ranks)}: {state}" for state, ranks in found.items())
    all_alike = rules.target == rules.floor and len(found) == 1
    if all_alike and (rules.wanted.exact or not rules.pinning):
        return VersionConflictError(
            f"{name!r} did not reach version {rules.floor} within {timeout:g} s ({states}). Check "
            "that the trainer publishes versions, with update(), track() or snapshot(), or allow "
            "a longer timeout."
        )
    others = " and the rest of the batch" if len(plan.holders) > 1 else ""
    raised = any(peer.state.writing or peer.numbering.failures for peer in plan.live)
    advice = f" {ADVICE}" if raised else ""
    if any(peer.state.writing for peer in plan.live):
        advice += (
            " A rank also stays inside an update after a load that raised, or while one of a "
            "model's optimizers has gradients and does not step. `with space.update():` ends that."
        )
    return VersionConflictError(
        f"The holders of {name!r}{others} did not meet at version {rules.target} within "
        f"{timeout:g} s ({states}). Every rank must make the same updates, and ranks on separate "
        f"schedules belong in separate spaces.{advice}"
    )

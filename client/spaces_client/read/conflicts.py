"""Finds out when a read's holders cannot agree on a version, and words the errors for that."""

from __future__ import annotations

import time

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.directory.records import versions
from spaces_client.read.rules import ReadRules
from spaces_core.errors import SpacesError, VersionConflictError, VersionGoneError
from spaces_core.limits import STALL_SECONDS
from spaces_core.numbering import ADVICE, why_parted
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate, list_ranks
from spaces_protos import spaces_pb2 as pb

# For a holder and a version of its snapshot, since when the holder has had a newer version too.
StaleSince = dict[tuple[Peer, int], float]


def check_numbering(rules: ReadRules, directory: Directory, op: Operation) -> None:
    """Raise if the version that was read means different steps on the ranks that it came from."""
    plan, version = rules.plan, rules.target
    holders = plan.live.union(*plan.frozen.values())
    if len(holders) < 2 or not version:
        return
    # A snapshot's numbering comes with the manifest that lists it. A live piece's may be newer.
    stale = [peer for peer in plan.live if peer.newest_manifest > peer.state.manifest_version]
    if stale:
        directory.refresh(stale, op, op.stall_timeout)
    numberings = {peer.numbering for peer in holders}
    if len(numberings) == 1 or why_parted(numberings, version) is None:
        return
    # The cause may only be that one of the cached manifests is older than the others.
    directory.refresh(holders, op, op.stall_timeout)
    cause = why_parted([peer.numbering for peer in holders], version)
    if cause is not None:
        ranks = list_ranks(sorted(peer.rank for peer in holders))
        raise VersionConflictError(
            f"Version {version} does not mean one step on {ranks}. {cause}. {ADVICE}"
        )


def check_stale_snapshots(
    rules: ReadRules, since: StaleSince, directory: Directory, op: Operation
) -> None:
    """Raise if a snapshot stays behind its own holder's other pieces, which no wait can cure."""
    plan, now = rules.plan, time.monotonic()
    newest = {peer: peer.state.version for peer in plan.live}
    for version, peers in sorted(plan.frozen.items(), reverse=True):
        for peer in peers:
            if newest.setdefault(peer, version) <= version or version < rules.floor:
                continue
            # The holder may be between its step and its next snapshot.
            if now - since.setdefault((peer, version), now) < STALL_SECONDS:
                continue
            if not _is_snapshotting(peer, directory, op):
                raise _left_behind(rules, peer, version, newest[peer], directory)
            since[peer, version] = now


def _is_snapshotting(peer: Peer, directory: Directory, op: Operation) -> bool:
    """Whether a rank is taking a snapshot. One that does not answer may well be."""
    (answer,) = directory.call_all([peer], "GetMetrics", pb.MetricsRequest(), op).values()
    return isinstance(answer, SpacesError) or answer.snapshotting


def _left_behind(
    rules: ReadRules, peer: Peer, old: int, new: int, directory: Directory
) -> SpacesError:
    names: dict[bool, list[str]] = {True: [], False: []}
    for name, holders in rules.plan.holders.items():
        own = [replica for replica in holders.sharding.replicas if replica.rank == peer.rank]
        if own:
            names[versions(holders, own, directory) == {old}].append(repr(name))
    return VersionConflictError(
        f"On rank {peer.rank}, the snapshot of {abbreviate(names[True])} has version {old}, but "
        f"{abbreviate(names[False])} has {new}, and one read gives one version. Read them "
        "separately, or have the trainer put them into one snapshot."
    )


def version_gone(rules: ReadRules) -> SpacesError:
    """The error of a read whose one version has been replaced or skipped."""
    plan = rules.plan
    advice = "It was skipped, had other shapes, or is past what snapshot(keep=) keeps."
    if plan.live:
        advice = "Live tensors have only their newest version, and snapshot(keep=) keeps more."
    return VersionGoneError(
        f"Version {rules.wanted.least} of {next(iter(plan.holders))!r} is not to be had: its "
        f"holders are past it. {advice}"
    )


def version_conflict(rules: ReadRules, timeout: float) -> SpacesError:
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

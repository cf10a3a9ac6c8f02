"""What a read says when its holders do not agree on a version."""

from __future__ import annotations

from spaces_client.read.rules import ReadRules
from spaces_core.errors import SpacesError, VersionConflictError
from spaces_core.manifest import NUMBERING_ADVICE
from spaces_core.wording import list_ranks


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
    if rules.target == rules.floor and len(found) == 1 and not rules.pinning:
        return VersionConflictError(
            f"{name!r} did not reach version {rules.floor} within {timeout:g} s ({states}). Check "
            "that the trainer publishes versions, with update(), track() or snapshot(), or allow "
            "a longer timeout."
        )
    others = " and the rest of the batch" if len(plan.holders) > 1 else ""
    raised = any(peer.state.writing or peer.numbering.unsure_since for peer in plan.live)
    advice = f" {NUMBERING_ADVICE}" if raised else ""
    return VersionConflictError(
        f"The holders of {name!r}{others} did not meet at version {rules.target} within "
        f"{timeout:g} s ({states}). Every rank must make the same updates, and ranks on separate "
        f"schedules belong in separate spaces.{advice}"
    )

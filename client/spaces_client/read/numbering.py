"""Refuses a read whose one version number means different steps on the ranks that it has used."""

from __future__ import annotations

from spaces_client.directory.directory import Directory
from spaces_client.read.schedule import ReadPlan
from spaces_core.errors import VersionConflictError
from spaces_core.numbering import ADVICE, why_parted
from spaces_core.threads.operation import Operation
from spaces_core.wording import list_ranks


def check_numbering(plan: ReadPlan, version: int, directory: Directory, op: Operation) -> None:
    holders = plan.live.union(*plan.frozen.values())
    if len(holders) < 2 or not version:
        return
    # A snapshot's numbering comes with the manifest that lists it. A live piece's may be newer.
    if stale := [peer for peer in plan.live if peer.newest_manifest > peer.state.manifest_version]:
        directory.refresh(stale, op, op.stall_timeout)
    numberings = {peer.numbering for peer in holders}
    if len(numberings) == 1 or why_parted(numberings, version) is None:
        return
    # One of the manifests may only be older than the others.
    directory.refresh(holders, op, op.stall_timeout)
    if (cause := why_parted([peer.numbering for peer in holders], version)) is not None:
        ranks = list_ranks(sorted(peer.rank for peer in holders))
        raise VersionConflictError(
            f"Version {version} does not mean one step on {ranks}. {cause}. {ADVICE}"
        )

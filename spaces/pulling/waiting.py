"""Which versions a call asks for, and a wait for one that moves no tensor."""

from __future__ import annotations

from spaces.pulling.report import PullReport
from spaces_client.client import Client
from spaces_client.directory.coverage import holes_in
from spaces_client.directory.directory import Directory
from spaces_client.read.engine import Outcome
from spaces_client.read.rules import VersionConstraint
from spaces_core.arguments import integer
from spaces_core.errors import ArgumentError, SettingError
from spaces_core.limits import check_version
from spaces_core.threads.operation import Operation

# Even the shortest wait gives the ranks this long to answer once.
_LOOK_SECONDS = 0.25


def wanted_versions(
    min_version: int | None = None, version: int | None = None, newer_than: PullReport | None = None
) -> VersionConstraint:
    if newer_than is not None and not isinstance(newer_than, PullReport):
        raise ArgumentError(
            f"`newer_than` must be the report of a pull, not {type(newer_than).__name__}. A number "
            "alone does not say which run of the trainer it is from."
        )
    if version is None:
        after = {} if newer_than is None else {newer_than.run_id: newer_than.version + 1}
        return VersionConstraint(max(0, integer(min_version or 0, "min_version")), after=after)
    if min_version is not None:
        raise SettingError("`version` names one version. Pass no `min_version`.")
    return VersionConstraint(check_version(version), exact=True)


def await_version(
    client: Client, prefix: str, wanted: VersionConstraint, known_run: str | None, op: Operation
) -> Outcome | None:
    """Any version will do in a run that has replaced `known_run`."""
    directory = client.directory
    directory.refresh(
        directory.peers, op if op.timeout > _LOOK_SECONDS else client.begin(_LOOK_SECONDS)
    )
    while True:
        count, peers, run_id = directory.event_count, directory.peers, directory.roster.id
        client.locator.raise_refusal()
        found = (directory.newest_under(peer, prefix) for peer in peers if peer.last_error is None)
        version = min((one for one in found if one is not None), default=-1)
        floor = (
            wanted.floor_in(run_id) if known_run in (None, run_id) else wanted.after.get(run_id, 0)
        )
        if version >= floor and _is_whole(directory, prefix):
            return Outcome(version, run_id)
        if not directory.wait_for(lambda: directory.event_count != count, op, watching=peers):  # noqa: B023
            return None
        if not op.remaining():
            return None


def _is_whole(directory: Directory, prefix: str) -> bool:
    """Whether the ranks that answer hold all of each tensor that they have named."""
    live = {peer.rank for peer in directory.peers if peer.last_error is None}
    names = (name for name in directory.names() if name.startswith(prefix))
    return not any(
        holes_in(shape, [[r.geometry.box for r in sharding.replicas if r.rank in live]])
        for sharding in {directory.holders(name).sharding for name in names}
        for shape, _ in sharding.claims
    )

"""Which versions a call asks for, and `Reader.wait`, which waits for one and moves no tensor."""

from __future__ import annotations

from functools import partial

from spaces.pulling.report import PullReport
from spaces_client.client import Client, Outcome, VersionConstraint
from spaces_client.lookup import Selection
from spaces_core.arguments import integer
from spaces_core.errors import ArgumentError, SettingError
from spaces_core.limits import check_version
from spaces_core.threads.operation import Operation

# Even the shortest wait gives the ranks this long to answer once.
_LOOK_SECONDS = 0.25


def wanted_versions(
    min_version: int | None = None,
    version: int | None = None,
    newer_than: PullReport | None = None,
) -> VersionConstraint:
    """Check the version arguments of a public call, and combine them."""
    if newer_than is not None and not isinstance(newer_than, PullReport):
        raise ArgumentError(
            f"`newer_than` must be the report of a pull, not {type(newer_than).__name__}. Only a "
            "report says which version of which run the target holds. To wait for a version after "
            "a number or a pin, pass `min_version`."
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
    """Wait until all tensors under `prefix` are whole at a wanted version. None at the timeout.

    In a run that has replaced `known_run`, the trainer counts anew, so `wanted.least` is ignored.
    """
    directory = client.directory
    first_look = op if op.timeout > _LOOK_SECONDS else client.begin(_LOOK_SECONDS)
    directory.refresh(directory.peers, first_look)
    selection = Selection(directory, partial(directory.known_names, prefix))
    while True:
        events, peers, run_id = directory.event_count, directory.peers, directory.roster.id
        client.locator.raise_refusal()
        live = [peer for peer in peers if peer.last_error is None]
        version = min(selection.newest(live).values(), default=-1)
        has_restarted = known_run not in (None, run_id)
        floor = wanted.after.get(run_id, 0) if has_restarted else wanted.floor_in(run_id)
        if version >= floor and selection.are_whole_on({peer.rank for peer in live}):
            return Outcome(version, run_id)
        has_news = directory.wait_for(lambda: directory.event_count != events, op, watching=peers)  # noqa: B023
        if not has_news or not op.remaining():
            return None

"""Asks all ranks for their metrics and for their readers' reports. It needs no torch."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import asdict
from typing import Any, NamedTuple

from spaces.monitoring.readers import ReaderStatus, is_sound, status_of
from spaces_client.lookup import Directory, versions
from spaces_core.errors import SpacesError
from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.operation import Lifetime, Operation
from spaces_protos import spaces_pb2 as pb

# For each rank, its metrics, or else the error that came in their place.
Ranks = dict[int, dict[str, Any]]
_METRICS = {
    *("version", "old_snapshots", "readers", "bytes_served"),
    *("pins", "updates_held", "seconds_held", "holds_broken"),
}


class Overview(NamedTuple):
    space: str
    run_id: str
    ranks: Ranks
    # By their names, in order.
    readers: dict[str, ReaderStatus]

    def readers_as_dicts(self) -> dict[str, dict[str, Any]]:
        found = {name: asdict(status) for name, status in self.readers.items()}
        for name, status in self.readers.items():
            found[name]["relay"] = status.relay and status.relay.address
            found[name]["causes"] = [cause._asdict() for cause in status.causes]
        return found


def survey(directory: Directory) -> Overview:
    """A rank that does not answer is listed with an error, and its readers may be missing."""
    roster, peers, request = directory.roster, directory.peers, pb.MetricsRequest(with_reports=True)
    ranks: Ranks = {}
    reports: list[pb.ReaderReport] = []
    op = Operation(Lifetime(), STALL_SECONDS)
    for peer, answer in directory.call_all(peers, "GetMetrics", request, op).items():
        if isinstance(answer, SpacesError):
            # A refresh also finds a job that has restarted.
            directory.refresh([peer], op)
            ranks[peer.rank] = {"error": str(answer)}
        elif {*answer.numbers} >= _METRICS and all(map(math.isfinite, answer.numbers.values())):
            ranks[peer.rank] = _rank_of(answer)
            reports += filter(is_sound, answer.reports)
        else:
            ranks[peer.rank] = {"error": "its metrics are malformed"}
    if reports:
        answering = [peer for peer in peers if "error" not in ranks[peer.rank]]
        directory.refresh(answering, Operation(Lifetime(), STALL_SECONDS))
    named = _by_name(reports)
    newest = {name: _newest_version(directory, name) for name in {one.tensor for one in reports}}
    relays = {report.relay.address: name for name, report in named.items()}
    readers = {
        name: status_of(report, roster.id, newest[report.tensor], relays)
        for name, report in named.items()
    }
    return Overview(roster.name, roster.id, ranks, readers)


def _rank_of(answer: pb.Metrics) -> dict[str, Any]:
    readers = {name: {"bytes": nbytes} for name, nbytes in sorted(answer.readers.items())}
    numbers = {k: v if k == "seconds_held" else int(v) for k, v in answer.numbers.items()}
    return numbers | {"by_reader": readers, "pinned_by": list(answer.pinned_by)}


def _by_name(reports: list[pb.ReaderReport]) -> dict[str, pb.ReaderReport]:
    """A reader may have reported to two ranks, and a process may have several readers."""
    latest = {report.id: report for report in sorted(reports, key=lambda report: -report.age)}

    def oldest_first(report: pb.ReaderReport) -> tuple[str, float]:
        return report.name, -(sum(report.total.seconds.values()) + report.age)

    named, seen = {}, Counter[str]()
    for report in sorted(latest.values(), key=oldest_first):
        seen[report.name] += 1
        number = seen[report.name]
        named[report.name if number == 1 else f"{report.name}#{number}"] = report
    return named


def _newest_version(directory: Directory, name: str) -> int | None:
    """A snapshot's version counts, and not its rank's, which goes on rising between snapshots."""
    holders = directory.holders(name)
    return max(versions(holders, holders.sharding.replicas, directory), default=None)

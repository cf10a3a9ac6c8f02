"""What a reader's report means: its lag, where its time goes, and why it is slow. It has no I/O."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spaces_core.limits import REPORT_SECONDS
from spaces_core.manifest import Relay
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode

PHASES = "moving", "waiting", "computing", "elsewhere"
_SILENT_SECONDS = 1.5 * REPORT_SECONDS
_LONGEST_SECONDS = 1e10
# A reader that keeps up is one version behind for as long as each pull takes.
_BEHIND = 2
# Less computing than this for each read is not worth a user's attention.
_NOTABLE_SECONDS = 0.1
RELAY_FIX = (
    "Check that the relay runs, that no firewall blocks its port, and that its SPACES_HOST or "
    "SPACES_ADVERTISE is an address that other readers can reach."
)


class Cause(NamedTuple):
    """`reason` is a clause about a reader, and `fix` is a sentence for the user."""

    reason: str
    fix: str


@dataclass(frozen=True)
class ReaderStatus:
    routes: list[str]
    # The relay that it follows, by name if that is known, and else by address.
    follows: str | None
    # The version of its last read, and how far the newest version is ahead of that one. The lag is
    # None if the version is of an `old_run`, or if the tensors are gone.
    version: int | None
    lag: int | None
    old_run: bool
    # These count from its first call.
    reads: int
    failures: int
    retries: int
    bytes_by_route: dict[str, int]
    seconds: dict[str, float]
    # These cover its last read or two, and the time since. The speed is in bytes a second.
    shares: dict[str, float]
    speed: float | None
    # The seconds since it last reported.
    age: float
    relay: Relay | None
    causes: list[Cause] = field(default_factory=list)


def is_sound(report: pb.ReaderReport) -> bool:
    times = report.age, *report.total.seconds.values(), *report.recent.seconds.values()
    return all(seconds == 0 or 1e-12 < seconds < _LONGEST_SECONDS for seconds in times)


def status_of(
    report: pb.ReaderReport, run_id: str, newest: int | None, relays: Mapping[str, str]
) -> ReaderStatus:
    """`newest` is the newest version of what it reads. `relays` has names by address."""
    total, recent = report.total, report.recent
    version = report.version if report.HasField("version") else None
    old_run = version is not None and report.run_id != run_id
    lag = None if version is None or newest is None or old_run else max(0, newest - version)
    # A reader reports each change of phase, so it has stayed in this one since.
    spent = {p: recent.seconds.get(p, 0.0) + report.age * (p == report.phase) for p in PHASES}
    served_by = [source.address for source in report.sources if not source.problem]
    moving = recent.seconds.get("moving")
    status = ReaderStatus(
        routes=list(report.routes),
        follows=relays.get(served_by[-1], served_by[-1]) if served_by else None,
        version=version,
        lag=lag,
        old_run=old_run,
        reads=total.reads,
        failures=total.failures,
        retries=total.retries,
        bytes_by_route=dict(sorted(total.bytes_by_route.items())),
        seconds={phase: total.seconds.get(phase, 0.0) for phase in PHASES},
        shares={phase: seconds / (sum(spent.values()) or 1) for phase, seconds in spent.items()},
        speed=recent.moved_bytes / moving if moving else None,
        age=report.age,
        relay=decode(Relay, report.relay) if report.HasField("relay") else None,
    )
    status.causes.extend(_faults(report, status, relays))
    if report.age <= _SILENT_SECONDS:
        status.causes.extend(_delays(report, status, spent))
    return status


def _faults(
    report: pb.ReaderReport, status: ReaderStatus, relays: Mapping[str, str]
) -> Iterator[Cause]:
    if report.age > _SILENT_SECONDS:
        fix = "Check that its process runs, and can reach the ranks."
        yield Cause(f"it has not reported for {report.age:.0f} s", fix)
    if report.error:
        yield Cause(f"its last read failed with {report.error}", "See its log for the whole error.")
    if status.old_run:
        yield Cause("its version is from before the job restarted", "Have it pull again.")
    for source in report.sources:
        if source.problem:
            relay = relays.get(source.address, "")
            where = f"{relay} at {source.address}" if relay else f"at {source.address}"
            yield Cause(f"it has given up on the relay {where}: {source.problem}", RELAY_FIX)


def _delays(
    report: pb.ReaderReport, status: ReaderStatus, spent: Mapping[str, float]
) -> Iterator[Cause]:
    recent, shares = report.recent, status.shares
    reads, is_behind = max(1, recent.reads), (status.lag or 0) >= _BEHIND
    if spent["computing"] > max(spent["moving"], reads * _NOTABLE_SECONDS):
        yield Cause(
            f"it has spent {spent['computing']:.1f} s computing, mostly in {report.computing_in}, "
            f"and {spent['moving']:.1f} s moving bytes",
            "Speed that code up, or have the trainer publish its result.",
        )
    if report.detour:
        yield Cause(report.detour, report.detour_fix)
    # A read may well lose a race before it pins, or try a dead rank twice before it fails over.
    if recent.retries > 2 * reads:
        yield Cause(
            f"it has started {recent.retries} recent transfers again, after updates or failures",
            "Check the ranks' logs, and have the trainer publish with snapshot(keep=2).",
        )
    if is_behind and shares["moving"] > 0.5 and not report.detour:
        source = f"the relay {status.follows}" if status.follows else "the ranks"
        yield Cause(
            f"it is behind, and spends {shares['moving']:.0%} of its time on bytes from {source}",
            "Move fewer bytes, with the dtype= or delta= of snapshot(), or check the network.",
        )
    if is_behind and shares["elsewhere"] > 0.5:
        yield Cause(
            f"it is behind, and spends {shares['elsewhere']:.0%} of its time outside the library",
            "If it should keep up, find out what its own loop does between two reads.",
        )

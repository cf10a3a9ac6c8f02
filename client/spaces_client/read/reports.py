"""Tells the ranks, for their metrics, what this reader does.

A call costs a rank some of its GIL, so no read makes one. A thread looks at the reader's counters
once a second. It tells each holder of the bytes that were copied without it, and sends the reader's
report to one rank only. A report has totals, so a lost one is made up for by the next.
"""

from __future__ import annotations

import secrets
import threading
import time
from collections import Counter
from contextlib import suppress

from spaces_client.directory.bootstrap import BootstrapAddress
from spaces_client.directory.channel import RankChannel
from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.read.activity import ELSEWHERE, Activity, Totals
from spaces_client.routes.base import Route
from spaces_client.routes.relay.node import RelayNode
from spaces_client.routes.router import Router
from spaces_core.errors import SpacesError
from spaces_core.limits import REPORT_SECONDS
from spaces_core.net.network import process_name
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb

_PERIOD_SECONDS = 1.0
_CALL_SECONDS = 0.5
# These keep a report within limits.MAX_REPORT_BYTES.
_TEXT_BYTES, _NAME_BYTES = 250, 1000


class Reports:
    """Its thread runs from the reader's first call until `close`.

    The lock guards the unsent bytes. Whoever sends holds `_sending`, which guards the rest.
    """

    def __init__(
        self,
        directory: Directory,
        router: Router,
        bootstrap: BootstrapAddress | None,
        relay: RelayNode | None,
    ) -> None:
        self._directory, self._router = directory, router
        self._bootstrap, self._relay = bootstrap, relay
        self._lock, self._sending, self._wakeups = threading.Lock(), threading.Lock(), Wakeups()
        self._unsent: Counter[Peer] = Counter()
        self._closed = False
        self.activity = Activity()
        self.activity.on_first_call = lambda: start_thread_soon(self._run, "spaces-report")
        self._id = secrets.randbits(64)
        # The totals as they were seen after each of the last two reads. What is `recent` counts
        # from the older one, and so includes a whole read, however rare reads are.
        self._marks = (self.activity.totals(),) * 2
        self._routes: set[Route] = set()
        # What the last report showed, when the next is due at the latest, and who has taken one.
        self._shown: object = None
        self._due = 0.0
        self._taker: RankChannel | None = None

    def add(self, peer: Peer, nbytes: int) -> None:
        """Note bytes that this reader has copied from a holder that has not seen it."""
        with self._lock:
            self._unsent[peer] += nbytes

    def close(self) -> None:
        self._closed, self.activity.on_first_call = True, None
        self._wakeups.notify()
        if self._sending.acquire(timeout=_CALL_SECONDS):
            self._sending.release()
            self._send_copied_bytes()
            taker, self._taker = self._taker, None
            if taker is not None:
                _call(taker, pb.MetricsRequest(report=pb.ReaderReport(id=self._id, closed=True)))

    def _run(self) -> None:
        while not self._wakeups.wait_until(lambda: self._closed, _PERIOD_SECONDS):
            with self._sending:
                if not self._closed:
                    self._send_copied_bytes()
                    self._report_if_due()

    def _send_copied_bytes(self) -> None:
        with self._lock:
            unsent, self._unsent = self._unsent, Counter()
        for peer, nbytes in unsent.items():
            _call(peer.channel, pb.MetricsRequest(reader=process_name(), copied_bytes=nbytes))

    def _report_if_due(self) -> None:
        totals, now = self.activity.totals(), time.monotonic()
        if totals.reads > self._marks[1].reads:
            self._marks = self._marks[1], totals
        shown = totals._replace(seconds=Counter()), self.activity.phase
        has_news = shown != self._shown
        if has_news or now >= self._due:
            self._shown, self._due = shown, now + REPORT_SECONDS
            is_idle = not has_news and self.activity.phase == ELSEWHERE
            self._deliver(self._report(totals), is_idle=is_idle)

    def _deliver(self, report: pb.ReaderReport, *, is_idle: bool) -> None:
        """Readers choose their ranks at random, which spreads the load.

        An idle reader must not use up one of the rank's connections just for its reports.
        """
        me, peers = self._directory.me, self._directory.peers
        if me is not None and me.own is not None:
            return me.own.usage.take_report(report)
        answering = [peer for peer in peers if peer.last_error is None] or peers
        # A reader that is idle has not noticed a restart, but the new job should know of it.
        for channel in (answering[self._id % len(answering)].channel, self._bootstrap):
            if channel is None or self._closed:
                break
            if _call(channel, pb.MetricsRequest(report=report), briefly=is_idle):
                self._taker = channel
                break
        return None

    def _report(self, totals: Totals) -> pb.ReaderReport:
        activity, recent = self.activity, totals.since(self._marks[0])
        used, activity.routes = activity.routes, set()
        self._routes = used or self._routes
        routes = list(self._routes)
        version, run_id = activity.holds or (None, "")
        places = (phase.place for phase, _ in recent.seconds.most_common() if phase.place)
        names = [name for name, _ in recent.bytes_by_route.most_common()]
        report = pb.ReaderReport(
            id=self._id,
            name=_short(process_name()),
            version=version,
            run_id=_short(run_id),
            tensor=activity.tensor if len(activity.tensor.encode()) <= _NAME_BYTES else "",
            phase=activity.phase.kind,
            total=_encode(totals),
            recent=_encode(recent),
            routes=names or sorted({route.name for route in routes}),
            computing_in=_short(next(places, activity.phase.place)),
            error=_short(activity.error),
        )
        detours = sorted(filter(None, map(self._router.why_not_faster, routes)))
        if detours:
            report.detour, report.detour_fix = map(_short, detours[0])
        if self._relay is not None:
            report.relay.CopyFrom(pb.Relay(**self._relay.relay._asdict()))
            for address, problem in self._relay.sources(recent.seconds.total()).items():
                report.sources.add(address=_short(address), problem=_short(problem))
        return report


def _call(channel: RankChannel, request: pb.MetricsRequest, *, briefly: bool = False) -> bool:
    call = channel.call_briefly if briefly else channel.call
    with suppress(SpacesError):
        call("GetMetrics", request, _CALL_SECONDS)
        return True
    return False


def _encode(totals: Totals) -> pb.ReaderWork:
    seconds: Counter[str] = Counter()
    for phase, spent in totals.seconds.items():
        seconds[phase.kind] += spent
    return pb.ReaderWork(**totals._replace(seconds=seconds)._asdict())  # type: ignore[arg-type]


def _short(text: str) -> str:
    data = text.encode(errors="replace")
    return data[:_TEXT_BYTES].decode(errors="ignore") + "..." * (len(data) > _TEXT_BYTES)

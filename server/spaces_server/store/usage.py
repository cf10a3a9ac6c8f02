"""Who has been reading from a rank, how many bytes each has taken, and what each has reported."""

from __future__ import annotations

import threading
import time

from spaces_core import limits
from spaces_protos import spaces_pb2 as pb

# A reader counts as present for this long after it was last heard of.
_RECENT_SECONDS = 10.0
# A report outlives two repeats that are lost.
_REPORT_KEPT_SECONDS = 3.5 * limits.REPORT_SECONDS
_MAX_NAME = 100
UNNAMED = "a reader that gives no name"


def reader_name(given: object) -> str:
    """Make a name that a peer has sent fit for logs: short, printable and not empty."""
    text = given[:_MAX_NAME] if isinstance(given, str) else ""
    return "".join(filter(str.isprintable, text)) or UNNAMED


class Usage:
    """The lock guards the bytes, the readers and the reports."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each reader's bytes, and when it was last heard from. The longest silent one comes first.
        self._readers: dict[str, tuple[int, float]] = {}
        # Each reader's last report by its id, and when it came. The oldest comes first.
        self._reports: dict[int, tuple[bytes, float]] = {}
        self.bytes_served = 0
        self.snapshotting = False

    def served(self, reader: str, nbytes: int) -> None:
        with self._lock:
            self.bytes_served += nbytes
            before, _ = self._readers.pop(reader, (0, 0))
            self._readers[reader] = before + nbytes, time.monotonic()
            if len(self._readers) > limits.MAX_CONNECTIONS:
                del self._readers[next(iter(self._readers))]

    def readers(self) -> dict[str, int]:
        """The bytes of each reader that is present. Readers report some, so they are capped."""
        since = time.monotonic() - _RECENT_SECONDS
        with self._lock:
            readers = list(self._readers.items())
        return {name: min(nbytes, 2**64 - 1) for name, (nbytes, seen) in readers if seen > since}

    def take_report(self, report: pb.ReaderReport) -> None:
        # A message would keep the whole request alive that it came in.
        data, now = report.SerializeToString(), time.monotonic()
        limits.check_amount(len(data), limits.MAX_REPORT_BYTES, "A reader's report", "bytes")
        with self._lock:
            self._reports.pop(report.id, None)
            if not report.closed:
                self._reports[report.id] = data, now
            self._forget_old_reports(now)

    def reports(self) -> list[pb.ReaderReport]:
        with self._lock:
            now = time.monotonic()
            self._forget_old_reports(now)
            kept = list(self._reports.values())
        reports = [pb.ReaderReport.FromString(data) for data, _ in kept]
        for report, (_, came) in zip(reports, kept):
            report.name, report.age = reader_name(report.name), now - came
        return reports

    def _forget_old_reports(self, now: float) -> None:
        while self._reports:
            oldest, (_, came) = next(iter(self._reports.items()))
            if len(self._reports) <= limits.MAX_CONNECTIONS and now - came < _REPORT_KEPT_SECONDS:
                return
            del self._reports[oldest]

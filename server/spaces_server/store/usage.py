"""What a rank's readers have cost it: the bytes that they took, and the time that it waited."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

from spaces_core import limits

# A reader counts as present for this long after it was last heard of.
_RECENT_SECONDS = 10.0
_MAX_NAME = 100
UNNAMED = "a reader that gives no name"


def reader_name(given: object) -> str:
    """It is a peer's text, and goes into logs."""
    text = given[:_MAX_NAME] if isinstance(given, str) else ""
    return "".join(filter(str.isprintable, text)) or UNNAMED


class ReaderUsage(NamedTuple):
    nbytes: int
    last_seen: float


class Usage:
    """The lock guards the bytes and the readers. The rest is written by the threads that train."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers: dict[str, ReaderUsage] = {}
        self.bytes_served = self.updates_held = self.holds_broken = 0
        self.seconds_held = 0.0
        self.snapshotting = False

    def served(self, reader: str, nbytes: int) -> None:
        with self._lock:
            self.bytes_served += nbytes
            before = self._readers.pop(reader, (0,))[0]
            self._readers[reader] = ReaderUsage(before + nbytes, time.monotonic())
            if len(self._readers) > limits.MAX_CONNECTIONS:
                del self._readers[next(iter(self._readers))]

    def readers(self) -> dict[str, int]:
        """The bytes of each that is present."""
        since = time.monotonic() - _RECENT_SECONDS
        with self._lock:
            return {
                name: one.nbytes for name, one in self._readers.items() if one.last_seen > since
            }

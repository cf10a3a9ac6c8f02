"""Who has been reading from a rank, and how many bytes each reader has taken."""

from __future__ import annotations

import threading
import time

from spaces_core import limits

# A reader counts as present for this long after it was last heard of.
_RECENT_SECONDS = 10.0
_MAX_NAME = 100
UNNAMED = "a reader that gives no name"


def reader_name(given: object) -> str:
    """Make a name that a peer has sent fit for logs: short, printable and not empty."""
    text = given[:_MAX_NAME] if isinstance(given, str) else ""
    return "".join(filter(str.isprintable, text)) or UNNAMED


class Usage:
    """The lock guards the bytes and the readers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Each reader's bytes, and when it was last heard from. The longest silent one comes first.
        self._readers: dict[str, tuple[int, float]] = {}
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

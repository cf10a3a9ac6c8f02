"""Tells holders, for their metrics, of the bytes that this process has copied without them."""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import suppress

from spaces_client.directory.peer import Peer
from spaces_core.errors import SpacesError
from spaces_core.net.network import process_name
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import spaces_pb2 as pb

# A call costs the holder some of its GIL, so many reads share one.
_PERIOD_SECONDS = 1.0
_CALL_SECONDS = 0.5


class CopyReports:
    """Sends the reports from a thread that lives only while there is something to send.

    The lock guards the bytes and `_started`. The thread holds `_sending` until it ends.
    """

    def __init__(self) -> None:
        self._lock, self._sending, self._wakeups = threading.Lock(), threading.Lock(), Wakeups()
        self._unsent: Counter[Peer] = Counter()
        self._started = self._closed = False

    def add(self, peer: Peer, nbytes: int) -> None:
        with self._lock:
            self._unsent[peer] += nbytes
            if not self._started:
                start_thread_soon(self._run, "spaces-report", lambda _: None)
                self._started = True

    def close(self) -> None:
        self._closed = True
        self._wakeups.notify()
        if self._sending.acquire(timeout=_CALL_SECONDS):
            self._sending.release()
            self._send()

    def _run(self) -> None:
        with self._sending:
            while True:
                count = self._wakeups.count
                if not self._closed:
                    self._wakeups.wait(count, _PERIOD_SECONDS)
                if not self._send():
                    return

    def _send(self) -> bool:
        """Give whether there was anything to send. If not, the thread has to end."""
        with self._lock:
            unsent, self._unsent = self._unsent, Counter()
            self._started = bool(unsent)
        for peer, nbytes in unsent.items():
            request = pb.MetricsRequest(reader=process_name(), copied_bytes=nbytes)
            with suppress(SpacesError):
                peer.channel.call("GetMetrics", request, _CALL_SECONDS)
        return bool(unsent)

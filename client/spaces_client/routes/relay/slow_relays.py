"""Decides when a follower leaves a slow relay. It has no I/O and no clock.

A relay is slow if the holder sends a sample several times as fast, so a follower whose own link is
slow stays. Everyone behind a slow relay sees the same rate, but only the first should leave, since
that cures the rest. So each follower is patient in proportion to its *hops*: the number of relays
between it and the first one that had the part in hand.
"""

from __future__ import annotations

from enum import Enum, auto

_SLOWER = 4


class Verdict(Enum):
    STAY = auto()
    SAMPLE = auto()  # Time a sample from the holder, and report its rate with `sampled`.
    LEAVE = auto()


class SlowRelayDetector:
    def __init__(self, window_seconds: float, now: float) -> None:
        self._window = window_seconds
        # The best rate that is known to be possible. It is unknown until the first sample.
        self._best: float | None = None
        self.restart(now)

    def restart(self, now: float) -> None:
        """Start to judge another relay."""
        self._since, self._bytes, self._slow_windows, self._is_sampled = now, 0, 0, False
        self._hops, self._heard_at = 0, now

    def heard(self, hops: int, now: float) -> None:
        self._hops, self._heard_at = hops, now

    def hops(self, now: float) -> int:
        """The hops that the relay last reported. After a silent window, it is itself the delay."""
        return self._hops if now < self._heard_at + self._window else 0

    def moved(self, nbytes: int, now: float) -> Verdict:
        """Count bytes from the relay. Call this often, even when none have arrived."""
        self._bytes += nbytes
        if now < self._since + self._window:
            return Verdict.STAY
        rate, self._since, self._bytes = self._bytes / (now - self._since), now, 0
        if self._best is not None and _SLOWER * rate > self._best:
            self._best, self._slow_windows, self._is_sampled = max(self._best, rate), 0, False
            return Verdict.STAY
        self._slow_windows += 1
        if self._slow_windows <= 2 * self.hops(now):
            return Verdict.STAY
        return Verdict.LEAVE if self._is_sampled else Verdict.SAMPLE

    def sampled(self, rate: float, now: float) -> None:
        self._best, self._is_sampled = rate, True
        self._since, self._bytes, self._heard_at = now, 0, now

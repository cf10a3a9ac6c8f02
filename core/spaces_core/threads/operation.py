"""The deadline and the cancellation of one call into the library."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from numbers import Real
from typing import Any

from spaces_core.errors import ClosedError, SettingError
from spaces_core.limits import STALL_SECONDS

# Longer timeouts, infinity among them, overflow the clocks of gRPC and threading.
_MAX_TIMEOUT = 1e8
# After this many setbacks, progress no longer extends a sliding deadline.
_SETBACKS_FORGIVEN = 8


def check_timeout(timeout: float) -> float:
    if not (isinstance(timeout, (float, int, Real)) and timeout >= 0):
        raise SettingError(f"A timeout is a number of seconds, 0 or more, not {timeout!r}.")
    return min(float(timeout), _MAX_TIMEOUT)


class Lifetime:
    """Whether a client may still be used."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self.closed = False

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def check(self) -> None:
        if self.inherited:
            raise ClosedError(
                f"This space belongs to process {self._pid}, and cannot be used after a fork. "
                "Start the child with the 'spawn' method and call spaces.connect() there."
            )
        if self.closed:
            raise ClosedError("This space is closed. Open a new one to read or publish.")


class Operation:
    """One call into the library, which all the threads that work on the call share.

    It needs no lock, because every field changes in one step.
    """

    def __init__(
        self,
        lifetime: Lifetime,
        timeout: float,
        check_cancelled: Callable[[], None] | None = None,
        *,
        sliding: bool = False,
    ) -> None:
        """A `sliding` timeout counts only the time without progress."""
        lifetime.check()
        self._lifetime = lifetime
        self._interrupts: list[Callable[[], object]] = []
        self.timeout = check_timeout(timeout)
        self.deadline = time.monotonic() + self.timeout
        self.sliding, self.setbacks = sliding, 0
        self.cancelled = False
        # Called by `check`. It raises as soon as the call can no longer succeed, which ends all
        # waits.
        self.check_cancelled = check_cancelled
        # For a call that runs in the background: where each device's stream stood at the call.
        self.events: Sequence[Any] = ()

    def remaining(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def progressed(self) -> None:
        if self.sliding and self.setbacks <= _SETBACKS_FORGIVEN:
            self.deadline = time.monotonic() + self.timeout

    def set_back(self) -> None:
        """Note that work was lost, so that moving the same bytes again cannot count for ever."""
        self.setbacks += 1

    @property
    def stall_timeout(self) -> float:
        """How long to wait for a silent peer. It is short enough to leave time for a replica."""
        return min(STALL_SECONDS, max(self.timeout / 3, 0.25))

    @property
    def device_timeout(self) -> float:
        """How long to wait for a device. A copy that is nearly done may outlast the deadline."""
        return max(self.remaining(), self.stall_timeout)

    def check(self) -> None:
        """Raise if the call was cancelled or the client closed. The caller checks the deadline."""
        if self.cancelled:
            raise CancelledError
        if self._lifetime.closed:
            self._lifetime.check()
        check_cancelled = self.check_cancelled
        if check_cancelled is not None:
            check_cancelled()

    def cancel(self) -> None:
        self.cancelled = True
        for interrupt in list(self._interrupts):
            interrupt()

    @contextmanager
    def interrupted_by(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """Inside this block, `cancel` also calls `interrupt`, which should end a blocking wait."""
        self._interrupts.append(interrupt)
        try:
            self.check()
            yield
        finally:
            self._interrupts.remove(interrupt)

"""A pinned version as a source of its own, which keeps its pin alive between the user's reads."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from spaces.group.agreement import Agreement
from spaces.sources.catalog import Catalog
from spaces.sources.source import ConfigFiles, Source, SourcePin
from spaces_client.client import ANY, Batch, Meter, Outcome, Readable, VersionConstraint
from spaces_client.plan.views import View
from spaces_core.errors import ClosedError, SpacesError, TensorNotFoundError, VersionGoneError
from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups

_RENEWALS_PER_TTL = 6


class PinnedSource(Source):
    """Every read goes through one pin. The lock keeps a renewal from following `close`."""

    def __init__(self, pin: SourcePin, views: Iterable[View]) -> None:
        self._pin, self._base = pin, pin.source
        self._names = {part.info.name for view in views for part in view.parts}
        self._lock, self._closing, self._is_closed = threading.Lock(), Wakeups(), False
        self._last_use = time.monotonic()
        # Why the pin has been left to lapse, if it has.
        self._lapse = ""

    def __str__(self) -> str:
        return str(self._base)

    @property
    def readable(self) -> Readable:
        return self._base.readable

    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> Catalog:
        return self._base.catalog(op, fresh=fresh)

    def config_files(self) -> ConfigFiles:
        return self._base.config_files()

    def begin(self, timeout: float | None = None) -> Operation:
        self.note_use()
        return self._base.begin(timeout)

    def pin(
        self,
        views: Sequence[View],
        op: Operation | None = None,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
    ) -> AbstractContextManager[SourcePin]:
        self._check_pinned(views)
        return nullcontext(self._pin)

    def fill(
        self,
        batch: Batch,
        op: Operation,
        wanted: VersionConstraint = ANY,
        meter: Meter | None = None,
        *,
        once: bool = False,
    ) -> Outcome:
        self._check_pinned(batch.key[0])
        try:
            self._pin.fill(batch, op, meter, once=once)
        except VersionGoneError:
            if self._lapse:
                raise VersionGoneError(
                    f"Version {self._pin.version} is gone: {self._lapse}"
                ) from None
            raise
        self._last_use = time.monotonic()
        return Outcome(self._pin.version, self._pin.run_id)

    def check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(
                f"Version {self._pin.version} is pinned no longer. Read it inside the `with` block "
                "of pin(), or pin again."
            )

    def note_use(self) -> None:
        self.check_open()
        self._last_use = time.monotonic()

    def keep_renewing(self) -> None:
        """Renew the pin from a thread, so that the caller may work for longer than its ttl.

        A pin on live tensors stops the trainer, and the caller may itself be waiting for that
        trainer. So such a pin is not renewed while it has been unused for the reader's timeout, or
        while the calling thread waits to update the tensors.
        """
        pin, caller = self._pin, threading.get_ident()

        def renew() -> None:
            pause = pin.ttl / _RENEWALS_PER_TTL
            # The next read reports a closed reader, or a pin that its holder has ended.
            with suppress(SpacesError):
                while not self._closing.wait_until(lambda: self._is_closed, pause):
                    self.readable.lifetime.check()
                    with self._lock:
                        reason = self._reason_to_lapse(caller)
                        if reason:
                            self._lapse = reason
                        elif not self._is_closed:
                            pin.renew()

        start_thread(renew, "spaces-pin")

    def _reason_to_lapse(self, caller: int) -> str:
        if not self._pin.delays_updates:
            return ""
        if self._pin.delays_thread(caller):
            return "this rank has updated its tensors inside the block. End the block first."
        timeout = self.readable.timeout
        if time.monotonic() - self._last_use > timeout:
            return (
                f"nothing was read for {timeout:g} s, so the trainer was let go on. Give the "
                "reader a longer timeout, or have the trainer publish with snapshot()."
            )
        return ""

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._closing.notify()

    def _check_pinned(self, views: Sequence[View]) -> None:
        self.check_open()
        others = {part.info.name for view in views for part in view.parts} - self._names
        if others:
            raise TensorNotFoundError(
                f"{min(others)!r} is not pinned. Pin a shorter prefix, or add it to `views`."
            )

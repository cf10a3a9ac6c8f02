"""A running space as a source, and the pin that keeps it at one version."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeVar, cast

from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.adapters.peft import ADAPTER_CONFIG
from spaces.group.agreement import Agreement
from spaces.sources.catalog import Catalog
from spaces.sources.source import ConfigFiles, Source
from spaces.sources.space_catalog import SpaceCatalog
from spaces_client.client import (
    ANY,
    IN_PIN_BLOCK,
    WAITING,
    Batch,
    Client,
    Meter,
    Outcome,
    Turn,
    VersionConstraint,
    VersionPin,
    key_of,
)
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, readable_of
from spaces_core.dtypes import VALUE
from spaces_core.errors import ClosedError, SpacesError, TensorNotFoundError, VersionGoneError
from spaces_core.threads.interrupts import start_thread, with_cleanup
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups

Result = TypeVar("Result")


_RENEWALS_PER_TTL = 6
_SHORTEST_PAUSE = 0.01


class SpaceSource(Source):
    """It keeps nothing that changes, so any number may be made for one client."""

    def __init__(self, client: Client) -> None:
        self.readable = self.client = client
        # This catalog is never surveyed, so all calls can share it.
        self._known = SpaceCatalog(client.directory, client.locator)

    def __str__(self) -> str:
        return str(self._known)

    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> SpaceCatalog:
        client, op = self.client, op or self.begin()
        if fresh:
            return SpaceCatalog(client.directory, client.locator).survey(op)
        # Relays choose the same holders only if they know of the same ones.
        client.locator.meet_everyone(op, again=client.relay is not None)
        return self._known

    def current_catalog(self) -> SpaceCatalog:
        """A fresh catalog, which costs no call if each rank's memory shows that it is unchanged."""
        client, directory = self.client, self.client.directory
        # Asking for a rank's board opens the route to its memory, even if nothing is read from it.
        is_in_view = all(peer.own or client.board(peer) for peer in directory.peers)
        return self.catalog(fresh=not (is_in_view and directory.is_current()))

    def pin(
        self, views: Sequence[View], op: Operation | None = None
    ) -> AbstractContextManager[Source]:
        op = op or self.begin()
        self.client.locator.survey(op)
        return SpacePin(self.client, views, op, ANY, None).held()

    def run_pinned(
        self,
        work: Callable[[Source], Result],
        views: Sequence[View],
        op: Operation,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
        batch: Batch | None = None,
    ) -> Result:
        pin = SpacePin(self.client, views, op, wanted, group, batch)
        return with_cleanup(lambda: pin.run(work), pin.release)

    def config_files(self) -> ConfigFiles:
        """The strings that are published under the names of config files, by their prefixes."""
        infos = (self._known.find(name) for name in self._known.names() if name.endswith(CONFIG))
        names = [info.name for info in infos if info is not None and info.dtype == VALUE]
        found: dict[str, dict[str, str]] = {}
        for name in names:
            # Each is read alone, since the snapshots of two models may have different versions.
            (text,) = self.read_values([name])
            file = next(filter(name.endswith, (GENERATION_CONFIG, ADAPTER_CONFIG, CONFIG)))
            if isinstance(text, str):
                found.setdefault(name.removesuffix(file), {})[file] = text
        return found


class SpacePin(SpaceSource):
    """A space whose reads all give one version, or raise `VersionGoneError`.

    It holds nothing until `run` or `held`. Then the pin lasts while reads follow each other, and
    lapses after a pause of one ttl. The lock keeps the renewing thread from acting after
    `release`, and from releasing the pin as a read starts.
    """

    _version_pin: VersionPin

    def __init__(
        self,
        client: Client,
        views: Sequence[View],
        op: Operation,
        wanted: VersionConstraint,
        group: Agreement | None,
        batch: Batch | None = None,
    ) -> None:
        super().__init__(client)
        self._views, self._op, self._wanted, self._group = views, op, wanted, group
        self._key = key = key_of(views)
        if batch is not None:
            # A batch's own key has its hash cached, which a copy would lose.
            self._key = (batch.key[0] + key[0], batch.key[1] + key[1]) if views else batch.key
        self._lock, self._releases, self._is_released = threading.Lock(), Wakeups(), False
        self._last_use, self._reads = time.monotonic(), list[Operation]()
        # What may be read, once it is the user who chooses.
        self._pinned: _PinnedCatalog | None = None
        # Why the renewing thread has given the pin up, if it has.
        self._lapse = ""

    def run(self, work: Callable[[Source], Result]) -> Result:
        """Pin and call `work`, and do both again if the version is lost. Call `release` after."""
        op, group, wanted = self._op, self._group, self._wanted
        turn = Turn(self.client.directory, op)
        while True:
            common = wanted if group is None else group.meet(wanted, op)
            self._version_pin = pin = VersionPin(self.client.engine, self._key, op, common)
            self.ttl = pin.pin_ttl
            pin.take(turn)
            try:
                agreed = None if group is None else group.choose(pin, op)
                self.version, self.run_id = pin.settle(agreed)
                return work(self)
            except VersionGoneError:
                pin.pins.raise_if_broken()
                if wanted.exact or not op.remaining():
                    raise
            op.set_back()
            pin.pins.await_turn(turn)
            pin.pins.release()

    @contextmanager
    def held(self) -> Iterator[SpacePin]:
        # Not `finally`, since a release that is interrupted has to be repeated.
        activity = self.client.activity
        try:
            activity.enter(self, WAITING)
            self.run(lambda _: None)
            # The renewals use this operation, and go on after the call that it belongs to.
            self._op.check_cancelled = None
            activity.enter(self, IN_PIN_BLOCK)
            yield self
            self.release()
            activity.leave(self, (self.version, self.run_id))
        except BaseException as error:
            self.release()
            activity.leave(self, error if isinstance(error, Exception) else None)
            raise

    def release(self) -> None:
        with self._lock:
            self._is_released = True
        self._releases.notify()
        # The wait for the group comes before any hold, and may have failed.
        if hasattr(self, "_version_pin"):
            self._version_pin.pins.release()

    # A pin is at one version already, so pinning it gives itself.
    pin, run_pinned = Source.pin, Source.run_pinned

    @property
    def delays_updates(self) -> bool:
        return self._version_pin.is_live and not (self._is_released or self._lapse)

    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> SpaceCatalog:
        return self._pinned or super().catalog(op, fresh=fresh)

    def begin(self, timeout: float | None = None) -> Operation:
        self._last_use = time.monotonic()
        return self.client.begin(timeout)

    def fill(
        self,
        batch: Batch,
        op: Operation,
        wanted: VersionConstraint = ANY,
        meter: Meter | None = None,
        *,
        once: bool = False,
    ) -> Outcome:
        if self._is_released:
            raise ClosedError(f"The pin on version {self.version} has ended during the read.")
        if self._pinned is not None:
            self._pinned.refuse(_names_in(batch.key[0]) - self._pinned.pinned)
        pin = self._version_pin
        try:
            with self._lock:
                self._reads.append(op)
            pin.pins.renew()
            pin.read(batch, op, meter, once=once)
        except VersionGoneError as error:
            pin.pins.raise_if_broken()
            reason = self._lapse or (
                "the reader paused for longer than its pin lasts, slower ones kept an older "
                "snapshot, or the trainer has restarted. Try again, or raise SPACES_LEASE. "
                f"({error})"
            )
            raise VersionGoneError(
                f"Version {self.version} was being read, but its holders have moved on: {reason}"
            ) from None
        finally:
            self._last_use = time.monotonic()
            with suppress(ValueError):
                self._reads.remove(op)
        return Outcome(self.version, self.run_id)

    def hand_to_user(self) -> None:
        """Check the names of all later reads, and renew the pin from a thread between them.

        A pin on live tensors stops the trainer, and the user may be waiting for that trainer. So
        such a pin is given up once it has been unused for the reader's timeout, or once the
        calling thread waits to update the tensors.
        """
        client, caller = self.client, threading.get_ident()
        self._pinned = _PinnedCatalog(client, _names_in(self._views))
        self._last_use = time.monotonic()
        pause = max(min(self.ttl, client.timeout) / _RENEWALS_PER_TTL, _SHORTEST_PAUSE)

        def renew() -> None:
            # The next read reports a closed reader, or a pin that its holder has ended.
            with suppress(SpacesError):
                while not self._releases.wait_until(lambda: self._is_released, pause):
                    client.lifetime.check()
                    with self._lock:
                        if self._is_released:
                            return
                        self._lapse = "" if self._reads else self._reason_to_lapse(caller)
                        if self._lapse:
                            self._version_pin.pins.release()
                            return
                        self._version_pin.pins.renew()

        start_thread(renew, "spaces-pin")

    def _reason_to_lapse(self, caller: int) -> str:
        if not self._version_pin.is_live:
            return ""
        me, timeout = self.client.directory.me, self.client.timeout
        if me is not None and me.own is not None and me.own.updating_here(caller):
            return "this rank has updated its tensors inside the block. End the block first."
        if time.monotonic() - self._last_use > timeout:
            return (
                f"nothing was read for {timeout:g} s, so the trainer was let go on. Give the "
                "reader a longer timeout, or have the trainer publish with snapshot()."
            )
        return ""


class _PinnedCatalog(SpaceCatalog):
    """The names of a pin are fixed, so no call waits for another name."""

    def __init__(self, client: Client, pinned: set[str]) -> None:
        super().__init__(client.directory, client.locator)
        self.pinned = pinned

    def names(self, prefix: str = "") -> list[str]:
        return sorted(name for name in self.pinned if name.startswith(prefix))

    def await_names(self, missing: Callable[[], list[str]], op: Operation) -> None:
        self.refuse(missing())

    describe = Catalog.describe

    def refuse(self, others: Collection[str]) -> None:
        if others:
            raise TensorNotFoundError(
                f"{min(others)!r} is not pinned. The names of views and in a mapping are full "
                "ones, with the prefix. To read more, pin a shorter prefix or more `views`."
            )


def _names_in(views: Sequence[View]) -> set[str]:
    return {part.info.name for view in views for part in view.parts}


def source_of(tensor: RemoteTensor) -> Source:
    """The space or the open checkpoint that a view reads from."""
    readable = readable_of(tensor)
    return SpaceSource(readable) if isinstance(readable, Client) else cast(Source, readable)

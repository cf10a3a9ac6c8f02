"""A running space as a source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TypeVar, cast

from spaces.adapters.huggingface import CONFIG, GENERATION_CONFIG
from spaces.group.agreement import Agreement
from spaces.sources.source import ConfigFiles, Source, SourcePin
from spaces.sources.space_catalog import SpaceCatalog
from spaces_client.client import ANY, Batch, Client, Hold, Meter, VersionConstraint, key_of
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, readable_of
from spaces_core.dtypes import VALUE
from spaces_core.errors import LayoutError, VersionConflictError, VersionGoneError
from spaces_core.threads.interrupts import with_cleanup
from spaces_core.threads.operation import Operation

Result = TypeVar("Result")


class SpaceSource(Source):
    """A thin wrapper with no state of its own, so any number may be made for one client."""

    def __init__(self, client: Client) -> None:
        self.client = client

    @property
    def readable(self) -> Client:
        return self.client

    def __str__(self) -> str:
        return f"the space {self.client.directory.roster.name!r}"

    def catalog(self, op: Operation | None = None, *, fresh: bool = True) -> SpaceCatalog:
        client, op = self.client, op or self.begin()
        catalog = SpaceCatalog(client.directory, client.locator)
        if fresh:
            return catalog.survey(op)
        # Relays choose the same holders only if they know of the same ones.
        client.locator.meet_everyone(op, again=client.relay is not None)
        return catalog

    def pin(
        self,
        views: Sequence[View],
        op: Operation | None = None,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
    ) -> AbstractContextManager[SpacePin]:
        """`op` bounds the wait for the version. Its timeout then applies to each read anew."""
        op = op or self.begin()
        self.client.locator.survey(op)
        return self.pin_latest(lambda: views, op, wanted, group)

    @contextmanager
    def pin_latest(
        self,
        list_views: Callable[[], Sequence[View]],
        op: Operation,
        wanted: VersionConstraint,
        group: Agreement | None,
    ) -> Iterator[SpacePin]:
        """`pin`, for views that may change during the wait. It pins those of the last listing."""
        while True:
            pin = SpacePin(self, list_views(), op, wanted, group)
            # Not `finally`, since a release that is interrupted has to be repeated.
            try:
                is_held = pin.try_to_hold(list_views)
                if is_held:
                    op.check_cancelled = None
                    yield pin
                pin.release()
            except BaseException:
                pin.release()
                raise
            if is_held:
                return

    def run_pinned(
        self,
        work: Callable[[SourcePin], Result],
        views: Sequence[View],
        op: Operation,
        wanted: VersionConstraint = ANY,
        group: Agreement | None = None,
        batch: Batch | None = None,
    ) -> Result:
        while True:
            pin = SpacePin(self, views, op, wanted, group, batch)
            results = with_cleanup(partial(pin.attempt, work), pin.release)
            if results:
                return results[0]

    def config_files(self) -> ConfigFiles:
        """The strings that are published under the names of config files, by their prefixes."""
        catalog = SpaceCatalog(self.client.directory, self.client.locator)
        infos = (catalog.find(name) for name in catalog.names() if name.endswith(CONFIG))
        names = [info.name for info in infos if info is not None and info.dtype == VALUE]
        found: dict[str, dict[str, str]] = {}
        for name, text in zip(names, self.read_values(names)):
            file = GENERATION_CONFIG if name.endswith(GENERATION_CONFIG) else CONFIG
            if isinstance(text, str):
                found.setdefault(name.removesuffix(file), {})[file] = text
        return found


class SpacePin(SourcePin):
    """One try at holding a version. Making it waits for the group, and `attempt` then pins."""

    def __init__(
        self,
        source: SpaceSource,
        views: Sequence[View],
        op: Operation,
        wanted: VersionConstraint,
        group: Agreement | None,
        batch: Batch | None = None,
    ) -> None:
        super().__init__(source)
        self._client, self._views = source.client, views
        key = key_of(views)
        if batch is not None:
            # A batch's own key has its hash cached, which a copy would lose.
            key = (batch.key[0] + key[0], batch.key[1] + key[1]) if views else batch.key
        self._op, self._group, self._is_exact = op, group, wanted.exact
        common = wanted if group is None else group.meet(wanted, op)
        self._hold = Hold(source.client.engine, key, op, common)
        self.ttl = self._hold.lease_seconds

    def attempt(self, work: Callable[[SourcePin], Result]) -> list[Result]:
        """Pin, and call `work`. Gives its result in a list, or [] if a new pin should try again."""
        hold, op = self._hold, self._op
        try:
            agreed = None if self._group is None else self._group.choose(hold, op)
            self.version, self.run_id = hold.settle(agreed)
            return [work(self)]
        except VersionGoneError:
            hold.pins.raise_if_broken()
            if self._is_exact or not op.remaining():
                raise
        op.set_back()
        hold.pins.await_room()
        return []

    def try_to_hold(self, list_views: Callable[[], Sequence[View]]) -> bool:
        """`attempt` with no work. It also gives False if the views are no longer the right ones."""
        op = self._op
        try:
            if not self.attempt(lambda _: None):
                return False
        except LayoutError:
            if not op.remaining() or list_views() == self._views:
                raise
            return False
        if list_views() == self._views:
            return self._group is None or self._group.finish(op)
        if not op.remaining():
            raise VersionConflictError(
                f"The names or shapes in {self.source} kept changing for {op.timeout:g} s. Pin a "
                "longer prefix, or only some `views`."
            )
        return False

    @property
    def delays_updates(self) -> bool:
        return self._hold.is_live

    def delays_thread(self, thread: int) -> bool:
        me = self._client.directory.me
        return me is not None and me.own is not None and me.own.updating_here(thread)

    def fill(
        self, batch: Batch, op: Operation, meter: Meter | None = None, *, once: bool = True
    ) -> None:
        try:
            self.renew()
            self._hold.read(batch, op, meter, once=once)
        except VersionGoneError as error:
            self._hold.pins.raise_if_broken()
            raise VersionGoneError(
                f"Version {self.version} was being read, but its holders have moved on: the reader "
                "paused for longer than its lease, slower ones kept an older snapshot, or the "
                f"trainer has restarted. Try again, or raise SPACES_LEASE. ({error})"
            ) from None

    def renew(self) -> None:
        self._hold.pins.renew()

    def release(self) -> None:
        self._hold.pins.release()

    def begin(self) -> Operation:
        return self.source.begin(None if self._op.sliding else self._op.timeout)


def source_of(tensor: RemoteTensor) -> Source:
    """The space or the open checkpoint that a view reads from."""
    readable = readable_of(tensor)
    return SpaceSource(readable) if isinstance(readable, Client) else cast(Source, readable)

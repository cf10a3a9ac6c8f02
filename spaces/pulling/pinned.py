"""`Pinned`: the tensors of one version, as `Reader.pin` and an open checkpoint hand them out."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from spaces.adapters.hooks import Loading
from spaces.binding.cache import BindingCache
from spaces.binding.mapping import NameMap
from spaces.group.agreement import Agreement
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import Target, TargetItems
from spaces.pulling.waiting import wanted_versions
from spaces.sources.catalog import Catalog
from spaces.sources.pinned import PinnedSource
from spaces.sources.source import Source, SourcePin
from spaces.sources.space import SpaceSource
from spaces_client.client import Batch, VersionConstraint, batch_of
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, check_out, view_of
from spaces_core.arguments import expect
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import (
    ArgumentError,
    DtypeError,
    LayoutError,
    PeerUnavailableError,
    TensorNotFoundError,
)
from spaces_core.threads.operation import Operation
from spaces_core.threads.prefetch import prefetch

# `items` reads small tensors together up to this size, since each read has a fixed cost.
BATCH_BYTES = 16 << 20

_Fetched = deque[tuple[str, torch.Tensor]]


class PullContext(NamedTuple):
    """What the pulls of a pin share with those of the reader that it came from."""

    bindings: BindingCache
    loading: Callable[[], Loading]


class Pinned:
    """One version of some tensors and plain values. Any thread may use it until its block ends.

    `version` is the version's number, and `run_id` tells which start of the trainer it is from.
    The tensors that it has returned are copies: they stay valid after the block.
    """

    def __init__(
        self, pin: SourcePin, views: Mapping[str, View], prefix: str, context: PullContext
    ) -> None:
        self._bindings, self._loading = context
        self.version, self.run_id = pin.version, pin.run_id
        self._source, self._views, self._prefix = PinnedSource(pin, views.values()), views, prefix
        self._streams: dict[Operation, Generator[_Fetched, None, None]] = {}
        # The bytes of the plain values that have been read.
        self._values: dict[str, torch.Tensor] = {}

    def __repr__(self) -> str:
        return f"Pinned(version={self.version}, names={len(self._views)})"

    def names(self) -> list[str]:
        """The names of the tensors and plain values, without the prefix."""
        self._source.check_open()
        return list(self._views)

    def read(self, view_or_name: str | RemoteTensor, out: torch.Tensor | None = None) -> Any:
        """Fetch one of `names()`, or any view of those tensors, at this version.

        The values go into `out`, which must have their shape and dtype, or else into a new CPU
        tensor. A plain value comes back as itself.
        """
        source = self._source
        op = source.begin()
        name, view = self._resolve(view_or_name, op)
        if view.dtype == VALUE:
            if out is not None:
                raise DtypeError(f"{name!r} is a plain value. Pass no `out`.")
            stored = view.parts[0].info.name
            if stored not in self._values:
                self._values[stored] = source.fetch([view], op=op).tensors[0]
            return source.decode(stored, self._values[stored])
        if out is not None:
            check_out(out, view, name, "Read it with no `out`, and convert the result.")
        batch = batch_of([view]) if out is None else Batch([view], [out], new=False)
        source.fill(batch, op)
        return batch.tensors[0]

    def items(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each tensor's name with all of its values, in a new CPU tensor.

        It leaves out plain values, and takes only `names` if they are given. The next few tensors
        are fetched while the caller works on this one. Leaving the loop early stops that.
        """
        op = self._source.begin()
        if isinstance(names, str):
            raise ArgumentError(f"`names` is a list of names. Pass [{names!r}], or call read().")
        chosen = self._views if names is None else dict(self._resolve(name, op) for name in names)
        return self._stream([item for item in chosen.items() if item[1].dtype != VALUE], op)

    def pull(
        self,
        target: Target,
        mapping: NameMap | None = None,
        cast: bool = False,
        *,
        newer_than: PullReport | None = None,
    ) -> PullReport:
        """Fill a state dict or a module in place with this version, as `Reader.pull` does.

        It uses the pin's prefix, and all that it reads must be pinned. `newer_than` is the report
        of the pull whose version the target holds now, which makes that version a delta's base.
        """
        source, wanted = self._source, wanted_versions(None, self.version, newer_than)
        op = source.begin()
        pull = Pull(source, self._bindings, TargetItems(target), self._prefix, mapping, cast, op)
        with self._loading() as loading:
            return pull.run(op, wanted, newer_than, None, None, loading)

    def _resolve(self, wanted: str | RemoteTensor, op: Operation) -> tuple[str, View]:
        if isinstance(wanted, RemoteTensor):
            if not self._source.owns(wanted):
                raise LayoutError(f"{wanted!r} is not a view of {self._source}, which is pinned.")
            return wanted.name, view_of(wanted, op)
        expect(wanted, str, "view_or_name")
        if wanted not in self._views:
            without = f" They do not have the prefix {self._prefix!r}." if self._prefix else ""
            raise TensorNotFoundError(f"{wanted!r} is not among the pin's names().{without}")
        return wanted, self._views[wanted]

    def _stream(
        self, items: list[tuple[str, View]], op: Operation
    ) -> Iterator[tuple[str, torch.Tensor]]:
        def fetch(batch: list[tuple[str, View]]) -> _Fetched:
            names, views = zip(*batch)
            op.progressed()
            return deque(zip(names, self._source.fetch(views, op=op).tensors))

        batches = prefetch(map(fetch, _batches(items)), "spaces-read", ahead=1, abort=op.cancel)
        try:
            self._streams[op] = batches
            for batch in batches:
                while batch:
                    self._source.note_use()
                    yield batch.popleft()
        except CancelledError:
            self._source.check_open()
            raise
        finally:
            self._streams.pop(op, None)
            batches.close()
        # The end of the block also ends `batches`, which must not look like the last tensor.
        self._source.check_open()

    def _hold(self) -> None:
        """Keep a space's version while the caller works."""
        self._source.keep_renewing()
        # A plain value's size changes with it, and a view of the old size then cannot be read.
        if views := [view for view in self._views.values() if view.dtype == VALUE]:
            names = (view.parts[0].info.name for view in views)
            self._values.update(zip(names, self._source.fetch(views).tensors))

    def _close(self) -> None:
        self._source.close()
        for op, batches in list(self._streams.items()):
            op.cancel()
            # It cannot be closed while another thread waits in it. That thread then raises.
            with suppress(ValueError):
                batches.close()


# ruff: noqa: SLF001 (this function is the class's internal API)
@contextmanager
def handed_out(
    pin: SourcePin, views: Mapping[str, View], prefix: str, context: PullContext
) -> Iterator[Pinned]:
    """Give the user a pin's views by their names, for the length of the block."""
    pinned = Pinned(pin, views, prefix, context)
    try:
        if math.isfinite(pin.ttl):
            pinned._hold()
        yield pinned
        pinned._close()
    except BaseException:
        pinned._close()
        raise


@contextmanager
def pin_space(
    source: SpaceSource,
    prefix: str,
    views: Mapping[str, RemoteTensor] | None,
    op: Operation,
    wanted: VersionConstraint,
    group: Agreement | None,
    context: PullContext,
) -> Iterator[Pinned]:
    """Pin the user's `views`, or else all that the chosen version has under `prefix`."""
    listed: dict[str, View] = {}

    def list_views() -> list[View]:
        nonlocal listed
        if views is not None:
            listed = chosen_views(source, views, op)
            return list(listed.values())
        catalog = source.catalog(op)
        if silent := catalog.ranks_hiding(prefix):
            raise PeerUnavailableError(
                f"{silent[0]}. Names that only it holds would be missing from the pin. If the "
                "other ranks hold all that you need, pass `views`."
            )
        listed = whole_views(catalog, prefix, op)
        return list(listed.values())

    source.catalog(op, fresh=False)
    pin = source.pin_latest(list_views, op, wanted, group)
    with pin as held, handed_out(held, listed, prefix, context) as pinned:
        yield pinned


def whole_views(catalog: Catalog, prefix: str, op: Operation) -> dict[str, View]:
    """All that a source has under a prefix, by the rest of each name. It waits for a first one."""

    def names() -> list[str]:
        return sorted(name for name in catalog.names() if name.startswith(prefix))

    catalog.await_names(lambda: [] if names() else [prefix + "*"], op)
    infos = catalog.describe(names(), op)
    return {info.name.removeprefix(prefix): View.whole(info) for info in infos}


def chosen_views(
    source: Source, views: Mapping[str, RemoteTensor], op: Operation
) -> dict[str, View]:
    """The user's own choice of views to pin."""
    expect(views, Mapping, "views")
    for name, view in views.items():
        if not (isinstance(view, RemoteTensor) and source.owns(view)):
            raise ArgumentError(f"`views` gives {name!r} something that is no view of {source}.")
    return {name: view_of(view, op) for name, view in views.items()}


def _batches(items: list[tuple[str, View]]) -> Iterator[list[tuple[str, View]]]:
    batch: list[tuple[str, View]] = []
    total = 0
    for name, view in items:
        nbytes = view.numel * ITEMSIZE[view.dtype]
        if batch and total + nbytes > BATCH_BYTES:
            yield batch
            batch, total = [], 0
        batch.append((name, view))
        total += nbytes
    if batch:
        yield batch

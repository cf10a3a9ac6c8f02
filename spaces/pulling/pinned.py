"""`Pinned`: the tensors of one version, as `Reader.pin` and an open checkpoint hand them out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

from spaces.adapters.hooks import Loading
from spaces.binding.cache import BindingCache
from spaces.binding.mapping import NameMap
from spaces.group.agreement import Agreement, in_group
from spaces.group.default_group import group_of
from spaces.group.spec import GroupSpec
from spaces.pulling.pull import Pull
from spaces.pulling.report import PullReport
from spaces.pulling.target import Target, TargetItems
from spaces.pulling.verification import verify
from spaces.pulling.waiting import wanted_versions
from spaces.sources.source import Source
from spaces.sources.space import SpacePin, SpaceSource
from spaces_client.client import Batch, VersionConstraint, batch_of
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, check_out, fixed_view, view_of
from spaces_core.arguments import expect
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import (
    ArgumentError,
    ClosedError,
    DtypeError,
    LayoutError,
    PeerUnavailableError,
    TensorNotFoundError,
    VersionConflictError,
)
from spaces_core.threads.operation import Operation
from spaces_core.threads.prefetch import prefetch

# `items` reads small tensors together up to this size. Handing a batch from one thread to another
# takes about as long as copying 4 MiB.
BATCH_BYTES = 32 << 20

_Fetched = deque[tuple[str, torch.Tensor]]


class Pinned:
    """One version of some tensors and plain values. Any thread may use it until its block ends.

    `version` is the version's number, and `run_id` tells which start of the trainer it is from.
    The tensors that it has returned are copies: they stay valid after the block.
    """

    version: int
    run_id: str

    def __init__(
        self,
        pin: Source,
        views: Mapping[str, View],
        prefix: str,
        bindings: BindingCache,
        own_steps: object = None,
    ) -> None:
        self.version, self.run_id = pin.version, pin.run_id
        self._source, self._views, self._prefix = pin, views, prefix
        self._bindings, self._own_steps, self._is_closed = bindings, own_steps, False
        self._streams: dict[Operation, Generator[_Fetched, None, None]] = {}
        # A plain value's size changes with it, and a view of the old size then cannot be read. So
        # a space's values are fetched at once. These are their bytes.
        self._values: dict[str, torch.Tensor] = {}
        if isinstance(pin, SpacePin):
            pin.hand_to_user()
            values = {v.parts[0].info.name: v for v in views.values() if v.dtype == VALUE}
            if values:
                self._values = dict(zip(values, pin.read(list(values.values()))))

    def __repr__(self) -> str:
        return f"Pinned(version={self.version}, names={len(self._views)})"

    def names(self) -> list[str]:
        """The names of the tensors and plain values, without the prefix."""
        self._check_open()
        return list(self._views)

    def read(self, view_or_name: str | RemoteTensor, out: torch.Tensor | None = None) -> Any:
        """Fetch one of `names()`, or any view of those tensors, at this version.

        The values go into `out`, which must have their shape and dtype, or else into a new CPU
        tensor. A plain value comes back as itself.
        """
        source, op = self._source, self._begin()
        name, view = self._resolve(view_or_name, op)
        if view.dtype == VALUE:
            if out is not None:
                raise DtypeError(f"{name!r} is a plain value. Pass no `out`.")
            stored = view.parts[0].info.name
            if stored not in self._values:
                self._values[stored] = source.read([view], op=op)[0]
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
        op = self._begin()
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
        group: GroupSpec | Literal[False] | None = None,
    ) -> PullReport:
        """Fill a state dict or a module in place with this version, as `Reader.pull` does.

        It uses the pin's prefix, and all that it reads must be pinned. `newer_than` is the report
        of the pull whose version the target holds now, which makes that version a delta's base.

        All members of `group` call it, and all raise unless their pins have one version. By default
        the group is the ranks that share a sharded target. False pulls alone.
        """

        def run(agreement: Agreement | None) -> PullReport:
            wanted, op = wanted_versions(None, self.version, newer_than), self._begin()
            if agreement is not None:
                self._check_same_version(agreement, op)
            pull = Pull(self._source, self._bindings, items, self._prefix, mapping, cast, op)
            with Loading(self._own_steps) as loading:
                return pull.run(op, wanted, newer_than, None, agreement, loading)

        items = TargetItems(target)
        # A checkpoint has only one version.
        is_space = isinstance(self._source, SpacePin)
        return in_group(group_for(items, group) if is_space else None, run)

    def verify(self, target: Target, mapping: NameMap | None = None, cast: bool = False) -> int:
        """Check that a target holds this version, as `Reader.verify` does, with the pin's prefix.

        Any process may call it alone. A checkpoint's tensors are read for it, one at a time.
        """
        wanted, op = wanted_versions(version=self.version), self._begin()
        return verify(self._source, self._bindings, target, self._prefix, mapping, cast, wanted, op)

    def _check_same_version(self, group: Agreement, op: Operation) -> None:
        try:
            pins = group.exchange([self.version, self.run_id], op) or []
        except PeerUnavailableError as error:
            raise PeerUnavailableError(
                f"{error} A rank that pins later may be waiting for an update that this pin "
                "delays. Pass the ranks' group to pin(group=), so that they pin together."
            ) from None
        if any(pin != pins[0] for pin in pins):
            versions = [version for version, _ in pins]
            runs = " of different runs" if len({str(run) for _, run in pins}) > 1 else ""
            raise VersionConflictError(
                f"The ranks that pull this target have pinned the versions {versions}{runs}, so "
                "nothing was written. Pass their group to pin(group=), so that they pin one."
            )

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(
                f"Version {self.version} is pinned no longer. Read it inside the `with` block of "
                "pin(), or pin again."
            )

    def _begin(self) -> Operation:
        """Start a call, which counts as a use of the pin."""
        self._check_open()
        return self._source.begin()

    def _resolve(self, wanted: str | RemoteTensor, op: Operation) -> tuple[str, View]:
        if isinstance(wanted, RemoteTensor):
            if not self._source.owns(wanted):
                raise LayoutError(f"{wanted!r} is not a view of {self._source}, which is pinned.")
            view = fixed_view(wanted)
            if view is None:
                view = View.whole(self._source.catalog(op).describe([wanted.name], op)[0])
            return wanted.name, view
        expect(wanted, str, "view_or_name")
        if wanted not in self._views:
            has_prefix = self._prefix and wanted.startswith(self._prefix)
            without = f" They do not have the prefix {self._prefix!r}." if has_prefix else ""
            raise TensorNotFoundError(f"{wanted!r} is not among the pin's names().{without}")
        return wanted, self._views[wanted]

    def _stream(
        self, items: list[tuple[str, View]], op: Operation
    ) -> Iterator[tuple[str, torch.Tensor]]:
        def fetch(batch: list[tuple[str, View]]) -> _Fetched:
            names, views = zip(*batch)
            self._check_open()
            op.progressed()
            return deque(zip(names, self._source.read(views, op=op)))

        batches = prefetch(map(fetch, _batches(items)), "spaces-read", ahead=1, abort=op.cancel)
        try:
            self._streams[op] = batches
            for batch in batches:
                while batch:
                    self._begin()
                    yield batch.popleft()
        except CancelledError:
            self._check_open()
            raise
        finally:
            self._streams.pop(op, None)
            batches.close()
        # The end of the block also ends `batches`, which must not look like the last tensor.
        self._check_open()

    def _close(self) -> None:
        self._is_closed = True
        for op, batches in list(self._streams.items()):
            op.cancel()
            # It cannot be closed while another thread waits in it. That thread then raises.
            with suppress(ValueError):
                batches.close()


def group_for(items: TargetItems, group: GroupSpec | Literal[False] | None) -> GroupSpec | None:
    """The group that a pull's `group` argument stands for."""
    if group is None:
        leaves, module = items.found
        return group_of(leaves.values(), module)
    return None if group is False else group


@contextmanager
def handed_out(pinned: Pinned) -> Iterator[Pinned]:
    """Let the user read a pin for the length of the block."""
    try:
        yield pinned
        pinned._close()  # noqa: SLF001
    except BaseException:
        pinned._close()  # noqa: SLF001
        raise


def pin_listed(
    source: SpaceSource,
    list_views: Callable[[], dict[str, View]],
    op: Operation,
    wanted: VersionConstraint,
    group: Agreement | None,
    stack: ExitStack,
) -> tuple[SpacePin, dict[str, View]]:
    """Pin, until `stack` closes, views whose names and shapes may change during the wait."""
    while True:
        op.check_cancelled = None if group is None else group.check
        source.catalog(op, fresh=False)
        listed = list_views()
        pin = SpacePin(source.client, list(listed.values()), op, wanted, group)
        try:
            stack.enter_context(pin.held())
        except LayoutError:
            if not op.remaining() or list_views() == listed:
                raise
            continue
        if list_views() == listed:
            if group is None or group.finish(op):
                return pin, listed
        elif not op.remaining():
            raise VersionConflictError(
                f"The names or shapes in {source} kept changing for {op.timeout:g} s. Pin a "
                "longer prefix, or only some `views`."
            )
        stack.close()


def views_to_pin(
    source: Source, prefix: str, views: Mapping[str, RemoteTensor] | None, op: Operation
) -> dict[str, View]:
    """The user's `views`, or else all that is under `prefix`. It waits for a first name."""
    expect(prefix, str, "prefix")
    if views is not None:
        expect(views, Mapping, "views")
        for name, view in views.items():
            if not (isinstance(view, RemoteTensor) and source.owns(view)):
                raise ArgumentError(
                    f"`views` gives {name!r} something that is no view of {source}."
                )
        return {name: view_of(view, op) for name, view in views.items()}
    catalog = source.catalog(op)
    advice = "If the other ranks hold all that you need, pass `views`."
    catalog.check_no_name_is_hidden(prefix, advice)
    catalog.await_names(lambda: [] if catalog.names(prefix) else [prefix + "*"], op)
    infos = catalog.describe(sorted(catalog.names(prefix)), op)
    return {info.name.removeprefix(prefix): View.whole(info) for info in infos}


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

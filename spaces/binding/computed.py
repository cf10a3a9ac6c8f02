"""Sources that a pull computes from views, such as merged LoRA weights or quantized ones."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from spaces.adapters.leaves import is_leaf, localize, memory_key
from spaces.adapters.overlap import overlapping
from spaces.adapters.shards import LocalShards
from spaces.binding.target import Origin
from spaces_client.client import Client
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.engine import Batch
from spaces_client.read.meter import Meter
from spaces_client.tensor import RemoteTensor, client_of, fixed_view, view_of
from spaces_core.device import devices
from spaces_core.device.copying import copy_all
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.errors import ArgumentError, DtypeError, LayoutError, VersionConflictError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import allocate, part_of, torch_dtype
from spaces_core.threads.operation import Operation


@dataclass(frozen=True, eq=False)
class Computed:
    """What `apply` gives. It is of use only in a pull's mapping."""

    fn: Callable[..., torch.Tensor]
    args: tuple[Any, ...]


def apply(fn: Callable[..., torch.Tensor], *args: Any) -> Computed:
    """A source for a pull's mapping: `fn(*args)`, with tensors in place of the views among them.

    Those have the pull's version, and lie on the target's device. Nothing is fetched until then.
    """
    if not callable(fn):
        raise ArgumentError(f"apply takes a function first, not a {type(fn).__name__}.")
    if any(isinstance(arg, Computed) for arg in args):
        raise ArgumentError("apply cannot take the result of apply. Call both functions in one.")
    if not any(isinstance(arg, RemoteTensor) for arg in args):
        raise ArgumentError("apply needs a view among its arguments, as in apply(fn, view).")
    return Computed(fn, args)


class _Entry:
    def __init__(self, name: str, local: LocalShards, source: Computed, op: Operation) -> None:
        self.label, self.source = f"The target {name!r}", source
        self.local = local
        for _, tensor in self.local.boxes:
            targets.check_writable(tensor, self.label)
        self.device = next((tensor.device for _, tensor in self.local.boxes), devices.CPU)
        remote = {at: arg for at, arg in enumerate(source.args) if isinstance(arg, RemoteTensor)}
        self.views = {at: view_of(arg, op) for at, arg in remote.items()}
        if any(view.dtype == VALUE for view in self.views.values()):
            raise DtypeError(f"{self.label} is computed from a plain value. apply takes tensors.")

    def write(self, result: object, cast: bool) -> None:
        (shape, dtype, boxes), gave = self.local, "but its function gave"
        if not isinstance(result, torch.Tensor):
            raise LayoutError(f"{self.label} needs a tensor, {gave} a {type(result).__name__}.")
        if result.shape != shape:
            raise LayoutError(f"{self.label} has shape {list(shape)}, {gave} {list(result.shape)}.")
        if result.dtype != dtype and not cast:
            raise DtypeError(f"{self.label} is {dtype}, {gave} {result.dtype}. Pass cast=True.")
        devices.wait(devices.record(devices.devices_of([result, *(t for _, t in boxes)])))
        targets.mark_written([tensor for _, tensor in boxes])
        copy_all((tensor, part_of(result, Box.whole(shape), box)) for box, tensor in boxes)


def _origins_of(tensor: RemoteTensor) -> list[Origin]:
    """The ways in which a mapping can ask for the same elements."""
    if (view := fixed_view(tensor)) is None:
        return [tensor.name]
    infos = (part.info for part in view.parts[:1])
    return [view, *(info.name for info in infos if view == View.whole(info))]


def _nbytes(view: View) -> int:
    return view.numel * ITEMSIZE[view.dtype]


class ComputedTargets:
    """The entries of one pull that have such sources. Each view is fetched once."""

    def __init__(
        self,
        client: Client,
        items: Mapping[str, Any],
        sources: Mapping[str, Computed],
        others: Mapping[str, Origin],
    ) -> None:
        """`others` are the sources of the rest of the `items` that the pull fills."""
        self._client, self._sources, self.others = client, dict(sources), dict(others)
        given = [
            a for source in sources.values() for a in source.args if isinstance(a, RemoteTensor)
        ]
        if any(client_of(view) is not client for view in given):
            raise LayoutError("The mapping gives apply a view of another space.")
        for name in (name for name in sources if not is_leaf(items[name])):
            raise DtypeError(f"The target {name!r} is not a tensor, so apply cannot fill it.")
        leaves = (name for name in (*others, *sources) if is_leaf(items[name]))
        self._locals = {name: localize(items[name], f"The target {name!r}") for name in leaves}
        alone = self._locals.keys() - self._check_shared_memory(items)
        # What a function is given anyway need not be fetched again.
        by_origin = {origin: view for view in given for origin in _origins_of(view)}
        for name, origin in others.items():
            if origin in by_origin and name in alone and self._locals[name].dtype.is_floating_point:
                self._sources[name] = Computed(torch.detach, (by_origin[self.others.pop(name)],))
        self._unbound = {view.name: None for view in given if fixed_view(view) is None}
        self._entries: list[_Entry] = []
        # The entry that was computed last, and its seconds.
        self._last: tuple[_Entry, float] | None = None

    def _check_shared_memory(self, items: Mapping[str, Any]) -> set[str]:
        """Gives the names that have some in common. A computed one may only be tied to its like."""
        parts = [(name, part) for name, local in self._locals.items() for _, part in local.boxes]
        shared: set[str] = set()
        for group in overlapping([part for _, part in parts]):
            shared.update(names := dict.fromkeys(parts[at][0] for at in group))
            for first in [name for name in names if name in self._sources][:1]:
                for name in names.keys() - {first}:
                    tied = memory_key(items[name]) == memory_key(items[first])
                    if not tied or self._sources.get(name) is not self._sources[first]:
                        raise LayoutError(
                            f"The targets {first!r} and {name!r} share memory, which apply fills. "
                            f"Map {name!r} to None."
                        )
        return shared

    def raise_if_slower_than(self, lease: float) -> None:
        if self._last is not None and (seconds := self._last[1]) > 2 * lease / 3:
            raise VersionConflictError(
                f"{self._last[0].label} took {seconds:.3g} s to compute, and the pull lost its "
                f"version meanwhile. Raise SPACES_LEASE, which is {lease:g} s."
            )

    def bind(self, op: Operation) -> list[View]:
        """Gives the views that it will read."""
        self._client.locator.describe_all(self._unbound, op)
        entries = (_Entry(name, self._locals[name], s, op) for name, s in self._sources.items())
        # Those that share their largest view come together, so that it is soon let go.
        by_view: dict[View, list[_Entry]] = {}
        for entry in entries:
            if entry.local.boxes:
                by_view.setdefault(max(entry.views.values(), key=_nbytes), []).append(entry)
        self._entries = [entry for some in by_view.values() for entry in some]
        views = list(dict.fromkeys(v for entry in self._entries for v in entry.views.values()))
        self.nbytes = sum(map(_nbytes, views))
        return views

    def fill(self, read: Callable[[Batch, int], None], cast: bool, meter: Meter) -> None:
        """`read` is also told how many bytes are to come after that batch."""
        uses = Counter((v, e.device) for e in self._entries for v in set(e.views.values()))
        fetched: dict[tuple[View, torch.device], torch.Tensor] = {}
        left = self.nbytes
        for entry in self._entries:
            keys = {at: (view, entry.device) for at, view in entry.views.items()}
            new = [key for key in dict.fromkeys(keys.values()) if key not in fetched]
            views = [view for view, _ in new]
            blanks = [allocate(v.shape, torch_dtype(v.dtype), entry.device) for v in views]
            read(Batch(views, blanks, new=True), left := max(0, left - sum(map(_nbytes, views))))
            fetched.update(zip(new, blanks))
            uses.subtract(set(keys.values()))
            # A function may change its arguments, which a later one still needs.
            given = {
                k: fetched[k].clone() if uses[k] else fetched.pop(k) for k in set(keys.values())
            }
            args = [given[keys[at]] if at in keys else a for at, a in enumerate(entry.source.args)]
            started = time.monotonic()
            with torch.no_grad():
                entry.write(entry.source.fn(*args), cast)
            meter.busy_seconds += (seconds := time.monotonic() - started)
            self._last = entry, seconds
            del blanks, given, args

"""Sources that a pull computes from views, such as merged LoRA weights or quantized ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from spaces.adapters.leaves import Leaf, is_leaf, localize, memory_key
from spaces_client.client import Client
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.engine import Batch
from spaces_client.runtime.operation import Operation
from spaces_client.tensor import RemoteTensor, client_of, view_of
from spaces_core.boxes import Box
from spaces_core.dtypes import ITEMSIZE, VALUE, dtype_name
from spaces_core.errors import ArgumentError, DtypeError, LayoutError
from spaces_core.manifest import TensorInfo
from spaces_core.system import devices
from spaces_core.system.copying import copy_all
from spaces_core.system.tensors import allocate, part_of, torch_dtype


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
    def __init__(self, name: str, leaf: Leaf, source: Computed, op: Operation) -> None:
        self.label, self.source = f"The target {name!r}", source
        self.local = localize(leaf, self.label)
        for _, tensor in self.local.boxes:
            targets.check_writable(tensor, self.label)
        self.device = next((tensor.device for _, tensor in self.local.boxes), devices.CPU)
        remote = {at: arg for at, arg in enumerate(source.args) if isinstance(arg, RemoteTensor)}
        self.views = {at: view_of(arg, op) for at, arg in remote.items()}
        if any(view.dtype == VALUE for view in self.views.values()):
            raise DtypeError(f"{self.label} is computed from a plain value. apply takes tensors.")

    def write(self, result: object, cast: bool) -> None:
        if not isinstance(result, torch.Tensor):
            raise LayoutError(f"{self.label} needs a tensor, but got a {type(result).__name__}.")
        shape, dtype, boxes = self.local
        info = TensorInfo("", tuple(result.shape), dtype_name(result.dtype))
        advice = None if cast else "Pass cast=True to convert the values."
        targets.check_match(shape, dtype, info, self.label, advice)
        devices.wait(devices.record(devices.devices_of([result, *(t for _, t in boxes)])))
        targets.mark_written([tensor for _, tensor in boxes])
        copy_all((tensor, part_of(result, Box.whole(shape), box)) for box, tensor in boxes)


def _nbytes(view: View) -> int:
    return view.numel * ITEMSIZE[view.dtype]


class ComputedTargets:
    """The entries of one pull that have such sources. Each view is fetched once."""

    def __init__(
        self, client: Client, items: Mapping[str, Any], sources: Mapping[str, Computed]
    ) -> None:
        """`items` has all of the target's entries that the pull fills."""
        self._items, self._sources = items, dict(sources)
        for name, source in sources.items():
            if not is_leaf(items[name]):
                raise DtypeError(f"The target {name!r} is not a tensor, so apply cannot fill it.")
            if any(isinstance(a, RemoteTensor) and client_of(a) is not client for a in source.args):
                raise LayoutError(f"The mapping gives {name!r} a view of another space.")
        firsts = {memory_key(items[name]): name for name in sources}
        for name, item in items.items():
            if is_leaf(item) and (first := firsts.get(memory_key(item), name)) != name:
                if sources.get(name) is not sources[first]:
                    raise LayoutError(
                        f"The targets {first!r} and {name!r} are one tensor, which apply fills. "
                        f"Map {name!r} to None."
                    )
                del self._sources[name]
        self._entries: list[_Entry] = []

    def bind(self, op: Operation) -> list[View]:
        """Gives the views that it will read."""
        entries = (_Entry(name, self._items[name], s, op) for name, s in self._sources.items())
        # Those that share their largest view come together, so that it is soon let go.
        by_view: dict[View, list[_Entry]] = {}
        for entry in entries:
            if entry.local.boxes:
                by_view.setdefault(max(entry.views.values(), key=_nbytes), []).append(entry)
        self._entries = [entry for some in by_view.values() for entry in some]
        views = list(dict.fromkeys(v for entry in self._entries for v in entry.views.values()))
        self.nbytes = sum(map(_nbytes, views))
        return views

    def fill(self, read: Callable[[Batch, int], None], cast: bool) -> None:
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
            with torch.no_grad():
                entry.write(entry.source.fn(*args), cast)
            del blanks, given, args

"""`apply`: entries that are computed from views, such as merged LoRA weights or quantized ones."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from spaces.binding.target import LocalTarget
from spaces.sources.source import Source
from spaces_client.plan.views import View
from spaces_client.readable import Batch, Meter, computing, targets
from spaces_client.tensor import RemoteTensor
from spaces_core.device import devices
from spaces_core.device.copying import copy_all
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import (
    ArgumentError,
    DtypeError,
    LayoutError,
    VersionConflictError,
    VersionGoneError,
)
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import allocate, part_of, torch_dtype
from spaces_core.threads.operation import Operation


@dataclass(frozen=True, eq=False)
class Computed:
    """The result of `apply`. It is of use only in the mapping of a pull or a load."""

    fn: Callable[..., torch.Tensor]
    args: tuple[Any, ...]

    @property
    def views(self) -> list[RemoteTensor]:
        return [arg for arg in self.args if isinstance(arg, RemoteTensor)]

    def call(self, tensors: Sequence[torch.Tensor]) -> object:
        """Call the function with these tensors in place of its `views`."""
        given = iter(tensors)
        return self.fn(*(next(given) if isinstance(a, RemoteTensor) else a for a in self.args))


def apply(fn: Callable[..., torch.Tensor], *args: Any) -> Computed:
    """Describe an entry that a pull or a load computes as `fn(*args)`. Put it in the `mapping`.

    Any process may call this, and nothing is fetched yet. During the pull or the load, `fn` gets a
    tensor in place of each view among `args`, and the other arguments as they are. Those tensors
    have one version, lie on the target's device, and are `fn`'s to change. `fn` must return the
    entry's whole shape, and is called again if the read has to start over.
    """
    if not callable(fn):
        raise ArgumentError(f"apply takes a function first, not a {type(fn).__name__}.")
    if any(isinstance(arg, Computed) for arg in args):
        raise ArgumentError("apply cannot take the result of apply. Call both functions in one.")
    if not any(isinstance(arg, RemoteTensor) for arg in args):
        raise ArgumentError("apply needs a view among its arguments, as in apply(fn, view).")
    return Computed(fn, args)


class ComputedEntry(NamedTuple):
    """An entry of a target that is filled from whole views, which are fetched first."""

    name: str
    inputs: tuple[View, ...]
    # The indices of the target's windows that take their parts of the result.
    windows: list[int]


def nbytes_of(view: View) -> int:
    return view.numel * ITEMSIZE[view.dtype]


class Computation(NamedTuple):
    """Fills the computed entries of one pull or load."""

    target: LocalTarget
    tensors: Sequence[torch.Tensor]
    # An entry that has no function here is a plain copy of its one input.
    functions: Mapping[str, Computed]
    cast: bool

    def run(
        self, entries: Sequence[ComputedEntry], pin: Source, op: Operation, meter: Meter
    ) -> None:
        """Each view is fetched once for a device, and is let go after its last use."""
        outs = [self.target.open(entry.windows, self.tensors) for entry in entries]
        needs = [[(view, out[0].device) for view in e.inputs] for e, out in zip(entries, outs)]
        uses = Counter(key for keys in needs for key in set(keys))
        fetched: dict[tuple[View, torch.device], torch.Tensor] = {}
        last_name, last_seconds = "", 0.0
        for entry, out, keys in zip(entries, outs, needs):
            new = [key for key in dict.fromkeys(keys) if key not in fetched]
            try:
                fetched.update(zip(new, _fetch([v for v, _ in new], out[0].device, pin, op, meter)))
            except VersionGoneError:
                _blame_if_slow(last_name, last_seconds, pin.ttl)
                raise
            uses.subtract(set(keys))
            # A function may change its arguments, so it gets a copy of any that is needed again.
            given = {k: fetched[k].clone() if uses[k] else fetched.pop(k) for k in set(keys)}
            started = time.monotonic()
            compute = partial(self._compute, entry, [given[key] for key in keys], out)
            with torch.no_grad():
                if meter.activity is None:
                    compute()
                else:
                    meter.activity.spend(computing(self._place_of(entry)), compute)
            last_name, last_seconds = entry.name, time.monotonic() - started
            meter.busy_seconds += last_seconds
            del given, compute

    def _place_of(self, entry: ComputedEntry) -> str:
        """Names the code that computes an entry, for `spaces top`."""
        if entry.name not in self.functions:
            return "its conversions"
        fn = self.functions[entry.name].fn
        fn = fn.func if isinstance(fn, partial) else fn
        return f"its apply function {getattr(fn, '__name__', type(fn).__name__)}"

    def _compute(
        self, entry: ComputedEntry, inputs: list[torch.Tensor], out: list[torch.Tensor]
    ) -> None:
        computed = self.functions.get(entry.name)
        result = inputs[0] if computed is None else computed.call(inputs)
        shape, dtype, _ = self.target.leaves[entry.name]
        label, gave = f"The target {entry.name!r}", "but its function gave"
        if not isinstance(result, torch.Tensor):
            raise LayoutError(f"{label} needs a tensor, {gave} a {type(result).__name__}.")
        if result.shape != shape:
            raise LayoutError(f"{label} has shape {list(shape)}, {gave} {list(result.shape)}.")
        if result.dtype != dtype and not self.cast:
            raise DtypeError(f"{label} is {dtype}, {gave} {result.dtype}. Pass cast=True.")
        write(result, [(self.target.windows[at].box, part) for at, part in zip(entry.windows, out)])


def write(whole: torch.Tensor, parts: Sequence[tuple[Box, torch.Tensor]]) -> None:
    """Give each local part of an entry its box of a tensor that has just been computed."""
    out = [part for _, part in parts]
    devices.wait(devices.record(devices.devices_of([whole, *out])))
    targets.mark_written(out)
    copy_all((part, part_of(whole, Box.whole(tuple(whole.shape)), box)) for box, part in parts)


def _fetch(
    views: list[View], device: torch.device, pin: Source, op: Operation, meter: Meter
) -> list[torch.Tensor]:
    tensors = [allocate(view.shape, torch_dtype(view.dtype), device) for view in views]
    meter.bytes_ahead = max(0, meter.bytes_ahead - sum(map(nbytes_of, views)))
    op.progressed()
    pin.fill(Batch(views, tensors, new=True), op, meter=meter, once=True)
    return tensors


def _blame_if_slow(name: str, seconds: float, ttl: float) -> None:
    """A function that outlasts the pin would lose the version in every further attempt, too."""
    if seconds > 2 * ttl / 3:
        raise VersionConflictError(
            f"The target {name!r} took {seconds:.3g} s to compute, and the read lost its version "
            f"meanwhile. Raise SPACES_LEASE, which is {ttl:g} s."
        ) from None

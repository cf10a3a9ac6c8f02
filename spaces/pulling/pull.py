"""Fills a state dict or a module from a space, as one batch at one version."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import modules, values
from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.hooks import Loading
from spaces.adapters.leaves import PLAIN, Leaf, flatten, is_leaf, places_in
from spaces.binding.computed import Computed, ComputedTargets
from spaces.binding.matching import BindingCache, PullBinding
from spaces.binding.target import LISTED, Origin, PullSpec, PullTarget
from spaces.group import agreement
from spaces.group.store import GroupCall
from spaces.pulling.report import PullReport
from spaces_client.client import Client
from spaces_client.plan.views import View
from spaces_client.read.engine import Batch, Outcome
from spaces_client.read.hold import Hold, key_of
from spaces_client.read.meter import Meter, Progress
from spaces_client.read.rules import VersionConstraint
from spaces_client.tensor import RemoteTensor, client_of, fixed_view
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, LayoutError, SpacesError, VersionGoneError
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.threads.interrupts import with_cleanup
from spaces_core.threads.operation import Operation
from spaces_core.wording import abbreviate, warn

MappedSource = str | RemoteTensor | Computed | None
NameMap = Mapping[str, MappedSource] | Callable[[str], MappedSource]
Target = Mapping[Any, Any] | nn.Module
# What was read, and the names that were not.
_Pulled = tuple[Outcome, list[str]]


class TargetItems:
    """A target's leaves and plain values by name. They are looked for once, when first needed."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._found: tuple[Mapping[str, Any], modules.ModuleState | None] | None = None

    @property
    def found(self) -> tuple[Mapping[str, Any], modules.ModuleState | None]:
        if self._found is None:
            if isinstance(self.target, nn.Module):
                contents = modules.contents(self.target)
                self._found = contents.leaves, contents
            elif isinstance(self.target, Mapping):
                self._found = flatten(self.target), None
            else:
                kind = type(self.target).__name__
                raise LayoutError(f"pull fills a module or a state dict, not a {kind}.")
        return self._found


class Pull:
    """Made on the caller's thread, so the target's tensors are the ones it held at the call."""

    def __init__(
        self,
        client: Client,
        bindings: BindingCache,
        given: TargetItems,
        prefix: str,
        mapping: NameMap | None,
        cast: bool,
        op: Operation | None = None,
    ) -> None:
        expect(prefix, str, "prefix")
        self._started = time.perf_counter()
        self._client, self._bindings = client, bindings
        target, (items, module) = given.target, given.found
        origins, self._computed = None, None
        if mapping is not None:
            origins, computed = _origins(client, items, prefix, mapping)
            if computed:
                self._computed = ComputedTargets(client, items, computed, origins)
                origins = self._computed.others
            if len(origins) < len(items):
                items = {name: items[name] for name in origins}
        leaves: Mapping[str, Leaf] = items
        # Where each plain value goes: a container, and a key in it.
        self._places: dict[str, tuple[Any, Any]] = {}
        if not isinstance(target, nn.Module) and not PLAIN.issuperset(map(type, items.values())):
            leaves = {name: item for name, item in items.items() if is_leaf(item)}
            if len(leaves) < len(items):
                self._places = _places(target, [n for n in items if n not in leaves])
        pointers = TensorPointers(leaves.values())
        self._pointers, self._tensors = pointers, pointers.tensors
        spec = PullSpec(list(leaves), list(self._places), prefix, origins, cast)
        self._binding = bindings.find(spec, pointers)
        if self._binding is not None:
            self._target = self._binding.target
        else:
            step = partial(client.locator.step, op) if op else lambda: None
            self._target = PullTarget(spec, leaves, pointers, step)
        if module is not None:
            module.prepare_for_writes()
        if isinstance(target, nn.Module):
            self._target.buffers.repair(target)

    def run(
        self,
        op: Operation,
        wanted: VersionConstraint,
        earlier: PullReport | None,
        progress: Progress | None,
        group: GroupCall | None,
        loading: Loading,
    ) -> PullReport:
        """`earlier` says what the target holds."""
        self._holds = None if earlier is None else Outcome(earlier.version, earlier.run_id)
        self._op, self._wanted, self._group = op, wanted, group
        self._meter = Meter(progress, partial(loading.begin, self._pointers))
        if progress is not None and not callable(progress):
            raise ArgumentError(f"`progress` must be a function of two numbers, not {progress!r}.")
        op.guard = None if group is None else group.check
        # Relays choose the same holders only if they know of the same ones.
        self._client.locator.meet_everyone(op, again=self._client.offers is not None)
        try:
            while True:
                outcome, unused = self._once()
                self._meter.finish()
                if group is None or group.finish(op):
                    break
                self._meter.start_over()
                op.set_back()
        except SpacesError as error:
            if self._meter.attempts:
                error.args = (f"{error} The target is incomplete: pull again before using it.",)
            raise
        if group is None and not self._meter.bytes_by_route and outcome.version > wanted.least:
            # No holder was asked, so nothing newer than the earlier report is known.
            outcome = outcome._replace(version=outcome.version - 1)
        meter, seconds = self._meter, time.perf_counter() - self._started
        return PullReport(
            outcome.version,
            dict(meter.bytes_by_route),
            seconds,
            unused,
            outcome.run_id,
            waited=max(0.0, seconds - meter.busy_seconds),
            attempts=meter.attempts,
            wire_bytes=meter.wire_bytes,
        )

    def _once(self) -> _Pulled:
        client, op = self._client, self._op
        if self._binding and self._binding.is_current(client.directory):
            # The shapes that it was made for may be stale, which the long way finds out.
            with suppress(LayoutError):
                if pulled := self._fetch(self._binding):
                    return pulled
        while True:
            chosen = self._target.await_choice(client, op)
            names = dict.fromkeys(o for o in chosen.values() if isinstance(o, str))
            if pulled := client.with_infos(names, op, partial(self._bind, chosen)):
                return pulled

    def _bind(self, chosen: dict[str, Origin], infos: list[TensorInfo]) -> _Pulled | None:
        step = partial(self._client.locator.step, self._op)
        return self._fetch(PullBinding(self._target, chosen, infos, step))

    def _fetch(self, binding: PullBinding) -> _Pulled | None:
        """None if the read brought the news that tied names no longer have one source."""
        client = self._client
        if binding.truncated:
            warn(
                f"cast=True drops the fractions of {abbreviate(binding.truncated)}, so small "
                "weights become zeros. To quantize, pull into floats and scale them."
            )
        batch, packed = binding.batch(self._tensors)
        batch.holds = self._holds
        inputs = [] if self._computed is None else self._computed.bind(self._op)
        self._meter.start_over()
        if self._group is None and not inputs:
            outcome = client.engine.read(batch, self._op, self._wanted, meter=self._meter)
        else:
            outcome = self._read_held(batch, inputs)
        if binding.skips_ties:
            client.locator.catch_up(self._op)
            if not binding.ties_hold(client.directory):
                return None
        binding.write_rest(self._tensors, batch)
        for name, data in packed.items():
            container, key = self._places[name]
            container[key] = values.unpack(data, name)
        self._bindings.keep(binding)
        unused = binding.unused(client.directory)
        if used := {part.info.name for view in inputs for part in view.parts}:
            unused = [name for name in unused if name not in used]
        return outcome, unused

    def _read_held(self, batch: Batch, inputs: list[View]) -> Outcome:
        """Choose the version first, as it must serve other processes or several batches."""
        client, op, wanted, key = self._client, self._op, self._wanted, batch.key
        if inputs:
            views, layouts = key_of(inputs)
            key = key[0] + views, key[1] + layouts
        while True:
            if self._group is not None:
                wanted = agreement.meet(self._group, self._wanted, op)
            hold = Hold(client.engine, key, op, wanted)
            outcome = with_cleanup(partial(self._read_in, hold, batch), hold.pins.release)
            if outcome is not None:
                return outcome
            self._meter.start_over()

    def _read_in(self, hold: Hold, batch: Batch) -> Outcome | None:
        """None if the version was lost, and another will do."""
        op, meter, computed = self._op, self._meter, self._computed

        def read(inputs: Batch, bytes_ahead: int) -> None:
            meter.bytes_ahead = bytes_ahead
            op.progressed()
            hold.pins.renew()
            hold.read(inputs, op, meter)

        agreed = None
        try:
            if self._group is not None:
                agreed = agreement.agree(self._group, hold, op)
            outcome = hold.settle(agreed)
            meter.bytes_ahead = 0 if computed is None else computed.nbytes
            hold.read(batch, op, meter, once=computed is not None)
            if computed is not None:
                computed.fill(read, self._target.spec.cast, meter)
            return outcome
        except VersionGoneError:
            hold.pins.raise_if_broken()
            if computed is not None:
                computed.raise_if_slower_than(hold.lease_seconds)
            if self._wanted.exact or not op.remaining():
                raise
        op.set_back()
        hold.pins.await_room()
        return None


def _origins(
    client: Client, items: Mapping[str, Any], prefix: str, mapping: NameMap
) -> tuple[dict[str, Origin], dict[str, Computed]]:
    """The source of each item that the mapping does not skip, with the computed ones apart."""
    sources: Sequence[MappedSource]
    if isinstance(mapping, Mapping):
        if strays := mapping.keys() - items.keys():
            raise LayoutError(
                f"The mapping names {sorted(strays, key=str)[:LISTED]}, which the target does not "
                "have. Its keys are the target's names."
            )
        sources = [mapping.get(name, prefix + name) for name in items]
    elif callable(mapping):
        sources = list(map(mapping, items))
    else:
        raise ArgumentError(
            f"`mapping` must be a dict or a function, not {type(mapping).__name__}. Check the "
            "order of the arguments."
        )
    origins: dict[str, Origin] = {}
    computed: dict[str, Computed] = {}
    for name, source in zip(items, sources):
        if isinstance(source, Computed):
            computed[name] = source
        elif isinstance(source, RemoteTensor):
            if client_of(source) is not client:
                raise LayoutError(f"The mapping gives {name!r} a view of another space.")
            origins[name] = fixed_view(source) or source.name
        elif source is not None:
            check_name(source)
            origins[name] = source
    return origins, computed


def _places(target: Mapping[Any, Any], names: list[str]) -> dict[str, tuple[Any, Any]]:
    everything = places_in(target)
    places = {name: everything[name] for name in names}
    for name, (container, key) in places.items():
        if not isinstance(container, (MutableMapping, MutableSequence)):
            raise LayoutError(
                f"The target {name!r} is a plain value in a {type(container).__name__}, where it "
                "cannot be replaced. Use a list or a dict, or map it to None."
            )
        if isinstance(container[key], (nn.Module, torch.optim.Optimizer, RemoteTensor)):
            raise LayoutError(
                f"The target {name!r} is a {type(container[key]).__name__}. A state dict to pull "
                "into holds tensors and plain values."
            )
    return places

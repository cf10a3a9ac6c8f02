"""Fills a state dict or a module from a space, as one batch at one version."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import modules, values
from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.leaves import PLAIN, Leaf, flatten, is_leaf, places_in
from spaces.read.matching import BindingCache, PullBinding
from spaces.read.target import LISTED, Origin, PullSpec, PullTarget
from spaces_client.client import Client
from spaces_client.runtime.operation import Operation
from spaces_client.tensor import RemoteTensor, client_of, fixed_view
from spaces_core.arguments import expect, integer
from spaces_core.errors import ArgumentError, LayoutError, SpacesError
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.wording import some, warn

MappedSource = str | RemoteTensor | None
NameMap = Mapping[str, MappedSource] | Callable[[str], MappedSource]
Target = Mapping[Any, Any] | nn.Module


@dataclass(frozen=True)
class PullReport:
    """What a pull did."""

    version: int
    bytes_by_route: dict[str, int]
    seconds: float
    # The names under the prefix that the pull did not read.
    unused: list[str]


class Pull:
    """Made on the caller's thread, so the target's tensors are the ones it held at the call."""

    def __init__(
        self,
        client: Client,
        bindings: BindingCache,
        target: Target,
        prefix: str,
        mapping: NameMap | None,
        cast: bool,
        op: Operation | None = None,
    ) -> None:
        expect(prefix, str, "prefix")
        self._started = time.perf_counter()
        self._client, self._bindings = client, bindings
        self._touched = False
        items, module = _items(target)
        origins = None if mapping is None else _origins(client, items, prefix, mapping)
        if origins is not None and len(origins) < len(items):
            items = {name: items[name] for name in origins}
        leaves: Mapping[str, Leaf] = items
        # Where each plain value goes: a container, and a key in it.
        self._places: dict[str, tuple[Any, Any]] = {}
        if not isinstance(target, nn.Module) and not PLAIN.issuperset(map(type, items.values())):
            leaves = {name: item for name, item in items.items() if is_leaf(item)}
            if len(leaves) < len(items):
                self._places = _places(target, [n for n in items if n not in leaves])
        pointers = TensorPointers(leaves.values())
        self._tensors = pointers.tensors
        spec = PullSpec(list(leaves), list(self._places), prefix, origins, cast)
        self._binding = bindings.find(spec, pointers)
        if self._binding is not None:
            self._target = self._binding.target
        else:
            step = partial(client.locator.step, op) if op else lambda: None
            self._target = PullTarget(spec, leaves, pointers, step)
        if module is not None:
            module.prepare_for_writes()

    def run(self, op: Operation, min_version: int | None) -> PullReport:
        client, floor = self._client, max(0, integer(min_version or 0, "min_version"))
        client.locator.meet_everyone(op)
        try:
            if self._binding and self._binding.is_current(client.directory):
                # The shapes that it was made for may be stale, which the long way finds out.
                with suppress(LayoutError):
                    if report := self._fetch(self._binding, op, floor):
                        return report
            while True:
                chosen = self._target.await_choice(client, op)
                names = dict.fromkeys(o for o in chosen.values() if isinstance(o, str))
                if report := client.with_infos(names, op, partial(self._bind, chosen, op, floor)):
                    return report
        except SpacesError as error:
            if self._touched:
                error.args = (f"{error} The target is incomplete: pull again before using it.",)
            raise

    def _bind(
        self, chosen: dict[str, Origin], op: Operation, floor: int, infos: list[TensorInfo]
    ) -> PullReport | None:
        step = partial(self._client.locator.step, op)
        return self._fetch(PullBinding(self._target, chosen, infos, step), op, floor)

    def _fetch(self, binding: PullBinding, op: Operation, floor: int) -> PullReport | None:
        """None if the read brought the news that tied names no longer have one source."""
        client = self._client
        if binding.truncated:
            warn(
                f"cast=True drops the fractions of {some(binding.truncated)}, so small weights "
                "become zeros. To quantize, pull into floats and scale them."
            )
        batch, packed = binding.batch(self._tensors)
        try:
            outcome = client.engine.read(batch, op, floor)
        finally:
            self._touched |= batch.touched
        if binding.skips_ties:
            client.locator.catch_up(op)
            if not binding.ties_hold(client.directory):
                return None
        binding.write_overlaps(self._tensors, batch)
        for name, data in packed.items():
            container, key = self._places[name]
            container[key] = values.unpack(data, name)
        self._bindings.keep(binding)
        unused = binding.unused(client.directory)
        return PullReport(*outcome, time.perf_counter() - self._started, unused)


def _items(target: Target) -> tuple[Mapping[str, Any], modules.ModuleState | None]:
    if isinstance(target, nn.Module):
        found = modules.contents(target)
        return found.leaves, found
    if not isinstance(target, Mapping):
        raise LayoutError(f"pull fills a module or a state dict, not a {type(target).__name__}.")
    return flatten(target), None


def _origins(
    client: Client, items: Mapping[str, Any], prefix: str, mapping: NameMap
) -> dict[str, Origin]:
    """The source of each item that the mapping does not skip."""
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
    for name, source in zip(items, sources):
        if isinstance(source, RemoteTensor):
            if client_of(source) is not client:
                raise LayoutError(f"The mapping gives {name!r} a view of another space.")
            origins[name] = fixed_view(source) or source.name
        elif source is not None:
            check_name(source)
            origins[name] = source
    return origins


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

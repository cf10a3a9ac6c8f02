"""The target of one pull: its tensors and plain values, and where each of them comes from."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, MutableSequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import modules
from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.leaves import PLAIN, flatten, is_leaf, places_in
from spaces.binding import conversions
from spaces.binding.binding import Binding, absent_names, tied_names
from spaces.binding.cache import BindingCache, KnownTarget, Naming, PullSpec
from spaces.binding.mapping import NameMap, resolve
from spaces.binding.target import LocalTarget
from spaces.sources.catalog import Catalog
from spaces.sources.source import Source
from spaces.sources.space import SpaceSource
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import expect
from spaces_core.errors import LayoutError
from spaces_core.limits import check_name
from spaces_core.threads.operation import Operation

Target = Mapping[Any, Any] | nn.Module


class TargetItems:
    """A target's leaves and plain values by name. They are looked for once, when first needed."""

    def __init__(self, target: Target, *, is_flat: bool = False) -> None:
        """`is_flat` says that the target is a dict of tensors, so that it needs no walk."""
        self.target, self.is_flat = target, is_flat

    @cached_property
    def found(self) -> tuple[Mapping[str, Any], modules.ModuleState | None]:
        """The items, and what else the walk through a module has found."""
        if isinstance(self.target, nn.Module):
            contents = modules.contents(self.target)
            return contents.leaves, contents
        if isinstance(self.target, Mapping):
            return self.target if self.is_flat else flatten(self.target), None
        kind = type(self.target).__name__
        raise LayoutError(f"pull fills a module or a state dict, not a {kind}.")


class PullTarget:
    """Made on the caller's thread, so its tensors are those that the target held at the call."""

    def __init__(
        self,
        source: Source,
        bindings: BindingCache,
        given: TargetItems,
        prefix: str,
        mapping: NameMap | None,
        cast: bool,
        op: Operation | None,
    ) -> None:
        expect(prefix, str, "prefix")
        self._source = source
        target, (items, contents) = given.target, given.found
        self._module = target if isinstance(target, nn.Module) else None
        mapped, self.functions = resolve(mapping, items, source)
        if None in mapped.values():
            items = {name: item for name, item in items.items() if mapped.get(name, "") is not None}
        self._leaves = items
        # Where each plain value goes: a container, and a key in it.
        self.places: dict[str, tuple[Any, Any]] = {}
        is_module = self._module is not None
        if not is_module and not given.is_flat and not PLAIN.issuperset(map(type, items.values())):
            self._leaves = {name: item for name, item in items.items() if is_leaf(item)}
            if len(self._leaves) < len(items):
                self.places = _places(target, [n for n in items if n not in self._leaves])
        self.pointers = TensorPointers(self._leaves.values())
        names, first_class = list(self._leaves), type(next(iter(self._leaves.values()), None))
        spec = PullSpec(names, list(self.places), prefix, mapped, cast, is_module, first_class)
        known = bindings.find(spec, self.pointers)
        if known is None:
            step = int if op is None else partial(source.catalog(op, fresh=False).step, op)
            known = KnownTarget(spec, LocalTarget(self._leaves, self.pointers, step))
        self.known = known
        if contents is not None:
            contents.prepare_for_writes()
        if self._module is not None:
            known.buffers.repair(self._module)

    def bind(self, naming: Naming, catalog: Catalog, op: Operation) -> Binding:
        known, step = self.known, partial(catalog.step, op)
        return Binding(known.local, naming.origins, catalog, known.spec.cast, step)

    def await_naming(self, catalog: Catalog, op: Operation) -> Naming:
        """Wait until every entry has an origin, under its own name or through a conversion."""
        naming = direct = Naming(self.known.spec.origins())
        for origin in direct.origins.values():
            if isinstance(origin, str):
                check_name(origin)
        must_convert = conversions.is_hugging_face_files(self._source)
        converted = cache(lambda layout: self._convert(direct, catalog))

        def missing() -> list[str]:
            nonlocal naming
            naming, names = direct, self._absent(direct, catalog)
            if self._module is not None and (names or must_convert):
                naming = converted(catalog.layout)
                names = self._absent(naming, catalog)
            return names

        catalog.await_names(missing, op)
        return naming

    def write_initial_values(self, naming: Naming) -> None:
        if self._module is not None and naming.initial:
            leaves = {name: self._leaves[name] for name in naming.initial}
            conversions.write_initial_values(self._module, leaves)

    def _absent(self, naming: Naming, catalog: Catalog) -> list[str]:
        tied = tied_names(self.known.local, naming.origins, catalog)
        wanted = (origin for name, origin in naming.origins.items() if origin and name not in tied)
        return list(dict.fromkeys(name for one in wanted for name in absent_names(one, catalog)))

    def _convert(self, direct: Naming, catalog: Catalog) -> Naming:
        """Look for the module's entries as a load would. The mapping has the last word."""
        assert self._module is not None
        spec, leaves = self.known.spec, self.known.local.leaves
        found = conversions.under_prefix(catalog.known_names(), spec.prefix)
        absent = [spec.prefix + n for n in leaves if n not in found and n not in spec.mapped]
        # A running space may have registered only some of the tensors that a conversion joins.
        may_grow = isinstance(self._source, SpaceSource)
        entries = {*leaves, *spec.mapped}
        try:
            initial = conversions.find_module(
                self._module, "", entries, found, self._source, catalog
            )
        except LayoutError:
            if may_grow:
                return direct
            raise
        origins = dict(direct.origins)
        for name in (found.keys() & leaves.keys()) - spec.mapped.keys():
            origin = found[name]
            if not (may_grow and isinstance(origin, View) and origin.shape != leaves[name].shape):
                origins[name] = origin
        initial = [name for name in initial if name not in spec.mapped]
        return Naming({n: o for n, o in origins.items() if n not in initial}, absent, initial)


def _places(target: Any, names: list[str]) -> dict[str, tuple[Any, Any]]:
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

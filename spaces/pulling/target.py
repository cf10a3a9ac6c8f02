"""The target of one pull: its tensors and plain values, and where each of them comes from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import modules
from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.leaves import PLAIN, flatten, is_leaf, places_in
from spaces.binding import conversions
from spaces.binding.binding import Binding, Origins, absent_names, tied_names
from spaces.binding.cache import BindingCache, KnownTarget, Naming, PullSpec
from spaces.binding.mapping import NameMap, resolve
from spaces.binding.quantized import as_wanted
from spaces.binding.target import LocalTarget
from spaces.sources.catalog import Catalog
from spaces.sources.paths import nest
from spaces.sources.source import Source
from spaces.sources.space import SpaceSource
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.arguments import expect
from spaces_core.dtypes import VALUE
from spaces_core.errors import LayoutError
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation

Target = Mapping[Any, Any] | nn.Module
_Found = tuple[Mapping[str, Any], modules.ModuleState | None]


class TargetItems:
    """A target's leaves and plain values by name. They are looked for once, when first needed."""

    def __init__(self, target: Target, *, is_flat: bool = False) -> None:
        """`is_flat` says that the target is a dict of tensors, so that it needs no walk."""
        self.target, self.is_flat = target, is_flat
        self._found: _Found | None = None
        # Whether `found` has met an empty dict or a tuple. Only those need a second walk.
        self.has_special_containers = False

    @property
    def found(self) -> _Found:
        """The items, and what else the walk through a module has found."""
        if self._found is None:
            target = self.target
            if isinstance(target, nn.Module):
                contents = modules.contents(target)
                self._found = contents.leaves, contents
            elif isinstance(target, Mapping):
                self._found = target if self.is_flat else flatten(target, "", self._see), None
            else:
                kind = type(target).__name__
                raise LayoutError(f"pull fills a module or a state dict, not a {kind}.")
        return self._found

    def _see(self, container: Any) -> None:
        if not container or isinstance(container, tuple):
            self.has_special_containers = True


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
        target, (items, contents) = given.target, given.found
        self._module = target if isinstance(target, nn.Module) else None
        mapped, self.functions = ({}, {}) if mapping is None else resolve(mapping, items, source)
        self.source = as_wanted(source, items, prefix, mapped)
        if None in mapped.values():
            items = {name: item for name, item in items.items() if mapped.get(name, "") is not None}
        self._leaves = items
        # Where each plain value goes: a container, and a key in it.
        self.places: dict[str, tuple[Any, Any]] = {}
        # The dicts that take all that the source has under their names, by those names and a dot.
        self.empty_dicts: dict[str, MutableMapping[Any, Any]] = {}
        # The items that each of those dicts is to get, by the rest of their names.
        self._added: dict[str, dict[str, Any]] = {}
        if not items and mapping is None and isinstance(target, MutableMapping) and not target:
            self.empty_dicts[""] = target
        elif not (isinstance(target, nn.Module) or given.is_flat or _are_plain(target.values())):
            self._sort_items(target, prefix, mapped, given.has_special_containers)
        self._bindings, self._own = bindings, (self._leaves, self.places)
        self._arguments = prefix, mapped, cast, self._module is not None
        self._look_up(op)
        if contents is not None:
            contents.prepare_for_writes()
        if self._module is not None:
            self.known.buffers.repair(self._module)

    def _sort_items(
        self, target: Mapping[Any, Any], prefix: str, mapped: Origins, has_special: bool
    ) -> None:
        """Tell the tensors of nested containers from the plain values and the empty dicts."""
        items, tuples = self._leaves, dict[str, tuple[Any, Any]]()
        # A checkpoint keeps a tuple as one plain value, even if it has dicts or tensors in it.
        saved = None if isinstance(self.source, SpaceSource) else self.source.catalog()
        containers = _containers_in(target, "") if has_special else ()
        for name, container, key in containers:
            node = container[key]
            if name.startswith(tuple(f"{outer}." for outer in tuples)):
                continue
            if isinstance(node, MutableMapping) and not node:
                self.empty_dicts[f"{name}."] = node
            elif isinstance(node, tuple) and saved and saved.find(prefix + name):
                inside = {n for n in items if n.startswith(f"{name}.")}
                if inside and not any(n.startswith(f"{name}.") for n in mapped):
                    items = {n: item for n, item in items.items() if n not in inside} | {name: node}
                    tuples[name] = container, key
        if _are_plain(items.values()):
            return
        self._leaves = {name: item for name, item in items.items() if is_leaf(item)}
        if len(self._leaves) < len(items):
            places = places_in(target) | tuples
            self.places = {name: places[name] for name in items if name not in self._leaves}
            _check_places(self.places)

    def _look_up(self, op: Operation | None) -> None:
        """Find what is remembered of the target as it is now."""
        leaves = self._leaves
        self.pointers, first = TensorPointers(leaves.values()), next(iter(leaves.values()), None)
        spec = PullSpec(list(leaves), list(self.places), type(first), *self._arguments)
        known = self._bindings.find(spec, self.pointers)
        if known is None:
            step = int if op is None else partial(self.source.catalog(op, fresh=False).step, op)
            known = KnownTarget(spec, LocalTarget(leaves, self.pointers, step))
        self.known = known

    def add_items(self, infos: list[TensorInfo], op: Operation) -> None:
        """Make new CPU tensors, and places for plain values, for names under the empty dicts.

        They replace those of an earlier call.
        """
        spec, (leaves, places) = self.known.spec, map(dict, self._own)
        own = {*leaves, *places, *spec.mapped}
        for stem in self.empty_dicts:
            start, added = spec.prefix + stem, dict[str, Any]()
            for name, shape, dtype in infos:
                key = name.removeprefix(start)
                if not name.startswith(start) or stem + key in own:
                    continue
                if dtype == VALUE:
                    added[key], places[stem + key] = None, (added, key)
                else:
                    added[key] = leaves[stem + key] = allocate(shape, torch_dtype(dtype))
            self._added[stem] = added
        self._leaves, self.places = leaves, places
        self._look_up(op)

    def fill_empty_dicts(self, catalog: Catalog) -> None:
        """Hand over the added items, in the containers that they were saved in."""
        for stem, added in self._added.items():
            start, items = self.known.spec.prefix + stem, []
            for key, item in added.items():
                path = conversions.saved_path(start + key, start, catalog)
                items.append((path if path and not isinstance(path[0], int) else (key,), item))
            self.empty_dicts[stem].update(nest(items) if items else {})

    def bind(self, naming: Naming, catalog: Catalog, op: Operation) -> Binding:
        known, step = self.known, partial(catalog.step, op)
        return Binding(known.local, naming.origins, catalog, known.spec.cast, step)

    def await_naming(self, catalog: Catalog, op: Operation) -> Naming:
        """Wait until every entry has an origin, under its own name or through a conversion."""
        naming = direct = Naming(self.known.spec.origins())
        for origin in direct.origins.values():
            if isinstance(origin, str):
                check_name(origin)
        must_convert = self.source.is_pretrained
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
        wanted = [
            origin
            for name, origin in naming.origins.items()
            if origin and name not in tied and not isinstance(origin, View)
        ]
        return list(dict.fromkeys(name for one in wanted for name in absent_names(one, catalog)))

    def _convert(self, direct: Naming, catalog: Catalog) -> Naming:
        """Look for the module's entries as a load would. The mapping has the last word."""
        assert self._module is not None
        spec, leaves = self.known.spec, self.known.local.leaves
        seen = catalog.known_names(spec.prefix)
        found = conversions.under_prefix(seen, spec.prefix)
        absent = [name for name in direct.origins.values() if isinstance(name, str)]
        absent = [name for name in absent if not catalog.find(name)]
        # A running space may have registered only some of the tensors that a conversion joins.
        may_grow = isinstance(self.source, SpaceSource)
        entries, where = {*leaves, *spec.mapped}, (self.source, catalog)
        try:
            initial = conversions.find_module(self._module, "", entries, found, *where)
            mapped, more = conversions.find_mapped(self._module, "", entries, spec.mapped, *where)
        except LayoutError:
            if may_grow:
                return direct
            raise
        origins = dict(direct.origins)
        unmapped = {name: found[name] for name in (found.keys() & leaves) - spec.mapped.keys()}
        for name, origin in (unmapped | mapped).items():
            if not (may_grow and isinstance(origin, View) and origin.shape != leaves[name].shape):
                origins[name] = origin
        initial = [name for name in initial if name not in spec.mapped] + more
        for name in initial:
            origins.pop(name, None)
        return Naming(origins, absent, initial, frozenset(seen if initial else ()))


def _are_plain(items: Iterable[Any]) -> bool:
    return PLAIN.issuperset(map(type, items))


def _containers_in(node: Any, stem: str) -> Iterator[tuple[str, Any, Any]]:
    """The name, the parent and the key of each dict, list and tuple in a node, outer ones first."""
    items = node if isinstance(node, Mapping) else dict(enumerate(node))
    if not _are_plain(items.values()):
        for key, item in items.items():
            if isinstance(item, (Mapping, list, tuple)) and not is_leaf(item):
                yield f"{stem}{key}", node, key
                yield from _containers_in(item, f"{stem}{key}.")


def _check_places(places: Mapping[str, tuple[Any, Any]]) -> None:
    for name, (container, key) in places.items():
        if not isinstance(container, (MutableMapping, MutableSequence)):
            raise LayoutError(
                f"The target {name!r} is a plain value in a {type(container).__name__}, where it "
                "cannot be replaced. Use a list or a dict, or map it to None."
            )
        if isinstance(container[key], (nn.Module, torch.optim.Optimizer, RemoteTensor)):
            raise LayoutError(
                f"The target {name!r} is a {type(container[key]).__name__}. A state dict to pull "
                "into holds tensors and plain values. Pull into a module by itself, with a prefix "
                "if needed, or fill the whole state with spaces.load(state, reader)."
            )

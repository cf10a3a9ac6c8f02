"""A source's contents under the keys of the state that is being loaded."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from spaces.adapters import huggingface
from spaces.adapters.leaves import is_leaf
from spaces.adapters.optimizers import Described
from spaces.checkpoint.load.pretrained import ModelChanges
from spaces.checkpoint.state.per_rank import RANK_KEY
from spaces.checkpoint.state.tree import Tree
from spaces.sources.base import Source
from spaces.sources.paths import Path, key_of, stem_of
from spaces.sources.safetensors.reader import SafetensorsReader
from spaces_client.plan.views import View
from spaces_core.errors import ArgumentError, LayoutError, TensorNotFoundError
from spaces_core.host.tensors import torch_dtype
from spaces_core.wording import abbreviate

KeyMap = Mapping[str, str | None] | Callable[[str], str | None]

# What DDP and torch.compile put into the keys of a module's own `state_dict`.
WRAPPERS = re.compile(r"^(?:_orig_mod\.)?module\.|(?<![^.])_orig_mod\.")


class KeyMatch:
    """It has a source's `tensors`, `values` and `paths`, and notes which keys were asked for."""

    def __init__(self, source: Source, tree: Tree, prefix: str, mapping: KeyMap | None) -> None:
        self.source, self.is_stock, self._tree = source, source.is_stock, tree
        listed = source.paths or [*source.tensors, *sorted(source.values)]
        self._offered = [key for key in listed if key.startswith(prefix)]
        if prefix and not self._offered and mapping is None:
            raise TensorNotFoundError(
                f"{source} has nothing under the prefix {prefix!r}. It has "
                f"{abbreviate(list(listed))}."
            )
        # For each of the state's keys, the source's key or a view of its tensors.
        self.origins: dict[str, str | View] = {k.removeprefix(prefix): k for k in self._offered}
        self.used: set[str] = set()
        # The keys that the mapping leaves alone.
        self.unmapped: set[str] = set()
        # Missing keys that need no source: they are tied to one that has, or are `computed`.
        self.skipped: set[str] = set()
        self.computed: dict[str, Callable[[], torch.Tensor]] = {}
        # Each `PerRank` that was saved by another number of ranks, with that number.
        self.other_sizes: dict[Path, int] = {}
        self._choose_ranks()
        for path, module in tree.modules.items():
            self._unwrap(stem_of(path))
            if (model := huggingface.pretrained(module)) is not None:
                self._convert(model, stem_of(path))
        if mapping is not None:
            self._map(mapping)
        self._skip_ties()
        self.computed = {
            k: f
            for k, f in self.computed.items()
            if k not in self.origins and k not in self.unmapped
        }
        self.models = ModelChanges(source, tree, self.origins)
        for key in self.models.repeated:
            self.used.update(_keys_of(self.origins[key]))
        self.skipped |= self.unmapped | self.computed.keys() | self.models.repeated
        self.tensors = {k: kind for k, o in self.origins.items() if (kind := self._describe(o))}
        self.values = {k for k, o in self.origins.items() if type(o) is str and o in source.values}
        places = {key_of(path): path for path in tree.branches}
        places |= {key: entry.path for key, entry in tree.entries.items()}
        self.paths = {key: self._path(key, prefix, places) for key in self.origins}

    def view(self, key: str) -> View:
        self.used.update(_keys_of(origin := self.origins[key]))
        return self.source.view(origin) if isinstance(origin, str) else origin

    def read_values(self, keys: Sequence[str]) -> list[Any]:
        self.used.update(origins := [str(self.origins[key]) for key in keys])
        return self.source.read_values(origins)

    def writers(self, keys: Iterable[str]) -> Counter[str]:
        origins = (self.origins[key] for key in keys if key in self.origins)
        return self.source.writers(key for origin in origins for key in _keys_of(origin))

    def unused(self) -> list[str]:
        """In the source's names."""
        holds = self.source.tensors.keys() | self.source.values
        return [key for key in self._offered if key in holds and key not in self.used]

    def _describe(self, origin: str | View) -> Described | None:
        if not isinstance(origin, str):
            return Described(origin.shape, torch_dtype(origin.dtype))
        stored = self.source.tensors.get(origin)
        return stored and Described(stored.shape, stored.dtype)

    def _path(self, key: str, prefix: str, places: Mapping[str, Path]) -> Path:
        """The saved one where it applies. Otherwise the key is placed by the state's branches."""
        if (origin := self.origins[key]) == prefix + key and (
            path := self.source.paths.get(origin)
        ):
            for depth in range(len(path)):
                if stem_of(path[:depth]) == prefix:
                    return path[depth:]
        stem = key
        while stem and stem not in places:
            stem = stem.rpartition(".")[0]
        path = places.get(stem, ())
        if not (rest := key.removeprefix(stem).removeprefix("." if stem else "")):
            return path
        index, _, inside = rest.partition(".")
        branch = self._tree.branches.get(path)
        if branch and isinstance(branch.node, (list, tuple)) and index.isdecimal():
            return *path, int(index), *filter(None, [inside])
        return *path, rest

    def _under(self, stem: str) -> list[str]:
        return [key for key in self.origins if key.startswith(stem)]

    def _choose_ranks(self) -> None:
        for path, own in self._tree.per_rank.items():
            stem = stem_of(path)
            ranks = {key: key[len(stem) :].partition(".")[0] for key in self._under(stem)}
            others = {
                key: rank for key, rank in ranks.items() if rank != own and RANK_KEY.fullmatch(rank)
            }
            origins = {self.origins.pop(key) for key in others}
            if own in ranks.values():
                self._offered = [key for key in self._offered if key not in origins]
            elif others:
                self.other_sizes[path] = int(next(iter(others.values())).rpartition("_")[2])

    def _unwrap(self, stem: str) -> None:
        for key in self._under(stem):
            if key not in self._tree.entries:
                bare = stem + WRAPPERS.sub("", key[len(stem) :])
                if bare in self._tree.entries and bare not in self.origins:
                    self.origins[bare] = self.origins.pop(key)

    def _convert(self, model: Any, stem: str) -> None:
        """Read safetensors files as `from_pretrained` does, and any source that lacks a key."""
        entries, size = self._tree.entries, len(stem)
        own = {key[size:] for key in entries if key.startswith(stem)}
        tied = {key: kept for key, kept in huggingface.ties(model).items() if {key, kept} <= own}
        # A trainer may publish these beside the weights, and they are no state that was left out.
        for name in {huggingface.CONFIG, huggingface.GENERATION_CONFIG} - own:
            self.origins.pop(stem + name, None)
        is_missing = any(stem + key not in self.origins for key in own - tied.keys())
        if is_missing or isinstance(self.source, SafetensorsReader):
            names = {key[size:]: str(self.origins[key]) for key in self._under(stem)}
            saved = {n: self.source.view(o) for n, o in names.items() if o in self.source.tensors}
            found = huggingface.from_files(model, saved, own)
            taken = {key for view in found.values() for key in _keys_of(view)}
            for name in saved:
                if names[name] in taken or (
                    name not in own and huggingface.is_ignored(model, name)
                ):
                    del self.origins[stem + name]
            self.origins |= {stem + key: view for key, view in found.items()}
        for key in own & huggingface.never_saved(model):
            self.computed[stem + key] = partial(huggingface.initial_value, model, key)
        for pair in tied.items():
            for key, other in (pair, pair[::-1]):
                if (key := stem + key) not in self.origins and (
                    other := stem + other
                ) in self.origins:
                    self.origins[key] = self.origins[other]

    def _map(self, mapping: KeyMap) -> None:
        entries, source = self._tree.entries, self.source
        if isinstance(mapping, Mapping):
            if strays := sorted(map(repr, mapping.keys() - entries.keys())):
                raise LayoutError(
                    f"The mapping names {abbreviate(strays)}, which the state does not have. Its "
                    "keys are the state's keys."
                )
            wanted = dict(mapping)
        elif callable(mapping):
            wanted = {key: mapping(key) for key in entries}
        else:
            raise ArgumentError(f"`mapping` must be a dict or a function, not {mapping!r}.")
        for key, name in wanted.items():
            if name is not None and not isinstance(name, str):
                raise ArgumentError(
                    f"The mapping gives {key!r} a {type(name).__name__}. Give a saved key or None. "
                    "For views and `apply`, use `pull`."
                )
        names = set(wanted.values())
        self.origins = {
            key: origin
            for key, origin in self.origins.items()
            if key not in wanted and (key in entries or origin not in names)
        }
        self.unmapped = {key for key, name in wanted.items() if name is None}
        held = source.tensors.keys() | source.values
        self.origins |= {key: name for key, name in wanted.items() if name and name in held}

    def _skip_ties(self) -> None:
        """Many sources leave out all but one of the keys that share a tensor."""
        entries = self._tree.entries
        leaves = {
            k: e.value for k, e in entries.items() if e.owner == "module" and is_leaf(e.value)
        }
        if missing := leaves.keys() - self.origins.keys():
            filled = {id(leaf) for key, leaf in leaves.items() if key in self.origins}
            self.skipped.update(key for key in missing if id(leaves[key]) in filled)


def _keys_of(origin: str | View) -> Iterable[str]:
    return [origin] if isinstance(origin, str) else {part.info.name for part in origin.parts}

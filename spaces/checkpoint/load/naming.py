"""What a load's source holds, under its own names and under the keys of the state."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from spaces.adapters.optimizers import SavedShape
from spaces.binding import conversions
from spaces.binding.binding import Origins
from spaces.binding.mapping import Mapped, names_in
from spaces.checkpoint.state.per_rank import OWN_BUFFERS, RANK_KEY
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, key_of, stem_of
from spaces.sources.source import ConfigFiles, Source
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.errors import TensorNotFoundError
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import TensorInfo
from spaces_core.wording import abbreviate


class Contents:
    """Lists a source once for all the plans of one load, and makes their small reads."""

    def __init__(self, source: Source) -> None:
        # A load that pins a version puts the pin in place of `source`.
        self.source, self.catalog = source, source.catalog()
        # A name whose holder is silent makes the load fail, and is not left out unnoticed.
        names = dict.fromkeys([*self.catalog.names(), *sorted(self.catalog.known_names())])
        infos = list(filter(None, map(self.catalog.find, names)))
        self.tensors: dict[str, TensorInfo] = {i.name: i for i in infos if i.dtype != VALUE}
        self.values = {info.name for info in infos if info.dtype == VALUE}
        # All keys in the order in which they were saved, including those of empty dicts.
        self.keys = list(self.catalog.paths or [*self.tensors, *sorted(self.values)])
        self.has_read = False

    def __str__(self) -> str:
        return str(self.source)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors or name in self.values

    @cached_property
    def config_files(self) -> ConfigFiles:
        """The first plan reads these, because a pin holds only the names that are loaded."""
        return self.source.config_files()

    def view(self, origin: str | View) -> View:
        return View.whole(self.tensors[origin]) if isinstance(origin, str) else origin

    def read_tensor(self, origin: str | View) -> torch.Tensor:
        self.has_read = True
        return self.source.read([self.view(origin)])[0]

    def read_values(self, names: Sequence[str]) -> list[Any]:
        self.has_read |= bool(names)
        return self.source.read_values(names)

    def same_values(self, one: View, other: View) -> bool:
        self.has_read = True
        return self.source.same_values(one, other)


class KeyMatch:
    """Has the source's `tensors`, `values` and `paths` under the keys that the state would use.

    It also notes which of the source's names the load has asked for.
    """

    def __init__(self, contents: Contents, tree: Tree, prefix: str, mapped: Mapped) -> None:
        self.contents, self.prefix, self.mapped, self._tree = contents, prefix, mapped, tree
        # For each key, the source's name or a view of its tensors.
        self.origins = conversions.under_prefix(contents.keys, prefix)
        if prefix and not self.origins and not mapped.origins:
            raise TensorNotFoundError(
                f"{contents} has nothing under the prefix {prefix!r}. It has "
                f"{abbreviate(contents.keys)}."
            )
        self.used: set[str] = set()
        # Each `PerRank` that was saved by another number of ranks, with that number.
        self.other_sizes: dict[Path, int] = {}
        # The source's names that are other ranks' to load, and so do not count as unused.
        self._foreign: set[str | View] = set()
        self._choose_ranks()
        # For each module, the keys that the source is not meant to hold. They keep their values,
        # or get their initial ones.
        self.initial: dict[Path, list[str]] = {}
        wanted, where = dict(mapped.origins), (contents.source, contents.catalog)
        for path, module in tree.modules.items():
            stem, entries = stem_of(path), tree.entries
            keys = conversions.find_module(module, stem, entries, self.origins, *where)
            found, initial = conversions.find_mapped(module, stem, entries, mapped.origins, *where)
            self.initial[path] = [key for key in keys if key not in mapped.origins] + initial
            wanted |= found
        # The keys that the mapping leaves as they are.
        self.unmapped = {key for key, origin in mapped.origins.items() if origin is None}
        if wanted:
            self._apply_mapping(wanted)
        # The keys that are not read.
        self.skipped = self.unmapped.union(*self.initial.values())
        self._choose_own_buffers()
        self.tensors: dict[str, SavedShape] = {}
        self.values: set[str] = set()
        for key, origin in self.origins.items():
            info = contents.tensors.get(origin) if isinstance(origin, str) else origin
            if info is not None:
                self.tensors[key] = SavedShape(info.shape, torch_dtype(info.dtype))
            elif origin in contents.values:
                self.values.add(key)
        places = {key_of(path): path for path in tree.branches}
        places |= {key: entry.path for key, entry in tree.entries.items()}
        self.paths = {key: self._path(key, places) for key in self.origins}

    def __contains__(self, key: object) -> bool:
        """Whether a tensor or a plain value was saved for the key. An empty dict is neither."""
        return key in self.tensors or key in self.values

    def read_tensor(self, key: str) -> Any:
        self.used.update(names_in(self.origins[key]))
        return self.contents.read_tensor(self.origins[key])

    def read_values(self, keys: Sequence[str]) -> list[Any]:
        names = [str(self.origins[key]) for key in keys]
        self.used.update(names)
        return self.contents.read_values(names)

    def writers(self, keys: Iterable[str]) -> Counter[str]:
        """How many chunks of these keys' tensors each rank has saved."""
        names = (name for key in keys for name in names_in(self.origins.get(key)))
        return self.contents.catalog.writers(names)

    def unused(self) -> list[str]:
        """The source's names under the prefix that the load has not asked for."""
        names = (name for name in self.contents.keys if name.startswith(self.prefix))
        taken = self.used | self._foreign
        return [name for name in names if name not in taken and name in self.contents]

    def under(self, key: str) -> list[str]:
        """The keys inside a key, in the order in which they were saved."""
        if not key:
            return list(self.paths)
        keys, order = self._index
        low, high = (bisect_left(keys, key + end) for end in "./")
        return sorted(keys[low:high], key=order.__getitem__)

    @cached_property
    def _index(self) -> tuple[list[str], dict[str, int]]:
        return sorted(self.paths), {key: at for at, key in enumerate(self.paths)}

    def _path(self, key: str, places: Mapping[str, Path]) -> Path:
        """The saved path of a key that was not renamed. The state's branches place any other."""
        if self.origins[key] == self.prefix + key:
            saved = conversions.saved_path(self.prefix + key, self.prefix, self.contents.catalog)
            if saved is not None:
                return saved
        stem = key
        while stem and stem not in places:
            stem = stem.rpartition(".")[0]
        path = places.get(stem, ())
        rest = key.removeprefix(stem).removeprefix("." if stem else "")
        if not rest:
            return path
        index, _, inside = rest.partition(".")
        branch = self._tree.branches.get(path)
        if branch and isinstance(branch.node, (list, tuple)) and index.isdecimal():
            return *path, int(index), *filter(None, [inside])
        return *path, rest

    def _choose_ranks(self) -> None:
        """Hide what the other ranks have saved inside each `PerRank`."""
        for path in self._tree.per_rank:
            stem, own = stem_of(path), self._tree.rank_key
            ranks = {
                k: k[len(stem) :].partition(".")[0] for k in self.origins if k.startswith(stem)
            }
            others = {
                key: rank for key, rank in ranks.items() if rank != own and RANK_KEY.fullmatch(rank)
            }
            names = {self.origins.pop(key) for key in others}
            if own in ranks.values():
                self._foreign |= names
            elif others:
                self.other_sizes[path] = int(next(iter(others.values())).rpartition("_")[2])

    def _apply_mapping(self, wanted: Origins) -> None:
        """A name that the mapping takes no longer counts as saved under its own key."""
        taken = {name for origin in wanted.values() for name in names_in(origin)}
        self.origins = {
            key: origin
            for key, origin in self.origins.items()
            if key not in wanted and (key in self._tree.entries or origin not in taken)
        }
        for key, origin in wanted.items():
            if isinstance(origin, View) or (isinstance(origin, str) and origin in self.contents):
                self.origins[key] = origin

    def _choose_own_buffers(self) -> None:
        """Take a buffer from this rank's own copy if there is one, and hide all those copies."""
        copies = {name for name in self.contents.tensors if name.startswith(f"{OWN_BUFFERS}.")}
        if not copies:
            return
        self.used |= copies
        for key in copies & self.origins.keys():
            del self.origins[key]
        stem = f"{OWN_BUFFERS}.{self._tree.rank_key}."
        for key, origin in self.origins.items():
            if key in self._tree.entries and isinstance(origin, str) and stem + origin in copies:
                self.used.add(origin)
                self.origins[key] = stem + origin

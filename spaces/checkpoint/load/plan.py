"""Checks all of a state against what was saved, and only then fills it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from spaces.adapters.hooks import Loading
from spaces.adapters.leaves import Leaf, is_leaf, localize
from spaces.adapters.load_hooks import run_optimizer_hooks
from spaces.adapters.modules import contents, module_leaves
from spaces.adapters.optimizers import Restoration, names_by_group
from spaces.checkpoint.load.fitting import fit
from spaces.checkpoint.load.groups import SchedulerOrder, check_algorithm
from spaces.checkpoint.load.hooks import HookedModules
from spaces.checkpoint.load.naming import KeyMap, KeyMatch
from spaces.checkpoint.load.optimizers import SavedOptimizer
from spaces.checkpoint.load.ranks import choose_own_buffers, resized_value
from spaces.checkpoint.load.ties import without_repeats
from spaces.checkpoint.state import generators, staleness
from spaces.checkpoint.state.restoring import Entry, Loaded
from spaces.checkpoint.state.tree import Tree
from spaces.sources.base import Copy, Source
from spaces.sources.paths import Path, is_inside, key_of, nest, stem_of
from spaces_client.read import targets
from spaces_client.tensor import RemoteTensor
from spaces_core.device import devices
from spaces_core.device.copying import copy_all
from spaces_core.errors import (
    DtypeError,
    IncompleteTensorError,
    LayoutError,
    SpacesError,
    TensorNotFoundError,
)
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import allocate, part_of
from spaces_core.wording import abbreviate, warn

# What can be wrong with a key. The first kind that occurs gives the error its class.
_PROBLEMS: dict[type[SpacesError], str] = {
    TensorNotFoundError: "Missing from the checkpoint",
    LayoutError: "Of another shape",
    DtypeError: "Of another dtype",
    IncompleteTensorError: "Saved with a hole",
}


class Options(NamedTuple):
    cast: bool = False
    prefix: str = ""
    mapping: KeyMap | None = None
    allow_missing: bool = False


class LoadPlan:
    """Making one checks the state against the source, and changes nothing."""

    def __init__(self, source: Source, tree: Tree, options: Options) -> None:
        self._source, self._tree, self._options = source, tree, options
        self.saved = saved = KeyMatch(source, tree, options.prefix, options.mapping)
        choose_own_buffers(saved, tree)
        self._keys, self._order = sorted(saved.paths), {k: at for at, k in enumerate(saved.paths)}
        self._problems: dict[type[SpacesError], list[str]] = {}
        self.missing: list[str] = []
        # Each with the state's key for it.
        self._copies: list[tuple[str, Copy]] = []
        # The first key of each tensor of one number, by its id.
        self._numbers: dict[int, str] = {}
        # Such a tensor under two keys that were saved apart, and the second key's saved value.
        self._parted: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]] = {}
        # Each empty tensor, with the one that it is to become.
        self._grown: list[tuple[torch.Tensor, torch.Tensor]] = []
        found = fit(tree, saved)
        # In the source's names: the keys for which a module or a list has no place, and those that
        # an object is given although its fresh state lacks them.
        self.left_out = self._origins(found.left_out)
        self.new_keys = self._origins([k for keys in found.added.values() for k in keys.values()])
        self._suspicious, self._truncated = found.suspicious, list[str]()
        modules = (path for path in tree.filled_modules if not found.drops((*path, "")))
        self._hooked = HookedModules(tree, modules)
        entries = {key: entry for key, entry in tree.entries.items() if not found.drops(entry.path)}
        self._values: dict[str, Any] = {}
        plain = (key for key, entry in entries.items() if not is_leaf(entry.value))
        self._fetch([*plain, *(key for keys in found.added.values() for key in keys.values())])
        self._loaded = Loaded(
            {key: self._add_entry(key, entry) for key, entry in entries.items()},
            {at: self._new(key_of(at)) for at in found.replaced},
            found.lengths,
            {
                at: {inside: self._new(key) for inside, key in keys.items()}
                for at, keys in found.added.items()
            },
            found.kept,
            self._resize_per_rank(),
        )
        optimizers = (at for at in tree.optimizers if not found.drops(at))
        self._restorations = {at: self._add_optimizer(at) for at in optimizers}
        self._check()

    def fill(self, written: list[torch.Tensor], loading: Loading) -> None:
        """`written` gets the tensors, just before the first of them changes."""
        copies = without_repeats(self._source, self._copies)
        fault_point("load.fill")
        tree = self._tree
        leaves = (entry.value for entry in tree.entries.values() if is_leaf(entry.value))
        loading.begin([*tree.modules.values(), *tree.optimizers.values(), *leaves])
        for module in self._tree.modules.values():
            contents(module).prepare_for_writes()
        # The job's kernels may still be using the targets, and those that `finish` computes.
        gpus = devices.gpus_in_use() if self.saved.computed else set()
        devices.wait(devices.record(gpus | devices.devices_of(copy.target for copy in copies)))
        written += (copy.target for copy in copies)
        self._source.read(copies)

    def accept_leftovers(self) -> None:
        """The caller decides about the keys that are left out, so `finish` need not warn."""
        self._suspicious = []
        self.require(())

    def require(self, keys: Collection[str]) -> None:
        """Have `finish` raise if an object refuses one of these `new_keys`."""
        self._loaded = self._loaded._replace(required=keys)

    def finish(self) -> None:
        for leaf, tensor in self._grown:
            leaf.data = tensor.to(leaf.device)
        for key, compute in self.saved.computed.items():
            value, local = compute(), localize(self._tree.entries[key].value, repr(key))
            copy_all((own, part_of(value, Box.whole(local.shape), box)) for box, own in local.boxes)
        restorations = {path: own for path, own in self._restorations.items() if own}
        for restoration in restorations.values():
            restoration.finish()
        self._tree.restore(self._loaded)
        self.saved.models.apply()
        self._hooked.run()
        for path in restorations:
            run_optimizer_hooks(self._tree.optimizers[path])
            staleness.note_loaded(self._tree.model_of(path), self._tree.optimizers[path])
        for restore in self._tree.restore_last:
            restore(self._loaded)
        self._check_parted()
        self._warn()

    def _check_parted(self) -> None:
        for (first, second), (leaf, value) in self._parted.items():
            if torch.equal(leaf.cpu(), value):
                raise LayoutError(
                    f"{first!r} and {second!r} were saved with different values, but their object "
                    f"keeps them in one tensor, so both now have the value of {second!r}. Give "
                    "each a tensor of its own, and load again."
                )

    def _warn(self) -> None:
        if self._suspicious:
            warn(
                f"{self._source} also holds {abbreviate(list(map(repr, self._suspicious)))}, for "
                "which the state has no place, so that was not loaded. Unless it is another "
                "pipeline stage's, build the state as it was saved."
            )
        if self._truncated:
            warn(f"cast=True has dropped the fractions of {abbreviate(self._truncated)}.")

    def _resize_per_rank(self) -> dict[Path, Any]:
        """This rank's value for each `PerRank` that a function carries to a new world size."""
        tree, saved, resized = self._tree, self.saved, {}
        for path, saved_size in saved.other_sizes.items():
            inside = (key for key, entry in tree.entries.items() if is_inside(entry.path, [path]))
            if tree.markers[path].resize == "keep" or saved.unmapped.issuperset(inside):
                self.missing.append(key_of(path))
            elif saved_size == tree.rank_and_size()[1]:
                self._note_missing(stem_of(path) + tree.per_rank[path])
            else:
                resized[path] = resized_value(saved, tree, self._options.prefix, path)
        return resized

    def _add_entry(self, key: str, entry: Entry) -> Any:
        """Gives what will be in the entry's place once the tensors are filled."""
        if isinstance(entry.value, RemoteTensor):
            raise LayoutError(
                f"{key!r} is a RemoteTensor, which can only be read. Load into the module or the "
                "tensor behind it, inside `with space.update():`."
            )
        saved = self.saved
        if key in saved.skipped:
            return entry.value
        if is_leaf(entry.value):
            if (resized := self._resized(key, entry)) is not None:
                return resized
            leaf = saved.models.parted.get(key, self._own_number(key, entry))
            self._add_tensor(key, self._hooked.target(key, leaf))
            return leaf
        if key in saved.tensors or key in saved.values:
            value = self._new(key)
            for pair in generators.pairs(entry.value, value):
                here, was = map(generators.kind_of, pair)
                if here != was:
                    self._note(LayoutError, f"{key!r} (saved as {was}, here {here})")
            return value
        # The saved value was a container that this one has not grown into yet.
        paths, depth = saved.paths, len(entry.path)
        if inside := [k for k in self._under(key) if key_of(paths[k][:depth]) == key]:
            self._fetch(inside)
            return nest((paths[k][depth:], self._new(k)) for k in inside if paths[k][depth:])
        if key in paths:
            return {}
        if not isinstance(entry.value, Mapping):
            self._note_missing(key)
        return entry.value

    def _origins(self, keys: list[str]) -> list[str]:
        """An empty dict is left out: it holds nothing to lose."""
        saved = self.saved
        return [str(saved.origins[k]) for k in keys if k in saved.tensors or k in saved.values]

    def _is_open(self, entry: Entry) -> bool:
        branch = self._tree.branches.get(entry.path[:-1])
        return branch is not None and branch.is_open

    def _resized(self, key: str, entry: Entry) -> torch.Tensor | None:
        """For a tensor whose size only the checkpoint knows, what takes its place."""
        leaf, kind, path = entry.value, self.saved.tensors.get(key), entry.path
        if type(leaf) is not torch.Tensor or kind is None or kind.shape == leaf.shape:
            return None
        is_bytes = leaf.dtype is kind.dtype is torch.uint8 and leaf.ndim == len(kind.shape) == 1
        # A module's own tensors are filled in place, wherever the module is.
        is_free = entry.owner != "module" or "._extra_state" in f".{key}"
        if is_free and ((is_bytes and self._is_open(entry)) or is_inside(path, self._tree.unsized)):
            self._add_tensor(key, tensor := allocate(*kind, leaf.device))
            return tensor
        if leaf.numel() or leaf.is_meta:
            return None
        self._add_tensor(key, tensor := allocate(kind.shape, leaf.dtype))
        self._grown.append((leaf, tensor))
        return leaf

    def _own_number(self, key: str, entry: Entry) -> Any:
        """An object's fresh numbers may be one tensor until they differ, as a scheduler's are."""
        leaf, saved = entry.value, self.saved
        if not self._is_open(entry) or type(leaf) is not torch.Tensor or leaf.numel() != 1:
            return leaf
        keys = self._numbers.setdefault(id(leaf), key), key
        if keys[0] == key or not set(keys) <= saved.tensors.keys():
            return leaf
        one, other = map(self._source.read_view, map(saved.view, keys))
        if torch.equal(one, other):
            return leaf
        self._parted[keys] = leaf, other
        return leaf.clone()

    def _add_optimizer(self, path: Path) -> Restoration | None:
        saved, tree, key = self.saved, self._tree, key_of(path)
        model, optimizer = tree.model_of(path), tree.optimizers[path]
        stem = next((stem_of(at) for at, one in tree.modules.items() if one is model), "")

        def saved_as(name: str) -> str:
            """The state of a parameter follows it through the mapping."""
            origin, start = saved.origins.get(stem + name), self._options.prefix + stem
            is_mapped = self._options.mapping is not None and isinstance(origin, str)
            return (
                str(origin)[len(start) :] if is_mapped and str(origin).startswith(start) else name
            )

        try:
            own = names_by_group(model, optimizer)
            found = SavedOptimizer(saved, key, own, saved_as, self._under)
            if not found.is_found:
                self._note_missing(f"{key}.param_groups")
                return None
            kept = {name for group in own for name in group if stem + name in saved.unmapped}
            missing = [name for name in found.missing() if name not in kept]
            kept.update(missing if self._options.allow_missing else ())
            found.regroup(kept)
            plain = {name: at for name, at in found.keys.items() if at in saved.values}
            kinds = {
                n: self._state_kind(n, at, stem) for n, at in found.keys.items() if n not in plain
            }
            values = dict(zip(plain, saved.read_values(list(plain.values()))))
            restoration = Restoration(model, optimizer, kinds | values, kept, found.nest)
            unsaved = [
                f"{index}.{name}"
                for index, settings in enumerate(restoration.settings)
                if settings
                for name in check_algorithm(optimizer, index, settings)
            ]
        except LayoutError as error:
            self._note(LayoutError, f"{key!r} ({error})")
            return None
        self.missing += (f"{key}.state.{name}" for name in missing)
        # A parameter that the model lacks too is another stage's, or has been named already.
        params = {f"{key}.state.{name}" for name in module_leaves(model)}
        self._suspicious += (at for at in found.unused if at.rpartition(".")[0] in params)
        for name in unsaved:
            self._note_missing(f"{key}.param_groups.{name}")
        self._add_schedulers(path, SchedulerOrder(found.numbers, found.count, restoration.settings))
        for name, leaf in restoration.leaves.items():
            self._add_tensor(found.keys[name], leaf)
        return restoration

    def _add_schedulers(self, optimizer_path: Path, order: SchedulerOrder) -> None:
        tree, values = self._tree, self._loaded.values
        for path in tree.schedulers_of(optimizer_path):
            stem = stem_of(path)
            keys = [key for key in self._under(key_of(path)) if key.startswith(stem)]
            fresh = {k.removeprefix(stem): tree.entries[k].value for k in keys if k in tree.entries}
            saved = {key.removeprefix(stem): self._values.get(key) for key in keys}
            try:
                values |= {stem + key: items for key, items in order.reorder(fresh, saved).items()}
            except LayoutError as error:
                self._note(LayoutError, f"{key_of(path)!r} ({error})")

    def _state_kind(self, name: str, key: str, stem: str) -> Any:
        """State that had its parameter's dtype is cast along with it."""
        kind, param = self.saved.tensors[key], stem + name.removeprefix("state.").rpartition(".")[0]
        entry, was = self._tree.entries.get(param), self.saved.tensors.get(param)
        if self._options.cast and entry and was and kind.shape and was.dtype is kind.dtype:
            return kind._replace(dtype=localize(entry.value, repr(param)).dtype)
        return kind

    def _check(self) -> None:
        if kinds := [kind for kind in _PROBLEMS if kind in self._problems]:
            found = " ".join(
                f"{_PROBLEMS[kind]}: {abbreviate(self._problems[kind])}." for kind in kinds
            )
            if TensorNotFoundError in kinds and (unused := self.saved.unused()):
                found += f" It has other keys, such as {unused[0]!r}."
            raise kinds[0](
                f"The state does not fit {self._source}, and was not changed. {found} Build the "
                "state as it was saved, or see `prefix`, `mapping`, `cast` and `allow_missing`."
            )

    def _under(self, key: str) -> list[str]:
        """The keys inside a key, in the order in which they were saved."""
        if not key:
            return list(self.saved.paths)
        low, high = (bisect_left(self._keys, key + end) for end in "./")
        return sorted(self._keys[low:high], key=self._order.__getitem__)

    def _new(self, key: str) -> Any:
        if (kind := self.saved.tensors.get(key)) is not None:
            self._add_tensor(key, tensor := allocate(*kind))
            return tensor
        self._fetch([key])
        return self._values.get(key, {})

    def _fetch(self, keys: list[str]) -> None:
        """Read the plain values among these keys together, as each read may be a request."""
        if keys := [key for key in keys if key in self.saved.values and key not in self._values]:
            self._values.update(zip(keys, self.saved.read_values(keys)))

    def _add_tensor(self, key: str, leaf: Leaf) -> None:
        local, kind = localize(leaf, repr(key)), self.saved.tensors.get(key)
        if key in self.saved.values:
            return self._note(LayoutError, f"{key!r} (saved as a plain value, not as a tensor)")
        if kind is None:
            return self._note_missing(key)
        view = self.saved.view(key)
        if kind.shape != local.shape:
            shapes = f"saved as {list(kind.shape)}, here {list(local.shape)}"
            return self._note(LayoutError, f"{key!r} ({shapes})")
        if kind.dtype != local.dtype and not self._options.cast:
            return self._note(DtypeError, f"{key!r} (saved as {kind.dtype}, here {local.dtype})")
        if kind.dtype.is_floating_point and not (
            local.dtype.is_floating_point or local.dtype.is_complex
        ):
            self._truncated.append(repr(key))
        try:
            for held, tensor in local.boxes:
                targets.check_writable(tensor, repr(key))
                self._copies += (
                    (key, copy) for copy in self._source.copies(view.crop(held), tensor)
                )
        except IncompleteTensorError as error:
            self._note(IncompleteTensorError, str(error).partition(" was not saved")[0])
        return None

    def _note_missing(self, key: str) -> None:
        if self._options.allow_missing:
            self.missing.append(key)
        else:
            self._note(TensorNotFoundError, repr(key))

    def _note(self, kind: type[SpacesError], text: str) -> None:
        self._problems.setdefault(kind, []).append(text)

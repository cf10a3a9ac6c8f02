"""Plans the load of an optimizer, and of the schedulers that follow its groups."""

from __future__ import annotations

from typing import Any

from spaces.adapters.leaves import localize
from spaces.adapters.modules import module_leaves
from spaces.adapters.optimizers import Restoration, SavedShape, names_by_group
from spaces.checkpoint.load.groups import SchedulerOrder, check_algorithm
from spaces.checkpoint.load.optimizers import SavedOptimizer
from spaces.checkpoint.load.requests import Requests
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, key_of, stem_of
from spaces_core.errors import LayoutError


class OptimizerPlan:
    """Making one asks for the optimizer's state. `restoration` is None if there is none to load."""

    def __init__(
        self, tree: Tree, path: Path, requests: Requests, *, cast: bool, allow_missing: bool
    ) -> None:
        self._tree, self._path, self._requests, self._cast = tree, path, requests, cast
        self._saved, self._key = requests.saved, key_of(path)
        self._model = tree.model_of(path)
        # What the keys of the model's parameters begin with.
        self._stem = next((stem_of(at) for at, m in tree.modules.items() if m is self._model), "")
        self.restoration: Restoration | None = None
        # The saved state of parameters that the model has and the optimizer lacks.
        self.left_out: list[str] = []
        # The schedulers' lists in the order that the groups have now, by their keys.
        self.scheduler_values: dict[str, Any] = {}
        try:
            self._plan(allow_missing)
        except LayoutError as error:
            requests.refuse(self._key, error)

    def _plan(self, allow_missing: bool) -> None:
        saved, requests, key = self._saved, self._requests, self._key
        optimizer = self._tree.optimizers[self._path]
        own = names_by_group(self._model, optimizer)
        found = SavedOptimizer(saved, key, own, self._saved_as)
        if not found.is_found:
            requests.missing.append(f"{key}.param_groups")
            return
        kept = {name for group in own for name in group if self._stem + name in saved.unmapped}
        missing = [name for name in found.missing() if name not in kept]
        if allow_missing:
            kept.update(missing)
        found.regroup(kept)
        plain = {name: at for name, at in found.keys.items() if at in saved.values}
        kinds = {n: self._kind_of(n, at) for n, at in found.keys.items() if n not in plain}
        values = dict(zip(plain, saved.read_values(list(plain.values()))))
        restoration = Restoration(self._model, optimizer, kinds | values, kept, found.nest)
        requests.missing += (f"{key}.state.{name}" for name in missing)
        for index, settings in enumerate(restoration.settings):
            if settings:
                unsaved = check_algorithm(optimizer, index, settings)
                requests.missing += (f"{key}.param_groups.{index}.{name}" for name in unsaved)
        # A parameter that the model lacks too is another stage's, or has been named already.
        params = {f"{key}.state.{name}" for name in module_leaves(self._model)}
        self.left_out = [at for at in found.unused if at.rpartition(".")[0] in params]
        order = SchedulerOrder(found.numbers, found.count, restoration.settings)
        for path in self._tree.schedulers_of(self._path):
            self._reorder_scheduler(path, order)
        for name, leaf in restoration.leaves.items():
            requests.fill(f"{key}.{name}", leaf, found.keys[name])
        self.restoration = restoration

    def _saved_as(self, name: str) -> str:
        """A parameter's name in the saved optimizer. Its state follows it through the mapping."""
        mapped = self._saved.mapped.origins.get(self._stem + name)
        if mapped is not None and not isinstance(mapped, str):
            raise LayoutError(
                f"The mapping gives its parameter {name!r} a view or an apply, which the "
                "optimizer's state cannot follow. Leave the optimizer out of this load."
            )
        start = self._saved.prefix + self._stem
        is_renamed = mapped in self._saved.contents and str(mapped).startswith(start)
        return str(mapped)[len(start) :] if is_renamed else name

    def _kind_of(self, name: str, saved_key: str) -> SavedShape:
        """State that had its parameter's dtype is cast along with the parameter."""
        kind = self._saved.tensors[saved_key]
        param = self._stem + name.removeprefix("state.").rpartition(".")[0]
        entry, was = self._tree.entries.get(param), self._saved.tensors.get(param)
        if self._cast and entry and was and kind.shape and was.dtype is kind.dtype:
            return kind._replace(dtype=localize(entry.value, repr(param)).dtype)
        return kind

    def _reorder_scheduler(self, path: Path, order: SchedulerOrder) -> None:
        entries, stem = self._tree.entries, stem_of(path)
        keys = [key for key in self._saved.under(key_of(path)) if key.startswith(stem)]
        fresh = {key.removeprefix(stem): entries[key].value for key in keys if key in entries}
        saved = {key.removeprefix(stem): self._requests.values.get(key) for key in keys}
        try:
            for key, items in order.reorder(fresh, saved).items():
                self.scheduler_values[stem + key] = items
        except LayoutError as error:
            self._requests.refuse(key_of(path), error)

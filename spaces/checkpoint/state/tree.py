"""Walks a training state, and lists its tensors, values, modules and optimizers by flat keys.

The keys are those that stock DCP gives the same state, so that either can load the other's files.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import (
    deepspeed,
    fsdp1,
    low_bit,
    megatron,
    modules,
    optimizers,
    subclasses,
    zero,
)
from spaces.adapters.dcp import computes_state
from spaces.adapters.deepspeed_optimizer import StandIn, stand_in
from spaces.adapters.leaves import PLAIN, SCALARS, flatten, is_checkpointable, is_dtensor, is_leaf
from spaces.adapters.trees import check_depth, walk
from spaces.checkpoint.state import engines
from spaces.checkpoint.state.containers import bare_state, is_branch, is_stateful, put_into
from spaces.checkpoint.state.optional import IfSaved
from spaces.checkpoint.state.per_rank import PerRank, own_rank, savers
from spaces.checkpoint.state.random_state import RandomState, for_new_size
from spaces.checkpoint.state.restoring import (
    Branch,
    Entry,
    Loaded,
    ObjectState,
    Owner,
    Restore,
    restore_branch,
)
from spaces.checkpoint.state.values import identify
from spaces.sources.paths import Path, is_inside, key_of, step_into
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import LayoutError
from spaces_core.host.tensors import convert
from spaces_core.limits import check_name


class _Model(NamedTuple):
    """The module that has an optimizer's parameters, and where they lie in it."""

    module: nn.Module
    slots: optimizers.Slots | None = None


class Tree:
    """What a state holds. `restore(loaded)` puts the results of a load back into the state.

    The state of an optimizer is not among the entries until a save calls `add_optimizers`. A load
    makes that state from what was saved, since a fresh optimizer has none.
    """

    def __init__(self, state: Any, space: object = None) -> None:
        """`space` says which rank this is, if neither a process group nor a launcher does."""
        if not isinstance(state, (Mapping, PerRank)) and not is_stateful(state):
            raise LayoutError(
                f"The state is a {type(state).__name__}. Pass a dict, a module, or an object "
                "with state_dict() and load_state_dict()."
            )
        self._space = space
        # The ids of optimizers whose wrappers are taken as any other object with a state dict.
        self._opaque: set[int] = set()
        self._build(state)
        opaque = [path for path in self._wrapped if self._find_model(path) is None]
        if opaque:
            self._opaque.update(id(self.optimizers[path]) for path in opaque)
            self._build(state)

    def _build(self, state: Any) -> None:
        self.entries: dict[str, Entry] = {}
        self.modules: dict[Path, nn.Module] = {}
        self.optimizers: dict[Path, Optimizer] = {}
        # Caches the results of `_find_model`, by the optimizer's path.
        self._models: dict[Path, _Model | None] = {}
        # The modules whose tensors are filled in place, and not through `load_state_dict`.
        self.filled_modules: list[Path] = []
        # The modules whose buffers DDP takes from rank 0.
        self.broadcasting: set[Path] = set()
        # The optimizer that each scheduler belongs to.
        self.schedulers: dict[Path, Optimizer] = {}
        self.branches: dict[Path, Branch] = {}
        # The branches whose tensors are placed by a module or a sharding, and not by their keys.
        self.laid_out: set[Path] = set()
        self.per_rank: dict[Path, PerRank] = {}
        # The places that keep what they have if nothing was saved there.
        self.optional: set[Path] = set()
        # The places where a tensor may have been saved with any size.
        self.unsized: set[Path] = set()
        # The optimizers that are saved through their own state dicts, like any other object.
        self.other_optimizers: set[Path] = set()
        # A `RandomState` is restored last, since restoring anything else may draw random numbers.
        self.restore_last: list[Restore] = []
        # The paths of the optimizers that were found inside a wrapper.
        self._wrapped: list[Path] = []
        # The open branches of the object whose state is being visited, if there is one.
        self._open: list[Path] | None = None
        # The keys of the modules that DeepSpeed trains from master weights.
        self.mixed_precision: set[str] = set()
        # DeepSpeed's engines, each by the path of the dict that has its parts.
        self._engines: dict[Path, Any] = {}
        # The ids of the objects with a state dict, and of the schedulers inside wrappers.
        self._objects: set[int] = set()
        self.restore = self._visit("user", (), state)
        if deepspeed.is_in_use():
            self._add_engines()

    def _add_engines(self) -> None:
        """Add the parts of each engine that the state does not list, and its master weights."""
        listed = self._objects | set(map(id, self.optimizers.values()))
        restores: list[Restore] = []
        schedules: list[Restore] = []
        for home, engine in self._engines.items():
            for key, part in engines.parts_beside(engine).items():
                if id(stand_in(part) or part) not in listed:
                    path = (*home, key)
                    if path in self.branches or key_of(path) in self.entries:
                        raise engines.key_is_taken(path)
                    if key == "scheduler" and engines.counts_steps(engine):
                        part = IfSaved(part)
                        schedules.append(partial(engines.catch_up, engine, path))
                    restores.append(self._visit("user", path, part))
        for path, optimizer in self.optimizers.items():
            if isinstance(optimizer, StandIn):
                if scaler := engines.loss_scaler(optimizer):
                    restores.append(self._visit("user", (*path, "loss_scaler"), scaler))
                for at, model in self.modules.items():
                    self.mixed_precision |= engines.put_masters(self.entries, at, model, optimizer)
        self.schedulers = {at: stand_in(one) or one for at, one in self.schedulers.items()}
        self.restore_last[:0] = restores + schedules

    @cached_property
    def rank_and_size(self) -> tuple[int, int]:
        return own_rank(self._space)

    @property
    def rank_key(self) -> str:
        """The key under which this rank's own state is saved."""
        return "rank_{}_of_{}".format(*self.rank_and_size)

    def schedulers_of(self, path: Path) -> list[Path]:
        """The paths of an optimizer's schedulers.

        A scheduler's state dict names no optimizer, so it counts only if the state has just one.
        """
        found = [at for at, owner in self.schedulers.items() if owner is self.optimizers[path]]
        if len(self.optimizers) == 1 and not self.other_optimizers:
            for at, node, _ in self.branches.values():
                is_schedulers = isinstance(node, Mapping) and "base_lrs" in node
                if is_schedulers and not is_inside(at, [*found, *self.schedulers]):
                    found.append(at)
        return found

    def model_of(self, path: Path) -> nn.Module:
        """The first module with all of an optimizer's parameters, or else all modules as one."""
        return self._model_of(path).module

    def _model_of(self, path: Path) -> _Model:
        model = self._find_model(path)
        if model is None and not path:
            # An optimizer that is the whole state takes what `optimizer.state_dict()` gave, which
            # numbers the parameters.
            groups = self.optimizers[path].param_groups
            return _Model(nn.ParameterList(param for group in groups for param in group["params"]))
        if model is None:
            raise LayoutError(
                f"The optimizer {key_of(path)!r} has parameters that are in no module of the "
                "state. Its state is keyed by their names, so put its model in the same state."
            )
        return model

    def _find_model(self, path: Path) -> _Model | None:
        if path not in self._models:
            self._models[path] = self._search_model(self.optimizers[path])
        return self._models[path]

    def _search_model(self, optimizer: Optimizer) -> _Model | None:
        together = nn.Module()
        for where, module in self.modules.items():
            slots = optimizers.slots_in(module, optimizer)
            if slots is not None:
                return _Model(module, slots)
            together.add_module(key_of(where).replace(".", "/") + "/", module)
        slots = optimizers.slots_in(together, optimizer)
        return None if slots is None else _Model(together, slots)

    def refuse_split_models(self) -> None:
        """Only a save calls this, since a load may map each rank's share by hand."""
        for path, module in self.modules.items():
            if not is_inside(path, self.per_rank):
                megatron.refuse_split_model(module)

    def add_optimizers(self) -> None:
        for path, optimizer in self.optimizers.items():
            if not path:
                raise LayoutError(
                    "An optimizer's state is keyed by the names of its parameters, so put its "
                    "model in the same state."
                )
            zero.check_all_ranks_save(optimizer, key_of(path), savers(self._space))
            state = zero.stepper_of(optimizer).state
            strays = [key for key in state if not isinstance(key, torch.Tensor)]
            if strays:
                raise LayoutError(
                    f"The optimizer {key_of(path)!r} has the state {strays}, which belongs to no "
                    "parameter. Save and load optimizer.state_dict() instead."
                )
            model, slots = self._model_of(path)
            self._visit("optimizer", path, optimizers.optimizer_tree(model, optimizer, slots))

    def _visit(self, owner: Owner, path: Path, node: Any) -> Restore:
        check_depth(len(path))
        kind = type(node)
        if kind in PLAIN:
            if node.shape == (0,):
                deepspeed.refuse_placeholder(node, repr(key_of(path)))
            return self._add(Entry(path, node, owner))
        if kind is dict and node:
            return self._visit_branch(node, path, owner)
        if kind in SCALARS or kind is RemoteTensor:
            return self._add(Entry(path, node, owner))
        if is_leaf(node):
            if owner == "user":
                low_bit.refuse_sharded(node, key_of(path))
            self.laid_out.update([path[:depth] for depth in range(len(path))])
            return self._visit_leaf(node, path, owner)
        if isinstance(node, nn.Module):
            visit = self._visit_engine if deepspeed.is_engine(node) else self._visit_module
            return visit(node, path)
        if isinstance(node, IfSaved):
            return self._visit_optional(node, path, owner)
        if isinstance(node, PerRank):
            return self._visit_per_rank(node, path, owner)
        if isinstance(node, RandomState) and not is_inside(path, self.per_rank):
            marker = PerRank(node, resize=for_new_size)
            self.restore_last.append(self._visit_per_rank(marker, path, owner))
            return lambda loaded: node
        optimizer = self._plain_optimizer(node)
        if optimizer is not None:
            self.optimizers[path], self.branches[path] = optimizer, Branch(path, optimizer, False)
            if optimizer is not node:
                self._wrapped.append(path)
            return lambda loaded: node
        inner = optimizers.unwrap_optimizer(node)
        if isinstance(inner, Optimizer):
            zero.refuse_unless_it_gathers(inner, key_of(path))
            self.other_optimizers.add(path)
        if is_stateful(node):
            megatron.refuse_distributed_optimizer(node)
            self._objects.add(id(getattr(node, "__dict__", {}).get("scheduler", node)))
            scheduled = optimizers.optimizer_of_scheduler(node)
            if scheduled is not None and path not in self.other_optimizers:
                self.schedulers[path] = scheduled
            return self._visit_stateful(node, path, owner)
        if is_branch(node):
            return self._visit_branch(node, path, owner)
        return self._add(Entry(path, node, owner))

    def _plain_optimizer(self, node: Any) -> Optimizer | None:
        """The optimizer that a node is or wraps, if its state can be keyed by parameter names."""
        if found := stand_in(node):
            return found
        if isinstance(node, Optimizer) and optimizers.has_plain_state(node):
            return node
        inner = optimizers.unwrap_optimizer(node) if is_stateful(node) else node
        if inner is node or id(inner) in self._opaque or not optimizers.has_plain_state(inner):
            return None
        with zero.ungathered(inner):
            outer, own = flatten(node.state_dict()), flatten(inner.state_dict())
        is_same = outer.keys() == own.keys() and all(
            outer[key] is item or (not is_leaf(item) and outer[key] == item)
            for key, item in own.items()
        )
        return cast(Optimizer, inner) if is_same else None

    def _visit_leaf(self, leaf: Any, path: Path, owner: Owner) -> Restore:
        """A subclass with several inner tensors, such as a quantized one, has a key for each."""
        is_whole = owner == "optimizer" or type(leaf) in PLAIN or is_dtensor(leaf)
        parts = None if is_whole or is_checkpointable(leaf) else subclasses.parts_of(leaf)
        if not parts or subclasses.unwrap(leaf) is not leaf:
            return self._add(Entry(path, leaf, owner))
        for name, inner in parts[0].items():
            self._visit_leaf(inner, (*path, name), owner)
        context = self._add(Entry((*path, "_context"), (parts[1],), owner))

        def restore(loaded: Loaded) -> Any:
            key, saved = key_of(path), context(loaded)
            if identify(key, saved) != identify(key, (parts[1],)):
                raise LayoutError(
                    f"{key!r} was saved with the settings {saved[0]}, but has {parts[1]} here, so "
                    "its loaded values are wrong. Build it as it was saved, and load again."
                )
            return leaf

        return restore

    def _visit_optional(self, node: IfSaved, path: Path, owner: Owner) -> Restore:
        self.optional.add(path)
        inner = self._visit(owner, path, node.value)

        def restore(loaded: Loaded) -> Any:
            if path not in loaded.kept:
                node.value = inner(loaded)
            elif isinstance(node.value, engines.Counters):
                node.value.follow_optimizer()
            return node

        return restore

    def _visit_per_rank(self, node: PerRank, path: Path, owner: Owner) -> Restore:
        own, self.per_rank[path] = self.rank_key, node
        self.unsized.add(path)

        def give(state: Mapping[str, Any]) -> None:
            node.value = state[own]

        inner = self._visit_state(lambda: {own: node.value}, give, path, owner, node)

        def restore(loaded: Loaded) -> Any:
            if path in loaded.resized:
                node.value = put_into(node.value, loaded.resized[path])
            elif path not in loaded.kept:
                inner(loaded)
            return node

        return restore

    def _visit_branch(self, node: Any, path: Path, owner: Owner) -> Restore:
        # A named tuple has fixed fields.
        is_open = self._open is not None and not hasattr(type(node), "_make")
        self.branches[path] = Branch(path, node, is_open)
        if self._open is not None:
            self._open.append(path)
        visit = partial(self._visit, owner)
        restore: Restore = walk(node, path, lambda item: False, step_into, visit, restore_branch)
        return restore

    def _visit_stateful(self, node: Any, path: Path, owner: Owner) -> Restore:
        is_module = isinstance(node, nn.Module)
        take, give = bare_state(node) if is_module else (node.state_dict, node.load_state_dict)
        return self._visit_state(take, give, path, owner, node)

    def _visit_state(
        self,
        take: Callable[[], Any],
        give: Callable[[Any], object],
        path: Path,
        owner: Owner,
        node: Any,
    ) -> Restore:
        """Visit the state that the object `node` returns from `take` and accepts in `give`."""
        branches: list[Path] = []
        outer, self._open = self._open, branches
        contents = self._visit(owner, path, take())
        self._open = outer
        return ObjectState(path, node, take, give, contents, branches).restore

    def _visit_engine(self, engine: nn.Module, path: Path) -> Restore:
        """Under the key "model", an engine has its other parts beside it, and otherwise inside."""
        home = path[:-1] if path[-1:] == ("model",) else path
        self._engines[home] = engine
        weights = self._visit_module(deepspeed.inside(engine), (*home, "model"))

        def restore(loaded: Loaded) -> nn.Module:
            weights(loaded)
            return engine

        return restore

    def _visit_module(self, model: nn.Module, path: Path) -> Restore:
        self.modules[path], self.branches[path] = model, Branch(path, model, False)
        self.laid_out.add(path)
        parts: modules.Visited = []
        leaves, extras = modules.contents(model, "", parts).leaves, []
        self.unsized.update((*path, prefix + "_extra_state") for prefix, _ in parts)
        if any(modules.broadcasts_buffers(module) for prefix, module in parts if not prefix):
            self.broadcasting.add(path)
        if any(computes_state(module, prefix, leaves) for prefix, module in parts):
            engines.refuse_own_code(path, model)
            return self._visit_stateful(model, path, "module")
        self.filled_modules.append(path)
        # FSDP1 casts buffers in its first forward. They are saved with their original dtypes.
        dtypes = {
            prefix + name: dtype
            for prefix, module in parts
            for name, dtype in fsdp1.original_buffer_dtypes(module).items()
        }
        converted = []
        for name, leaf in leaves.items():
            if name in dtypes and isinstance(leaf, torch.Tensor) and dtypes[name] != leaf.dtype:
                buffer, leaf = leaf, leaf.to(dtypes[name])
                converted.append((buffer, leaf))
            extras.append(self._visit_leaf(leaf, (*path, name), "module"))
        for prefix, module in parts:
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                where = (*path, prefix + "_extra_state")
                take, give = module.get_extra_state, module.set_extra_state
                extras.append(self._visit_state(take, give, where, "user", module))

        def restore(loaded: Loaded) -> nn.Module:
            for buffer, saved in converted:
                convert(buffer, saved)
            for extra in extras:
                extra(loaded)
            return model

        return restore

    def _add(self, entry: Entry) -> Restore:
        key = key_of(entry.path)
        check_name(key)
        other = self.entries.setdefault(key, entry)
        if other is not entry:
            one, two = _as_code(other.path), _as_code(entry.path)
            raise LayoutError(f"{one} and {two} both have the key {key!r}. Rename one.")
        return entry.restore


def _as_code(path: Path) -> str:
    keys = (step[0] if isinstance(step, tuple) else step for step in path)
    return "state" + "".join(f"[{key!r}]" for key in keys)

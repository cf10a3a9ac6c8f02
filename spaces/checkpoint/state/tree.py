"""A state tree as flat keys, and the way to put loaded values back into it.

The keys are those that stock DCP gives the same state, so that either can load the other's files.
"""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from functools import partial
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import fsdp1, modules, optimizers, subclasses
from spaces.adapters.dcp import computes_state
from spaces.adapters.leaves import PLAIN, flatten, is_dtensor, is_leaf
from spaces.adapters.trees import walk
from spaces.checkpoint.state import generators
from spaces.checkpoint.state.containers import (
    bare_state,
    copied,
    hand_back,
    is_branch,
    is_stateful,
    put_into,
)
from spaces.checkpoint.state.per_rank import PerRank, own_rank, rank_key
from spaces.checkpoint.state.random_state import RandomState, for_new_size
from spaces.checkpoint.state.values import identify
from spaces.sources.paths import Path, is_inside, key_of, nest, step_into
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import LayoutError
from spaces_core.host.tensors import convert
from spaces_core.limits import check_name
from spaces_core.wording import abbreviate, warn

# Puts what was loaded into a node, and gives what takes the node's place.
Restore = Callable[["Loaded"], Any]
Owner = Literal["user", "module", "optimizer"]


class Entry(NamedTuple):
    """A tensor, a view, a plain value or an empty mapping."""

    path: Path
    value: Any
    owner: Owner

    def restore(self, loaded: Loaded) -> Any:
        node = self.value
        value = loaded.values.get(key_of(self.path), node)
        if isinstance(node, MutableMapping) and isinstance(value, Mapping):
            # Not update(), which adds to the counts of a Counter.
            for name, item in value.items():
                node[name] = item
            return node
        return value if value is node else generators.restore(node, value)


class Branch(NamedTuple):
    """A dict, a list, a tuple, a module or an optimizer."""

    path: Path
    node: Any
    # Whether it goes to an object's `load_state_dict`, which can take more or fewer items.
    is_open: bool


class Loaded(NamedTuple):
    """What a load brings, besides the tensors that it has filled in place."""

    values: dict[str, Any]
    # For open branches: what replaces one, the length of a list that shrank, and new items.
    replaced: dict[Path, Any]
    lengths: dict[Path, int]
    added: dict[Path, dict[Path, Any]]
    # Each `PerRank` that has nothing saved for this rank.
    kept: Collection[Path]
    # For those of them that have a `resize` function, the value that it gave.
    resized: dict[Path, Any]
    # The new keys that an object may not refuse, as no rank has a place for them. It is None if
    # nothing is known of the other ranks.
    required: Collection[str] | None = None


def _join(path: Path, node: Any, children: dict[Any, Restore]) -> Restore:
    def restore(loaded: Loaded) -> Any:
        if path in loaded.replaced:
            return loaded.replaced[path]
        kept = list(children.items())[: loaded.lengths.get(path)]
        items = {key: inner(loaded) for key, inner in kept}
        target: Any = node
        if not isinstance(node, (list, MutableMapping)):
            target = list(node) if isinstance(node, tuple) else dict(node)
        reshaped = path in loaded.added or path in loaded.lengths
        for key, value in items.items():
            if value is (old := target[key]):
                continue
            if is_leaf(old) or (isinstance(old, (list, MutableMapping)) and is_branch(old)):
                reshaped = True
            else:
                target[key] = value
        if reshaped:
            # In a copy: the object decides what it keeps, as new keys may be other ranks'.
            target = _copy_with(target, items, loaded.added.get(path))
        return getattr(node, "_make", tuple)(target) if isinstance(node, tuple) else target

    return restore


def _copy_with(node: Any, items: Mapping[Any, Any], added: Mapping[Path, Any] | None) -> Any:
    new = nest(added.items()) if added else None
    # Another kind of mapping may share its contents with its copy.
    node = copy.copy(node) if isinstance(node, (dict, list, UserDict)) else {}
    if isinstance(node, list):
        node[:] = [*items.values(), *(new or [])[len(items) :]]
    else:
        for key, value in (*items.items(), *(new or {}).items()):
            node[key] = value
    return node


class Tree:
    """Optimizers are only listed: a save calls `add_optimizers`, and a load restores them."""

    def __init__(self, state: Any, space: object = None) -> None:
        """`space` may say which rank this is."""
        if not isinstance(state, (Mapping, PerRank)) and not is_stateful(state):
            raise LayoutError(
                f"The state is a {type(state).__name__}. Pass a dict, a module, or an object "
                "with state_dict() and load_state_dict()."
            )
        self._space = space
        # The ids of optimizers whose wrappers are taken as any other object with a state dict.
        self._opaque: set[int] = set()
        self._build(state)
        if opaque := [path for path in self._wrapped if self._find_model(path) is None]:
            self._opaque.update(id(self.optimizers[path]) for path in opaque)
            self._build(state)

    def _build(self, state: Any) -> None:
        self.entries: dict[str, Entry] = {}
        self.modules: dict[Path, nn.Module] = {}
        self.optimizers: dict[Path, Optimizer] = {}
        # The modules whose tensors are filled in place, and not through `load_state_dict`.
        self.filled_modules: list[Path] = []
        # The modules whose buffers DDP takes from rank 0.
        self.broadcasting: set[Path] = set()
        # The optimizer that each scheduler belongs to.
        self.schedulers: dict[Path, Optimizer] = {}
        self.branches: dict[Path, Branch] = {}
        # The branches whose tensors are placed by a module or a sharding, and not by their keys.
        self.laid_out: set[Path] = set()
        # Each `PerRank`, with this rank's key in it.
        self.per_rank: dict[Path, str] = {}
        self.markers: dict[Path, PerRank] = {}
        # The places whose owners take tensors of any size.
        self.unsized: set[Path] = set()
        # Those that are saved through their own state dicts.
        self.other_optimizers: set[Path] = set()
        # Each `RandomState`, since restoring anything else may draw random numbers.
        self.restore_last: list[Restore] = []
        self._wrapped: list[Path] = []
        # While an object's state is visited, the open branches in it.
        self._open: list[Path] | None = None
        self.restore = self._visit("user", (), state)

    def rank_and_size(self) -> tuple[int, int]:
        return own_rank(self._space)

    def rank_key(self) -> str:
        return rank_key(self._space)

    def schedulers_of(self, path: Path) -> list[Path]:
        """A scheduler's state dict names no optimizer, but the state may have only one."""
        found = [at for at, owner in self.schedulers.items() if owner is self.optimizers[path]]
        if len(self.optimizers) == 1 and not self.other_optimizers:
            for at, node, _ in self.branches.values():
                is_schedulers = isinstance(node, Mapping) and "base_lrs" in node
                if is_schedulers and not is_inside(at, [*found, *self.schedulers]):
                    found.append(at)
        return found

    def model_of(self, path: Path) -> nn.Module:
        """The first module that has all of an optimizer's parameters, or else all of them."""
        if (model := self._find_model(path)) is None:
            raise LayoutError(
                f"The optimizer {key_of(path)!r} has parameters that are in no module of the "
                "state. Its state is keyed by their names, so put its model in the same state."
            )
        return model

    def _find_model(self, path: Path) -> nn.Module | None:
        together = nn.Module()
        for where, module in self.modules.items():
            if optimizers.covers(module, self.optimizers[path]):
                return module
            together.add_module(key_of(where).replace(".", "/") + "/", module)
        return together if optimizers.covers(together, self.optimizers[path]) else None

    def add_optimizers(self) -> None:
        for path, optimizer in self.optimizers.items():
            if strays := [key for key in optimizer.state if not isinstance(key, torch.Tensor)]:
                raise LayoutError(
                    f"The optimizer {key_of(path)!r} has the state {strays}, which belongs to no "
                    "parameter. Save and load optimizer.state_dict() instead."
                )
            tree = optimizers.optimizer_tree(self.model_of(path), optimizer)
            self._visit("optimizer", path, tree)

    def _visit(self, owner: Owner, path: Path, node: Any) -> Restore:
        if type(node) is RemoteTensor:
            return self._add(Entry(path, node, owner))
        if is_leaf(node):
            if type(node) not in PLAIN:
                self.laid_out.update(path[:depth] for depth in range(len(path)))
            return self._visit_leaf(node, path, owner)
        if isinstance(node, nn.Module):
            return self._visit_module(node, path)
        if isinstance(node, PerRank):
            return self._visit_per_rank(node, path, owner)
        if isinstance(node, RandomState) and not is_inside(path, self.per_rank):
            marker = PerRank(node, resize=for_new_size)
            self.restore_last.append(self._visit_per_rank(marker, path, owner))
            return lambda loaded: node
        if (optimizer := self._plain_optimizer(node)) is not None:
            self.optimizers[path], self.branches[path] = optimizer, Branch(path, optimizer, False)
            self._wrapped += [] if optimizer is node else [path]
            return lambda loaded: node
        if isinstance(optimizers.unwrap_optimizer(node), Optimizer):
            self.other_optimizers.add(path)
        if is_stateful(node):
            scheduled = optimizers.optimizer_of_scheduler(node)
            if scheduled is not None and path not in self.other_optimizers:
                self.schedulers[path] = scheduled
            return self._visit_stateful(node, path, owner)
        if is_branch(node):
            return self._visit_branch(node, path, owner)
        return self._add(Entry(path, node, owner))

    def _plain_optimizer(self, node: Any) -> Optimizer | None:
        """One whose state can be keyed by its parameters' names, also inside a wrapper."""
        if isinstance(node, Optimizer) and optimizers.has_plain_state(node):
            return node
        inner = optimizers.unwrap_optimizer(node) if is_stateful(node) else node
        if inner is node or id(inner) in self._opaque or not optimizers.has_plain_state(inner):
            return None
        outer, own = flatten(node.state_dict()), flatten(inner.state_dict())
        is_same = outer.keys() == own.keys() and all(
            outer[key] is item or (not is_leaf(item) and outer[key] == item)
            for key, item in own.items()
        )
        return cast(Optimizer, inner) if is_same else None

    def _visit_leaf(self, leaf: Any, path: Path, owner: Owner) -> Restore:
        """A subclass whose values are not in one tensor, as a quantized one, is several keys."""
        is_whole = type(leaf) in PLAIN or is_dtensor(leaf) or owner == "optimizer"
        if (
            is_whole
            or not (parts := subclasses.parts_of(leaf))
            or subclasses.unwrap(leaf) is not leaf
        ):
            return self._add(Entry(path, leaf, owner))
        for name, inner in parts[0].items():
            self._visit_leaf(inner, (*path, name), owner)
        context = self._add(Entry((*path, "_context"), (parts[1],), owner))

        def restore(loaded: Loaded) -> Any:
            key = key_of(path)
            if identify(key, saved := context(loaded)) != identify(key, (parts[1],)):
                raise LayoutError(
                    f"{key!r} was saved with the settings {saved[0]}, but has {parts[1]} here, so "
                    "its loaded values are wrong. Build it as it was saved, and load again."
                )
            return leaf

        return restore

    def _visit_per_rank(self, node: PerRank, path: Path, owner: Owner) -> Restore:
        own = self.per_rank[path] = self.rank_key()
        self.markers[path] = node
        self.unsized.add(path)

        def give(state: Mapping[str, Any]) -> None:
            node.value = state[own]

        inner = self._visit_state(lambda: {own: node.value}, give, path, owner)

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
        restore: Restore = walk(node, path, lambda item: False, step_into, visit, _join)
        return restore

    def _visit_stateful(self, node: Any, path: Path, owner: Owner) -> Restore:
        is_module = isinstance(node, nn.Module)
        take, give = bare_state(node) if is_module else (node.state_dict, node.load_state_dict)
        inner = self._visit_state(take, give, path, owner)

        def restore(loaded: Loaded) -> Any:
            inner(loaded)
            return node

        return restore

    def _visit_state(
        self, take: Callable[[], Any], give: Callable[[Any], object], path: Path, owner: Owner
    ) -> Restore:
        """The state of an object, which has these two methods for it."""
        own: list[Path] = []
        outer, self._open = self._open, own
        inner = self._visit(owner, path, take())
        self._open = outer

        def restore(loaded: Loaded) -> None:
            new = [key_of(at + below) for at in own for below in loaded.added.get(at, ())]
            restored = inner(loaded)
            if not new:
                return hand_back(restored, take, give)
            try:
                give(copied(restored))
            except Exception as error:
                lost = [repr(key) for key in new if key in (loaded.required or ())]
                if lost:
                    raise LayoutError(
                        f"The object at {key_of(path)!r} refused {abbreviate(lost)} ({error!r}), "
                        "and no other rank has a place for that. The state is partly loaded. "
                        "Build it as it was saved, or pass strict=False to go on without those "
                        "keys."
                    ) from error
                # Pipeline stages share a key, and a strict one refuses the entries of the others.
                others = {at: items for at, items in loaded.added.items() if at not in own}
                hand_back(inner(loaded._replace(added=others)), take, give)
                if loaded.required is not None:
                    return None
                warn(
                    f"The object at {key_of(path)!r} refused all that was saved under its key "
                    f"({error!r}), so it was loaded without {abbreviate(list(map(repr, new)))}."
                )

        return restore

    def _visit_module(self, model: nn.Module, path: Path) -> Restore:
        self.modules[path], self.branches[path] = model, Branch(path, model, False)
        self.laid_out.add(path)
        leaves, parts, extras = modules.module_leaves(model), modules.submodules(model), []
        self.unsized.update((*path, prefix + "_extra_state") for prefix, _ in parts)
        if any(modules.broadcasts_buffers(module) for prefix, module in parts if not prefix):
            self.broadcasting.add(path)
        if any(computes_state(module, prefix, leaves) for prefix, module in parts):
            return self._visit_stateful(model, path, "module")
        self.filled_modules.append(path)
        # A fresh model has these dtypes, and one that has run a forward may not.
        dtypes = {
            prefix + name: dtype
            for prefix, module in parts
            for name, dtype in fsdp1.original_buffer_dtypes(module).items()
        }
        converted = []
        for name, leaf in leaves.items():
            if isinstance(leaf, torch.Tensor) and dtypes.get(name, leaf.dtype) != leaf.dtype:
                buffer, leaf = leaf, leaf.to(dtypes[name])
                converted.append((buffer, leaf))
            extras.append(self._visit_leaf(leaf, (*path, name), "module"))
        for prefix, module in parts:
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                where = (*path, prefix + "_extra_state")
                take, give = module.get_extra_state, module.set_extra_state
                extras.append(self._visit_state(take, give, where, "user"))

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
        if (other := self.entries.setdefault(key, entry)) is not entry:
            one, two = (
                "".join(f"[{s[0] if isinstance(s, tuple) else s!r}]" for s in path)
                for path in (other.path, entry.path)
            )
            raise LayoutError(f"state{one} and state{two} both have the key {key!r}. Rename one.")
        return entry.restore

"""Has the modules of a load run their hooks as `load_state_dict` would.

A hook that runs before a module is loaded may change or refuse a value, and may look at the old
one. So that module's tensors are read into copies, which `load_state_dict` then takes in.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from spaces.adapters.leaves import Leaf
from spaces.adapters.load_hooks import ModuleHooks
from spaces.adapters.modules import module_leaves
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, key_of
from spaces_core.errors import LayoutError


class HookedModules:
    """The modules of a state that have load hooks. Call `run` once their tensors have been read."""

    def __init__(self, tree: Tree, paths: Iterable[Path]) -> None:
        self._tree = tree
        found = {path: ModuleHooks(tree.modules[path]) for path in paths}
        self._hooks = {path: hooks for path, hooks in found.items() if hooks.exist}
        # The ids of the tensors that a hook must see before they change.
        self._guarded: set[int] = set()
        # The copies of those tensors, by the id of each original, so that tied keys share one.
        self._copies: dict[int, torch.Tensor] = {}
        # Only FSDP1 can make a state dict of its flat shards, so those are filled in place, and get
        # their old values back for the hooks. Each module has pairs of a shard and its old values,
        # by the shard's address.
        self._old_shards: dict[Path, dict[int, tuple[torch.Tensor, torch.Tensor]]] = {}
        for path, hooks in self._hooks.items():
            shards = self._old_shards[path] = {}
            for name, leaf in module_leaves(tree.modules[path]).items():
                if not name.startswith(tuple(hooks.editors)):
                    continue
                if isinstance(leaf, torch.Tensor):
                    self._guarded.add(id(leaf))
                elif leaf.tensor.data_ptr() not in shards:
                    shard = leaf.tensor.detach()
                    shards[shard.data_ptr()] = shard, shard.clone()

    def target(self, leaf: Leaf) -> Leaf:
        """Where a leaf's saved values are to be read: into the leaf itself, or into a copy."""
        if id(leaf) not in self._guarded or not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) not in self._copies:
            self._copies[id(leaf)] = leaf.detach().clone()
        return self._copies[id(leaf)]

    def run(self) -> None:
        for path, hooks in self._hooks.items():
            staged = {
                name: self._copies[id(leaf)]
                for name, leaf in module_leaves(self._tree.modules[path]).items()
                if id(leaf) in self._copies
            }
            try:
                hooks.run(staged, self._old_shards[path].values())
            except RuntimeError as error:
                raise LayoutError(
                    f"The module at {key_of(path)!r} has load hooks, so it was loaded through its "
                    f"load_state_dict, which raised. The state is partly loaded. {error}"
                ) from error

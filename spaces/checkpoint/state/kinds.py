"""Sorts a state's tensors by how alike the ranks' copies of each have to be."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import torch

from spaces.checkpoint.state.restoring import Entry
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, is_inside

# "first": the lowest rank's copy stands for all, as it does under DDP.
# "own": each rank may have its own.
# "close": the copies are trained alike, but may drift apart by rounding.
# "exact": the copies must be the same.
Kind = Literal["first", "own", "close", "exact"]

# Each rank's batch norm estimates the same statistics from its own batches.
_STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


def is_module_state_dict(node: object) -> bool:
    return isinstance(node, Mapping) and hasattr(node, "_metadata")


class Kinds:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        # The paths of state dicts of modules and optimizers, where a weight is a plain tensor.
        self._trained: set[Path] = set(tree.other_optimizers)
        for path, node, _ in tree.branches.values():
            is_optimizers = isinstance(node, Mapping) and "param_groups" in node
            if is_optimizers or is_module_state_dict(node):
                self._trained.add(path)

    def of(self, entry: Entry) -> Kind:
        path, value, owner = entry
        if type(value) is not torch.Tensor or owner == "optimizer":
            return "close"
        if path and str(path[-1]).rpartition(".")[2] in _STATISTICS:
            return "first"
        if owner == "module" or any(str(step).endswith("_extra_state") for step in path):
            return "first" if is_inside(path, self._tree.broadcasting) else "own"
        if value.is_floating_point() and is_inside(path, self._trained):
            return "close"
        return "exact"

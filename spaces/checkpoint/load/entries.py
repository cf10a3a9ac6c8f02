"""Decides what takes the place of each tensor and plain value of a state that is being loaded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from spaces.adapters.leaves import is_leaf
from spaces.checkpoint.load.hooks import HookedModules
from spaces.checkpoint.load.requests import Requests
from spaces.checkpoint.state import generators
from spaces.checkpoint.state.restoring import Entry
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import is_inside, key_of, nest
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import LayoutError
from spaces_core.host.tensors import allocate


class EntryPlanner:
    """Most tensors are filled in place. The others are replaced, or grown, after the read."""

    def __init__(self, tree: Tree, requests: Requests, hooked: HookedModules) -> None:
        self._tree, self._requests, self._hooked = tree, requests, hooked
        self._saved = requests.saved
        # Each empty tensor, with the one that it is to become.
        self._grown: list[tuple[torch.Tensor, torch.Tensor]] = []
        # The first key of each tensor that is a single number of an object, by the tensor's id.
        self._numbers: dict[int, str] = {}
        # For two keys of one such tensor that were saved apart: the tensor and the second value.
        self._parted: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]] = {}

    def add(self, key: str, entry: Entry) -> Any:
        """Returns what will be in the entry's place once the tensors are filled."""
        if isinstance(entry.value, RemoteTensor):
            raise LayoutError(
                f"{key!r} is a RemoteTensor, which can only be read. Load into the module or the "
                "tensor behind it, inside `with space.update():`."
            )
        if key in self._saved.skipped:
            return entry.value
        return self._add_leaf(key, entry) if is_leaf(entry.value) else self._add_value(key, entry)

    def grow_empty_tensors(self) -> None:
        for leaf, tensor in self._grown:
            leaf.data = tensor.to(leaf.device)

    def check_numbers_apart(self) -> None:
        """Call this once the objects have taken their state."""
        for (first, second), (leaf, value) in self._parted.items():
            if torch.equal(leaf.cpu(), value):
                raise LayoutError(
                    f"{first!r} and {second!r} were saved with different values, but their object "
                    f"keeps them in one tensor, so both now have the value of {second!r}. Give "
                    "each a tensor of its own, and load again."
                )

    def _add_value(self, key: str, entry: Entry) -> Any:
        saved, requests = self._saved, self._requests
        if key in saved:
            value = requests.new(key)
            for pair in generators.pairs(entry.value, value):
                here, was = map(generators.kind_of, pair)
                if here != was:
                    requests.refuse(key, f"saved as {was}, here {here}")
            return value
        # The saved value may have been a container that this one has not grown into yet.
        paths, depth = saved.paths, len(entry.path)
        inside = [k for k in saved.under(key) if key_of(paths[k][:depth]) == key]
        if inside:
            requests.fetch(inside)
            return nest((paths[k][depth:], requests.new(k)) for k in inside if paths[k][depth:])
        if key in paths:
            return {}
        if not isinstance(entry.value, Mapping):
            requests.missing.append(key)
        return entry.value

    def _add_leaf(self, key: str, entry: Entry) -> Any:
        saved, leaf = self._saved, entry.value
        kind = saved.tensors.get(key)
        is_plain = type(leaf) is torch.Tensor
        if is_plain and kind is not None and kind.shape != leaf.shape:
            if self._takes_any_size(key, entry):
                leaf = allocate(*kind, leaf.device)
            elif not leaf.numel() and not leaf.is_meta:
                self._grown.append((leaf, allocate(kind.shape, leaf.dtype)))
                self._requests.fill(key, self._grown[-1][1])
                return leaf
        elif self._is_open(entry):
            if key not in saved and key not in saved.mapped.computed:
                # Sharing a tensor with a saved key is no tie here: a fresh object's may be chance.
                self._requests.missing.append(key)
                return leaf
            if is_plain and leaf.numel() == 1:
                leaf = self._own_number(key, leaf)
        leaf = saved.models.parted.get(key, leaf)
        self._requests.fill(key, self._hooked.target(leaf))
        return leaf

    def _is_open(self, entry: Entry) -> bool:
        branch = self._tree.branches.get(entry.path[:-1])
        return branch is not None and branch.is_open

    def _takes_any_size(self, key: str, entry: Entry) -> bool:
        """Whether only the checkpoint can know the size of a tensor, which is then replaced."""
        # A module's own tensors are filled in place, wherever the module is.
        if entry.owner == "module" and "._extra_state" not in f".{key}":
            return False
        leaf, (shape, dtype) = entry.value, self._saved.tensors[key]
        is_bytes = leaf.dtype is dtype is torch.uint8 and leaf.ndim == len(shape) == 1
        return (is_bytes and self._is_open(entry)) or is_inside(entry.path, self._tree.unsized)

    def _own_number(self, key: str, leaf: torch.Tensor) -> torch.Tensor:
        """An object's fresh numbers may be one tensor until they differ, as a scheduler's are."""
        keys = self._numbers.setdefault(id(leaf), key), key
        if keys[0] == key or not set(keys) <= self._saved.tensors.keys():
            return leaf
        one, other = map(self._saved.read_tensor, keys)
        if torch.equal(one, other):
            return leaf
        self._parted[keys] = leaf, other
        return leaf.clone()

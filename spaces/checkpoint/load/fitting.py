"""Fits a fresh state's dicts and lists to the saved ones, which may be longer or shorter.

An object with `load_state_dict` gets all that was saved under its key. A module, or a list that the
caller made, keeps its form. The saved keys that it has no place for are reported, unless they are
another pipeline stage's. A dict that the caller made is a way to choose a subset of the saved keys,
so it gets only the keys that it has.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

from torch.optim import Optimizer

from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state.containers import is_module_state_dict
from spaces.checkpoint.state.restoring import Branch
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, key_of, stock_path

# An object is given up to this many bytes of new tensors, even if they may be another stage's.
_STAGE_BYTES = 64 << 20


class ContainerFit(NamedTuple):
    """How the containers of a fresh state differ from the saved ones."""

    # The branches in whose place something else was saved, such as None or an empty list.
    replaced: list[Path]
    # The lists that were saved shorter.
    lengths: dict[Path, int]
    # For each branch, the saved keys that it has no place for yet, by their paths inside it.
    added: dict[Path, dict[Path, str]]
    # The saved keys for which a module, a list or an object has no place.
    left_out: list[str]
    # For each branch, its keys in `left_out` that are not known to be another stage's.
    suspicious: dict[Path, list[str]]
    # Each `PerRank` that has nothing saved for this rank, and each `IfSaved` that has nothing.
    kept: list[Path]

    def drops(self, path: Path) -> bool:
        """Whether the fresh state's item at this path has no counterpart in the saved one."""
        if not self.replaced and not self.lengths and not self.kept:
            return False
        return path in self.kept or any(
            path[:depth] in self.replaced
            or path[:depth] in self.kept
            or (isinstance(step, int) and step >= self.lengths.get(path[:depth], step + 1))
            for depth, step in enumerate(path)
        )


def _texts(path: Path) -> tuple[str, ...]:
    """A stock checkpoint does not tell the key 1 from the key "1"."""
    return tuple(map(str, stock_path(path)))


def fit(tree: Tree, checkpoint: KeyMatch) -> ContainerFit:
    found, saved = ContainerFit([], {}, {}, [], {}, list(checkpoint.other_sizes)), checkpoint.paths
    found.kept.extend(unsaved(tree, checkpoint))
    for branch, keys in _unplaced(tree, saved):
        if branch.is_open and _takes(tree, checkpoint, branch, keys):
            found.added[branch.path] = {_inside(branch, checkpoint, key): key for key in keys}
        elif branch.is_open or not _is_a_choice(branch.node):
            found.left_out.extend(keys)
            if not is_stage(tree, checkpoint, branch, keys):
                found.suspicious[branch.path] = keys
    opened = [branch for branch in tree.branches.values() if branch.is_open]
    if not opened:
        return found
    lengths, keyed = _list_lengths(saved), _keyed(tree, checkpoint)
    for path, node, _ in opened:
        if found.drops(path):
            continue
        length = lengths.get(_texts(path))
        if length is None:
            if path and key_of(path) in saved and key_of(path) not in tree.entries:
                found.replaced.append(path)
        elif isinstance(node, (list, tuple)):
            while length < len(node) and (*path, length) not in keyed:
                length += 1
            if length < len(node):
                found.lengths[path] = length
    return found


def unsaved(tree: Tree, checkpoint: KeyMatch) -> list[Path]:
    """The paths of each `IfSaved` for which nothing was saved."""
    keys = {path: key_of(path) for path in tree.optional}
    return [at for at, key in keys.items() if key not in checkpoint and not checkpoint.under(key)]


def _is_a_choice(node: object) -> bool:
    """Whether a node picks among the saved keys. An optimizer's own plan checks its keys."""
    return isinstance(node, (Mapping, Optimizer)) and not is_module_state_dict(node)


def _takes(tree: Tree, checkpoint: KeyMatch, branch: Branch, new: list[str]) -> bool:
    """Whether an open branch is given the saved keys that it lacks."""
    is_list, depth = isinstance(branch.node, (list, tuple)), len(branch.path)
    if any(isinstance(checkpoint.paths[key][depth], int) != is_list for key in new):
        return False
    tensors = [checkpoint.tensors[key] for key in new if key in checkpoint.tensors]
    if tensors and branch.path in tree.laid_out:
        # The branch is sharded, and new tensors could only be loaded whole.
        return False
    size = sum(prod(tensor.shape) * tensor.dtype.itemsize for tensor in tensors)
    return size <= _STAGE_BYTES or not is_stage(tree, checkpoint, branch, new)


def is_stage(tree: Tree, checkpoint: KeyMatch, branch: Branch, new: list[str]) -> bool:
    """Whether some ranks wrote the tensors that a branch has, and others those that it lacks."""
    depth = len(branch.path)
    own = (key for key, entry in tree.entries.items() if entry.path[:depth] == branch.path)
    ours, theirs = checkpoint.writers(own), checkpoint.writers(new)
    # Replicas take turns to write, so it shows nothing if no rank had a second turn.
    repeated = all(side.total() > len(side) for side in (ours, theirs))
    return repeated and ours.keys().isdisjoint(theirs)


def _inside(branch: Branch, checkpoint: KeyMatch, key: str) -> Path:
    """Stock DCP turns keys into text, so a dict that is keyed by numbers gets numbers back."""
    step, *rest = checkpoint.paths[key][len(branch.path) :]
    numbered = isinstance(step, str) and re.fullmatch(r"0|-?[1-9][0-9]*", step)
    if (
        checkpoint.contents.catalog.is_stock
        and numbered
        and all(type(own) is int for own in branch.node)
    ):
        step = (int(numbered[0]),)
    return step, *rest


def _keyed(tree: Tree, checkpoint: KeyMatch) -> set[Path]:
    """The places that leave a key when they are saved. A ReLU in a list, say, leaves none."""
    paths = [*tree.optimizers]
    for path, value, _ in tree.entries.values():
        if not (checkpoint.contents.catalog.is_stock and isinstance(value, Mapping)):
            paths.append(path)
    return {path[: depth + 1] for path in paths for depth in range(len(path))}


def _unplaced(tree: Tree, saved: Mapping[str, Path]) -> Iterator[tuple[Branch, list[str]]]:
    """The saved keys that no entry takes, by the innermost branch that they lie in."""
    found: dict[tuple[str, ...], list[str]] = {}
    branches = {_texts(path): branch for path, branch in tree.branches.items()}
    for key in (key for key in saved if key not in tree.entries):
        steps = _texts(saved[key])
        if steps in branches:
            continue
        for depth in reversed(range(len(steps))):
            if steps[:depth] in branches:
                found.setdefault(steps[:depth], []).append(key)
                break
            if ".".join(steps[:depth]) in tree.entries:
                break
    return ((branches[steps], keys) for steps, keys in found.items())


def _list_lengths(saved: Mapping[str, Path]) -> dict[tuple[str, ...], int]:
    lengths: dict[tuple[str, ...], int] = {}
    for path in saved.values():
        for depth, step in enumerate(path):
            if isinstance(step, int):
                where = _texts(path[:depth])
                lengths[where] = max(lengths.get(where, 0), step + 1)
    return lengths

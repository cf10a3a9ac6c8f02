"""The nodes of a state tree, and how loaded values get back into its containers and objects."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any, Literal, NamedTuple

from spaces.adapters.leaves import is_leaf
from spaces.checkpoint.state import generators
from spaces.checkpoint.state.containers import copied, hand_back, is_branch
from spaces.sources.paths import Path, key_of, nest
from spaces_core.errors import LayoutError
from spaces_core.wording import abbreviate

# Puts what was loaded into a node, and returns what takes the node's place in its parent.
Restore = Callable[["Loaded"], Any]
# Whose state an entry is. The user's includes that of any object with a state dict.
Owner = Literal["user", "module", "optimizer"]


class Entry(NamedTuple):
    """A node that is saved under one key: a tensor, a view, a plain value or an empty mapping."""

    path: Path
    value: Any
    owner: Owner

    def restore(self, loaded: Loaded) -> Any:
        node = self.value
        value = loaded.values.get(key_of(self.path), node)
        if isinstance(node, MutableMapping) and isinstance(value, Mapping):
            # A Counter's update() would add to its counts.
            for name, item in value.items():
                node[name] = item
            return node
        return value if value is node else generators.restore(node, value)


class Branch(NamedTuple):
    """A node with keys inside: a dict, a list, a tuple, a module or an optimizer."""

    path: Path
    node: Any
    # An open branch goes to an object's `load_state_dict`, so it can take more or fewer items.
    is_open: bool


class Loaded(NamedTuple):
    """What a load brings, besides the tensors that it has filled in place."""

    # The new value of each entry, by its key.
    values: dict[str, Any]
    # The open branches in whose place something else was saved, each with that value.
    replaced: dict[Path, Any]
    # The open lists that were saved shorter, each with its saved length.
    lengths: dict[Path, int]
    # The items that each open branch gains, by their paths inside the branch.
    added: dict[Path, dict[Path, Any]]
    # Each `PerRank` that has nothing saved for this rank.
    kept: Collection[Path]
    # Each `PerRank` whose `resize` function was called, with the result.
    resized: dict[Path, Any]
    # The added keys that an object may not refuse, because no other rank has a place for them.
    required: Collection[str] = ()


def restore_branch(path: Path, node: Any, children: dict[Any, Restore]) -> Restore:
    """Restore a dict, a list or a tuple, given how to restore each of its items."""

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
            old = target[key]
            if value is old:
                continue
            if is_leaf(old) or (isinstance(old, (list, MutableMapping)) and is_branch(old)):
                reshaped = True
            else:
                target[key] = value
        if reshaped:
            # The object gets a copy and decides what to keep, as new keys may be other ranks'.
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


class ObjectState(NamedTuple):
    """The state of an object that has a pair of methods such as `state_dict` and its loader."""

    path: Path
    node: Any
    take: Callable[[], Any]
    give: Callable[[Any], object]
    # Restores the tree that `take` returned.
    contents: Restore
    # The open branches in that tree, but not those of the objects inside it.
    branches: list[Path]

    def restore(self, loaded: Loaded) -> Any:
        new = [key_of(at + below) for at in self.branches for below in loaded.added.get(at, ())]
        restored = self.contents(loaded)
        if not new:
            hand_back(restored, self.take, self.give)
        else:
            try:
                self.give(copied(restored))
            except Exception as error:
                self._restore_without(new, loaded, error)
        return self.node

    def _restore_without(self, new: list[str], loaded: Loaded, error: Exception) -> None:
        """Pipeline stages share a key, and a strict stage refuses the entries of the others."""
        lost = [repr(key) for key in new if key in loaded.required]
        if lost:
            raise LayoutError(
                f"The object at {key_of(self.path)!r} refused {abbreviate(lost)} ({error!r}), "
                "which would be lost. The state is partly loaded. Build the object as it was "
                "saved, or pass strict=False to go on without those keys."
            ) from error
        others = {at: items for at, items in loaded.added.items() if at not in self.branches}
        hand_back(self.contents(loaded._replace(added=others)), self.take, self.give)

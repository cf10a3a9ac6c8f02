"""Which containers of a state have keys inside, and how an object gets its own containers back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from operator import is_not
from typing import Any

import torch
from torch import nn

from spaces.adapters.leaves import SCALARS, is_leaf
from spaces.adapters.modules import bare_key
from spaces.adapters.trees import check_depth
from spaces.checkpoint.state import generators
from spaces.checkpoint.state.per_rank import PerRank
from spaces_client.tensor import RemoteTensor

_MUTABLE = (dict, list, set)


def is_stateful(node: object) -> bool:
    if isinstance(node, type) or not callable(getattr(node, "state_dict", None)):
        return False
    return callable(getattr(node, "load_state_dict", None))


def is_module_state_dict(node: object) -> bool:
    return isinstance(node, Mapping) and hasattr(node, "_metadata")


def bare_state(model: nn.Module) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """A module's `state_dict` and `load_state_dict`, without its wrappers' names in the keys."""
    state = model.state_dict()
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        return model.state_dict, model.load_state_dict
    wrapped = {bare_key(model, key): key for key in state}
    if list(wrapped) == list(state):
        taken = [state]
        return lambda: taken.pop() if taken else model.state_dict(), model.load_state_dict

    def give(loaded: Mapping[str, Any]) -> None:
        # A copy keeps the modules' version numbers, which are an attribute of the dict.
        own = copy.copy(state)
        own.clear()
        own.update((wrapped.get(key, key), value) for key, value in loaded.items())
        model.load_state_dict(own)

    return lambda: {bare: state[key] for bare, key in wrapped.items()}, give


def is_branch(node: object) -> bool:
    """Whether a node's items have keys of their own.

    An empty mapping is not a branch: it is saved under its own key, and a load may fill it.
    """
    if is_leaf(node) or is_stateful(node):
        return False
    if isinstance(node, Mapping):
        return bool(node)
    return isinstance(node, (list, tuple)) and _has_keys(node)


def _has_keys(node: object, depth: int = 1, *, in_tuple: bool = False) -> bool:
    """As in DCP, a tuple is pickled whole, unless it holds something that must not be pickled."""
    if isinstance(node, (list, tuple)):
        check_depth(depth)
        if type(node) in (list, tuple) and SCALARS.issuperset(map(type, node)):
            return False
        in_tuple |= isinstance(node, tuple) and not is_leaf(node)
        return any(_has_keys(item, depth + 1, in_tuple=in_tuple) for item in node)
    if isinstance(node, Mapping):
        check_depth(depth)
        items = node.values()
        return not in_tuple or any(_has_keys(item, depth + 1, in_tuple=True) for item in items)
    if isinstance(node, torch.Tensor):
        return not in_tuple or type(node) not in (torch.Tensor, nn.Parameter)
    is_special = isinstance(node, (RemoteTensor, PerRank)) or is_leaf(node)
    return type(node) not in (int, float) and (is_special or is_stateful(node))


def copied(node: Any) -> Any:
    """The same values in new dicts, lists and sets."""
    if not isinstance(node, _MUTABLE):
        return node
    new: Any = copy.copy(node)
    if is_branch(node):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            new[key] = copied(item)
    return new


def hand_back(state: Any, take: Callable[[], Any], give: Callable[[Any], object]) -> None:
    """Give an object the containers that it gave out, as others may share them with it.

    An object that first resets its containers wipes what it was given, so it then gets copies.
    """
    spare, before = copied(state), [(node, _items(node)) for node in _containers(state)]
    give(state)
    wiped = {
        id(node)
        for node, items in before
        if len(node) < len(items) or any(map(is_not, items, _items(node)))
    }
    if wiped and not wiped.isdisjoint(map(id, _containers(take()))):
        give(spare)


def put_into(node: Any, value: Any) -> Any:
    """Give a node a whole new value, in place if possible. Returns what takes the node's place."""
    if value is node:
        return node
    if is_stateful(node) and not is_stateful(value):
        node.load_state_dict(value)
        return node
    if isinstance(node, torch.Tensor) and isinstance(value, torch.Tensor):
        if (node.shape, node.dtype) != (value.shape, value.dtype):
            return value.to(node.device)
        node.detach().copy_(value)
        return node
    if isinstance(node, dict) and isinstance(value, Mapping):
        items = {key: put_into(node.get(key), item) for key, item in value.items()}
        node.clear()
        node.update(items)
        return node
    if isinstance(node, (list, tuple)) and isinstance(value, (list, tuple)) and is_branch(node):
        items_in_order = [*map(put_into, node, value), *value[len(node) :]]
        return getattr(node, "_make", type(node))(items_in_order)
    return generators.restore(node, value)


def _items(node: Any) -> list[Any]:
    return list(node.values() if isinstance(node, Mapping) else node)


def _containers(node: Any) -> Iterator[Any]:
    if isinstance(node, _MUTABLE):
        yield node
        if is_branch(node):
            for item in _items(node):
                yield from _containers(item)

"""The one door through which every kind of tensor becomes boxes."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeGuard

import torch

from spaces.adapters import dtensor
from spaces.adapters.local import Boxed, Linear, Local, is_instance
from spaces_protos.boxes import Box
from spaces_protos.errors import LayoutError
from spaces_protos.tensors import check_dense

Leaf = torch.Tensor | Boxed | Linear

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_leaf(value: object) -> TypeGuard[Leaf]:
    """Whether `localize` takes it. All else in a state dict is a container or a plain value."""
    return isinstance(value, (torch.Tensor, Boxed, Linear))


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def localize(leaf: Leaf, label: str) -> Local:
    """The boxes that this process holds. Nothing is copied. `label` names the leaf in errors."""
    if isinstance(leaf, (Boxed, Linear)):
        return leaf.localize(label)
    if type(leaf) not in _PLAIN:
        if is_dtensor(leaf):
            return dtensor.localize(leaf, label)
        if _is_sharded(leaf):
            return _localize_sharded(leaf, label)
    check_dense(leaf, label)
    shape = tuple(leaf.shape)
    return Local(shape, leaf.dtype, [(Box.whole(shape), leaf)] if all(shape) else [])


def mark(leaf: Leaf) -> Hashable:
    """A value that is quick to get, and changes whenever the leaf's memory is replaced."""
    other: Any = leaf
    if type(leaf) not in _PLAIN:
        if isinstance(leaf, (Boxed, Linear)):
            return tuple(mark(field) if field is leaf.tensor else field for field in leaf)
        if is_dtensor(leaf):
            return mark(dtensor.local_tensor(leaf)), other._spec
        if _is_sharded(leaf):
            return tuple(mark(shard.tensor) for shard in other.local_shards())
    try:
        return other.data_ptr(), other.dtype, other.shape, other.stride()
    except RuntimeError:
        # It has no strided memory, which `localize` will explain.
        return id(leaf)


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts and lists, by their paths joined with dots."""
    flat: dict[str, Any] = {}
    for name, value in _walk(tree, prefix):
        if name in flat:
            raise LayoutError(f"Two entries of the state dict have the path {name!r}. Rename one.")
        flat[name] = value
    return flat


def _walk(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if not is_leaf(value) and _is_branch(value):
            yield from _walk(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_branch(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(is_leaf(item) or _is_branch(item) for item in value)
    return isinstance(value, Mapping)


def _localize_sharded(tensor: Any, label: str) -> Local:
    shape, boxes = tuple(tensor.metadata().size), []
    for shard in tensor.local_shards():
        box = Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        boxes += Boxed(shape, box, shard.tensor).localize(label).boxes
    return Local(shape, tensor.metadata().tensor_properties.dtype, boxes)

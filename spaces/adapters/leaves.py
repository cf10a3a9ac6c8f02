"""Turns every kind of tensor into boxes, and a state dict into flat names.

A leaf is a tensor of any kind, a shard that was described by hand, or an object that lists its
shards by DCP's protocol.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeGuard

import torch

from spaces.adapters import checkpointable, deepspeed, dtensor
from spaces.adapters.overlap import placement
from spaces.adapters.shards import BoxShard, FlatShard, LocalShards, is_instance
from spaces.adapters.subclasses import unwrap
from spaces.adapters.trees import check_depth, walk
from spaces.adapters.windows import WindowedTensor
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import check_dense

Leaf = torch.Tensor | BoxShard | FlatShard

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
SCALARS = frozenset({str, int, float, bool, type(None)})
_ATOMS = PLAIN | SCALARS
_COMMON = SCALARS | {dict, list, tuple}
# The kinds of leaf that never list their shards by DCP's protocol.
_OWN = _ATOMS | {BoxShard, FlatShard}


def is_leaf(value: object) -> TypeGuard[Leaf]:
    """Whether `localize` takes the value.

    The rest of a state dict is containers and plain values.
    """
    if isinstance(value, (torch.Tensor, BoxShard, FlatShard)):
        return True
    return type(value) not in _COMMON and checkpointable.lists_shards(type(value))


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def is_sharded_tensor(value: object) -> bool:
    return is_instance(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor")


def is_checkpointable(leaf: Any) -> bool:
    """Whether a leaf lists its own shards. A DTensor leaves that to its local tensor, if it can."""
    return checkpointable.lists_shards(leaf._local_tensor if is_dtensor(leaf) else leaf)


def is_elsewhere(leaf: Any) -> bool:
    """Whether a leaf lists no shard on this rank, which then may not even know its dtype."""
    if type(leaf) is WindowedTensor:
        return leaf.is_elsewhere()
    if type(leaf) in _OWN:
        return False
    return is_leaf(leaf) and is_checkpointable(leaf) and not split(leaf)[0]


def localize(leaf: Leaf, label: str) -> LocalShards:
    """The boxes that this process holds. Nothing is copied. `label` names the leaf in errors."""
    if isinstance(leaf, (BoxShard, FlatShard)):
        return leaf.localize(label)
    if type(leaf) not in PLAIN:
        if is_checkpointable(leaf):
            return checkpointable.localize(leaf, label)
        if is_dtensor(leaf):
            return dtensor.localize(leaf, label)
        if is_sharded_tensor(leaf):
            return _localize_sharded(leaf, label)
        leaf = unwrap(leaf)
    check_dense(leaf, label)
    shape = tuple(leaf.shape)
    if shape == (0,):
        deepspeed.refuse_placeholder(leaf, label)
    return LocalShards(shape, leaf.dtype, [(Box.whole(shape), leaf)] if all(shape) else [])


def split(leaf: Any) -> tuple[list[torch.Tensor], Hashable]:
    """The plain tensors behind a leaf, and a key for their places in the global tensor."""
    if type(leaf) not in PLAIN:
        if isinstance(leaf, (BoxShard, FlatShard)):
            return [leaf.tensor], tuple(field for field in leaf if field is not leaf.tensor)
        if is_checkpointable(leaf):
            shape, dtype, boxes = checkpointable.localize(leaf, f"A {type(leaf).__name__}")
            return [tensor for _, tensor in boxes], (shape, dtype, *(box for box, _ in boxes))
        if is_dtensor(leaf):
            return [dtensor.local_tensor(leaf)], dtensor.layout_key(leaf)
        if is_sharded_tensor(leaf):
            shards, metadata = leaf.local_shards(), leaf.metadata()
            offsets = tuple(tuple(shard.metadata.shard_offsets) for shard in shards)
            layout = metadata.size, metadata.tensor_properties.dtype, offsets
            return [shard.tensor for shard in shards], layout
        return [unwrap(leaf)], None
    return [leaf], None


def tensor_of(leaf: Leaf) -> torch.Tensor:
    """The tensor in a shard that was described by hand. Any other leaf is a tensor itself."""
    return leaf.tensor if isinstance(leaf, (BoxShard, FlatShard)) else leaf


def memory_key(leaf: Leaf) -> Hashable:
    """A key that is equal for leaves with the same values in the same memory, like tied weights."""
    tensors, layout = split(leaf)
    return layout, *map(placement, tensors)


def flatten(
    tree: Mapping[Any, Any], prefix: str = "", see_branch: Callable[[Any], object] = id
) -> dict[str, Any]:
    """The leaves and plain values of nested dicts and lists, by their paths joined with dots.

    If the tree is nested, `see_branch` is called with each of its containers.
    """
    flat = dict(tree.items())
    if not prefix and {*map(type, flat)} <= {str} and {*map(type, flat.values())} <= _ATOMS:
        return flat
    flat = {}

    def add(path: str, item: Any) -> None:
        name = path[:-1]
        if name in flat:
            raise LayoutError(f"Two entries of the state dict have the path {name!r}. Rename one.")
        flat[name] = item

    walk(tree, prefix, _is_branch, _dotted, add, lambda _, branch, __: see_branch(branch))
    return flat


def places_in(tree: Mapping[Any, Any]) -> dict[str, tuple[Any, Any]]:
    """The container and the key of each leaf and plain value, by its path."""
    found = {}

    def add(path: str, branch: Any, names: dict[Any, str | None]) -> None:
        found.update({name[:-1]: (branch, key) for key, name in names.items() if name})

    walk(tree, "", _is_branch, _dotted, lambda path, item: path, add)
    return found


def map_leaves(tree: Any, replace: Callable[[str], Any], prefix: str = "") -> Any:
    """A copy of the tree in which each leaf is replaced by a function of its path."""

    def visit(path: str, item: Any) -> Any:
        return replace(path[:-1]) if is_leaf(item) else item

    return walk(tree, prefix, _is_branch, _dotted, visit)


def _dotted(path: str, branch: object, key: object) -> str:
    return f"{path}{key}."


def _is_branch(value: object, depth: int = 1) -> bool:
    """A list with no tensor and no dict in it is one plain value, as it is in DCP."""
    if type(value) in _ATOMS or is_leaf(value):
        return False
    if isinstance(value, (list, tuple)):
        if SCALARS.issuperset(map(type, value)):
            return False
        check_depth(depth)
        return any(is_leaf(item) or _is_branch(item, depth + 1) for item in value)
    return isinstance(value, Mapping)


def _localize_sharded(tensor: Any, label: str) -> LocalShards:
    shape, boxes = tuple(tensor.metadata().size), []
    for shard in tensor.local_shards():
        box = Box(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        boxes += BoxShard(shape, box, shard.tensor).localize(label).boxes
    return LocalShards(shape, tensor.metadata().tensor_properties.dtype, boxes)

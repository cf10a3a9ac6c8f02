"""Objects that list their own shards by DCP's protocol, as `LocalShardsWrapper` does.

`__create_chunk_list__` gives the boxes that this rank holds, `__get_tensor_shard__` the memory of
each, and `__create_write_items__` the global shape. Such an object need not be a tensor.
"""

from __future__ import annotations

from typing import Any

import torch

from spaces.adapters.overlap import placement
from spaces.adapters.shards import BoxShard, LocalShards, as_shape
from spaces.adapters.subclasses import unwrap
from spaces.adapters.windows import WindowedTensor
from spaces_core.errors import LayoutError, SpacesError
from spaces_core.geometry.boxes import Box, Shape

# The protocol passes a key around. A leaf may have several keys, so all get this one.
_KEY = "tensor"


def lists_shards(thing: object) -> bool:
    return hasattr(thing, "__create_chunk_list__")


def localize(leaf: Any, label: str) -> LocalShards:
    if type(leaf) is WindowedTensor:
        return leaf.local_shards(label)
    try:
        with torch.no_grad():
            return _localize(leaf, label)
    except SpacesError:
        raise
    except Exception as error:
        raise LayoutError(
            f"{label} could not list its shards by DCP's protocol: {error!r}. It needs "
            "__create_write_items__, __create_chunk_list__ and __get_tensor_shard__."
        ) from error


def _localize(leaf: Any, label: str) -> LocalShards:
    # DCP is slow to import, and an object that has these methods has imported it already.
    from torch.distributed.checkpoint.metadata import MetadataIndex

    shape, dtype = _global_kind(leaf, label)
    boxes: list[tuple[Box, torch.Tensor]] = []
    for number, chunk in enumerate(leaf.__create_chunk_list__()):
        box = Box(as_shape(chunk.offsets, "offset", label), as_shape(chunk.sizes, "length", label))
        if not box.volume:
            continue
        index = MetadataIndex(_KEY, box.offset, number)
        shard, again = (unwrap(leaf.__get_tensor_shard__(index)) for _ in range(2))
        if len(shape) == len(box.offset) and box.intersect(Box.whole(shape)) != box:
            raise LayoutError(
                f"{label} has the shard {box}, which lies outside the size {list(shape)} that it "
                "gives. A LocalShardsWrapper knows no global size, so pass it to "
                "DTensor.from_local with shape= and stride=."
            )
        boxes += BoxShard(shape, box, shard).localize(label).boxes
        if placement(shard) != placement(again):
            raise LayoutError(
                f"{label} gives a new copy of its shard {box} at each call, so a load would be "
                "lost. Have __get_tensor_shard__ return the shard's own memory."
            )
    dtypes = {shard.dtype for _, shard in boxes}
    if len(dtypes) > 1:
        raise LayoutError(f"{label} has shards of several dtypes. Give each dtype its own key.")
    return LocalShards(shape, next(iter(dtypes), dtype), boxes)


def _global_kind(leaf: Any, label: str) -> tuple[Shape, torch.dtype]:
    """The shape and the dtype. A rank that has nothing to write can only ask the object itself."""
    items = leaf.__create_write_items__(_KEY, leaf)
    if any(item.tensor_data is None or item.index.fqn != _KEY for item in items):
        raise LayoutError(
            f"{label} writes more than the shards of one tensor. Give it state_dict() and "
            "load_state_dict() instead, with a key for each part."
        )
    if items:
        size, dtype = items[0].tensor_data.size, items[0].tensor_data.properties.dtype
    else:
        size = leaf.size() if hasattr(leaf, "size") else leaf.shape
        dtype = getattr(leaf, "dtype", torch.float32)
    return as_shape(size, "size", label), dtype

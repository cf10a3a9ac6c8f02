"""The moments of torchao's 8-bit, 4-bit and fp8 optimizers, as plain tensors with global shapes.

torchao flattens a rank's shard of a moment, and quantizes it in blocks that have one scale each. It
leaves a shard unquantized if the shard is small, or is no whole number of blocks. A moment is saved
in one of three forms:

    exp_avg                        no rank's shard is quantized
    exp_avg.codes, .scale, .qmap   all are, in the blocks that the whole tensor would have
    exp_avg.<ranges>.<part>        any other case: each shard by itself, as those parts or `values`

The second form loads wherever the shards end between blocks, and the third only into the same
shards. A load keeps the saved form, even where a first step would choose another, so training goes
on exactly as it would have. All ranks pick the same form without talking, as each can work out what
every other rank holds.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from math import prod
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from spaces.adapters import dtensor
from spaces.adapters.leaves import PLAIN, Leaf, is_dtensor
from spaces.adapters.shards import BoxShard, FlatShard, SavedShape, is_instance
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box, Shape

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# torchao quantizes no shard with fewer elements.
_FEWEST = 4096
# For each loaded moment, whether it came from one of the first two forms, which then still fits it.
_loaded_whole = WeakTensorKeyDictionary()
# The answers of `_starts_uniform`, by layout and block size.
_uniform: dict[Hashable, bool] = {}


def is_low_bit(optimizer: object) -> bool:
    return is_instance(optimizer, "torchao.optim.adam", "_AdamBase")


def unlisted_settings(optimizer: Any) -> dict[str, bool]:
    """torchao's groups do not tell Adam from AdamW, so that is saved as torch's groups have it."""
    return {"decoupled_weight_decay": optimizer.is_adamw} if is_low_bit(optimizer) else {}


def opened(
    optimizer: Any, name: str, state: Mapping[str, Any], *, is_flattened: bool
) -> dict[str, Any]:
    """A parameter's state with each moment in its saved form. Nothing is copied."""
    found = dict(state)
    for key in state.keys() & _MOMENTS:
        moment, block = state[key], optimizer.block_size
        local = _local(moment)
        if is_flattened and _is_quantized(local):
            raise _under_fsdp1(name)
        if not is_dtensor(moment) and not _is_quantized(local):
            continue
        boxes = _own_boxes(moment, name)
        if not boxes and moment.numel():
            # This rank cannot know whether the others have quantized theirs.
            del found[key]
            continue
        is_whole = _loaded_whole.get(moment) or _starts_uniform(moment, block, name)
        if is_whole and not _is_quantized(local):
            continue
        parts = _global_parts(local, tuple(moment.shape), boxes) if is_whole else None
        found[key] = parts or {_name_of(boxes): _own_parts(local)}
    return found


def take_moments(
    optimizer: Any, name: str, saved: dict[str, Any], flat: FlatShard | None
) -> dict[str, dict[str, SavedShape]]:
    """Remove the moments that need `blank` from a parameter's saved entries.

    Returns the saved tensors of each such moment. `flat` is the parameter's range under FSDP1.
    """
    is_ours, moments = is_low_bit(optimizer), dict[str, dict[str, SavedShape]]()
    for key in [key for key in saved if key.partition(".")[0] in _MOMENTS]:
        if is_ours and flat is None:
            entry = saved.pop(key)
            if isinstance(entry, SavedShape):
                moments.setdefault(key.partition(".")[0], {})[key] = entry
        elif is_ours and "." in key:
            raise _under_fsdp1(name)
        elif "." in key and type(optimizer).step.__module__.startswith("torch."):
            raise LayoutError(
                f"The state of {name!r} was saved by one of torchao's low-bit optimizers, and this "
                f"is {type(optimizer).__name__}. Build the same optimizer, or leave it out of "
                "the state to start it afresh."
            )
    return moments


def blank(
    optimizer: Any,
    param: torch.Tensor,
    name: str,
    key: str,
    saved: Mapping[str, SavedShape],
    state: Mapping[str, Any],
) -> tuple[torch.Tensor, dict[str, Leaf]]:
    """A moment to load into, and the leaf for each saved tensor that this rank needs.

    The moment that `state` has is used again if it fits.
    """
    boxes, stem = _own_boxes(param, name), f"{key}."
    is_whole = _was_whole(key, saved)
    if not is_whole and boxes:
        stem += f"{_name_of(boxes)}."
        if not any(at.startswith(stem) for at in saved):
            raise _other_shards(name, boxes, "was saved shard by shard, in other shards")
    is_quantized = bool(boxes) and f"{stem}codes" in saved
    moment = state.get(key)
    if moment is None or _is_quantized(_local(moment)) != is_quantized:
        if is_quantized and _local(param).numel() % optimizer.block_size:
            raise _other_shards(name, boxes, f"is quantized in blocks of {optimizer.block_size}")
        moment = _zeros(optimizer, param.detach(), key, is_quantized=is_quantized)
    if key in saved:
        return moment, {key: moment}
    if not boxes:
        return moment, {}
    local = _local(moment)
    parts = _global_parts(local, tuple(param.shape), boxes) if is_whole else _own_parts(local)
    if parts is None:
        raise _other_shards(name, boxes, f"is quantized in blocks of {optimizer.block_size}")
    leaves = {stem + at: _as_saved(part, saved.get(stem + at)) for at, part in parts.items()}
    kinds = {at: SavedShape(leaf.shape, leaf.tensor.dtype) for at, leaf in leaves.items()}
    if is_quantized and kinds != {at: kind for at, kind in saved.items() if at.startswith(stem)}:
        raise LayoutError(
            f"The state of {name!r} was quantized in another way than this "
            f"{type(optimizer).__name__} does with block_size={optimizer.block_size}. Build the "
            "same optimizer, or leave it out of the state to start it afresh."
        )
    return moment, dict(leaves)


def note_loaded(moment: torch.Tensor, key: str, saved: Mapping[str, SavedShape]) -> None:
    """Call this once a moment from `blank` has been filled."""
    _loaded_whole[moment] = _was_whole(key, saved)


def refuse_sharded(leaf: Any, key: str) -> None:
    """Only its optimizer can say how the other ranks' shards of a moment are quantized."""
    if is_dtensor(leaf) and type(_local(leaf)).__module__.startswith("torchao.optim."):
        raise LayoutError(
            f"{key!r} is the sharded state of a low-bit optimizer. Put the optimizer itself and "
            "its model in the state, and not the optimizer's state dict."
        )


def _was_whole(key: str, saved: Mapping[str, SavedShape]) -> bool:
    return key in saved or f"{key}.codes" in saved


def _as_saved(part: BoxShard, saved: SavedShape | None) -> BoxShard:
    """An optimizer's own `state_dict()` has flat scales and codes, which fit an unsharded part."""
    is_unsharded = part.box.length == part.shape
    if is_unsharded and saved is not None and saved.shape == (part.box.volume,):
        return _whole(part.tensor.view(-1))
    return part


def _zeros(optimizer: Any, param: Any, key: str, *, is_quantized: bool) -> torch.Tensor:
    local = _local(param)
    if is_quantized:
        zeros = optimizer._subclass_zeros(local, key == "exp_avg", optimizer.block_size)
    else:
        zeros = torch.zeros_like(local)
    if is_dtensor(param):
        # This keeps the local tensor where it is, which `from_local` would move to the mesh's
        # device although the parameter is offloaded.
        zeros = type(param)(zeros, param._spec, requires_grad=False)
    moment: torch.Tensor = zeros
    return moment


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _is_quantized(local: Any) -> bool:
    return type(local) not in PLAIN and hasattr(local, "codes")


def _own_boxes(tensor: Any, name: str) -> list[Box]:
    if is_dtensor(tensor):
        return dtensor.boxes_at(tensor, tensor.device_mesh.get_coordinate(), repr(name))
    return [Box.whole(tuple(tensor.shape))] if tensor.numel() else []


def _name_of(boxes: list[Box]) -> str:
    ranges = ((f"{at}-{at + length}" for at, length in zip(*box)) for box in boxes)
    return "+".join(map("_".join, ranges))


def _starts_uniform(moment: Any, block: int, name: str) -> bool:
    """Whether a first step quantizes no rank's shard, or all in the blocks of the whole tensor."""
    if not is_dtensor(moment):
        return True
    layout = dtensor.layout_key(moment), block
    if layout not in _uniform:
        coordinates = itertools.product(*map(range, moment.device_mesh.shape))
        shards = list(
            filter(None, (dtensor.boxes_at(moment, at, repr(name)) for at in coordinates))
        )
        sizes = [sum(box.volume for box in boxes) for boxes in shards]
        quantized = [size >= _FEWEST and not size % block for size in sizes]
        _uniform[layout] = not any(quantized) or (
            all(quantized) and all(_in_units(tuple(moment.shape), one, block) for one in shards)
        )
    return _uniform[layout]


def _in_units(shape: Shape, boxes: list[Box], unit: int) -> tuple[Shape, Box] | None:
    """The shape and the shard of a tensor that has one element for every `unit` of this one's.

    The last dimensions are joined until they hold whole units. It returns None if the shard is not
    one box of whole units.
    """
    dims = [dim for dim in range(len(shape)) if not prod(shape[dim:]) % unit]
    if len(boxes) != 1 or not dims:
        return None
    dim, (offset, length) = dims[-1], boxes[0]
    inner = prod(shape[dim + 1 :])
    start, size = offset[dim] * inner, length[dim] * inner
    if length[dim + 1 :] != shape[dim + 1 :] or start % unit or size % unit:
        return None
    box = Box((*offset[:dim], start // unit), (*length[:dim], size // unit))
    return (*shape[:dim], prod(shape[dim:]) // unit), box


def _global_parts(local: Any, shape: Shape, boxes: list[Box]) -> dict[str, BoxShard] | None:
    """A quantized shard's tensors as boxes of global ones, or None if it splits a block."""
    parts = _own_parts(local)
    for part in ("codes", "scale"):
        tensor = parts[part].tensor
        place = _in_units(shape, boxes, local.numel() // tensor.numel())
        if place is None:
            return None
        parts[part] = BoxShard(*place, tensor.view(place[1].length))
    return parts


def _own_parts(local: Any) -> dict[str, BoxShard]:
    if not _is_quantized(local):
        return {"values": _whole(local)}
    return {part: _whole(getattr(local, part)) for part in local.tensor_attrs}


def _whole(tensor: torch.Tensor) -> BoxShard:
    shape = tuple(tensor.shape)
    return BoxShard(shape, Box.whole(shape), tensor)


def _other_shards(name: str, boxes: list[Box], reason: str) -> LayoutError:
    return LayoutError(
        f"The low-bit state of {name!r} {reason}, so this rank's shard {boxes[0]} cannot take it "
        "exactly. Resume with the sharding and the world size that saved it, or leave the "
        "optimizer out of the state to start it afresh."
    )


def _under_fsdp1(name: str) -> LayoutError:
    return LayoutError(
        f"The low-bit state of {name!r} cannot be placed in FSDP1's flat shards, whose blocks "
        "ignore where a parameter begins. Use fully_shard."
    )

"""The live shards of FullyShardedDataParallel, found with no collective.

FSDP's own state dicts are copies. The memory that training changes is each unit's flat parameter.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from spaces.adapters.shards import FlatShard, loaded_class
from spaces_core.errors import LayoutError

FLAT_PARAMETER = "_flat_param"


def unit_class() -> Any:
    return loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")


def add_hidden(unit: Any, taken: dict[int, dict[str, Any]]) -> None:
    """Record in `taken` this rank's part of each parameter that a unit manages, even a tied one."""
    if unit._handle is None:
        return
    flat = unit._handle.flat_param
    if any(extension is not None for extension in flat._param_extensions):
        raise LayoutError(
            "This FSDP1 model wraps tensor-parallel parameters, whose layout it does not record. "
            "Use fully_shard over tensor parallelism, or register its sharded state_dict()."
        )
    # Between a forward and its backward, .data is the gathered parameter.
    shard = flat._local_shard if hasattr(flat, "_local_shard") else flat.data
    for param, shape, strides, place in zip(
        flat._param_infos, flat._shapes, flat._strides, flat._shard_param_infos
    ):
        # A parameter that is dense but not row-major, such as a channels-last one, is flattened
        # in the order of its memory.
        order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
        start, length, at = 0, 0, 0
        if place.in_shard:
            start, length = place.intra_param_start_idx, place.numel_in_shard
            at = place.offset_in_shard
        leaf = FlatShard(tuple(shape), start, length, shard, at, order)
        taken.setdefault(id(param.module), {})[param.param_name] = leaf
    for tied in flat._shared_param_infos:
        leaf = taken[id(tied.prim_module)][tied.prim_param_name]
        taken.setdefault(id(tied.module), {})[tied.param_name] = leaf


def optimized(
    unit: Any, taken: dict[int, dict[str, Any]]
) -> list[tuple[Any, list[FlatShard], bool]]:
    """The tensors of a unit that an optimizer may hold.

    Each comes with the leaves that lie in it, and with whether it is the flat parameter.
    """
    if unit._handle is None:
        return []
    flat = unit._handle.flat_param
    leaves = [taken[id(param.module)][param.param_name] for param in flat._param_infos]
    if flat._params is None:
        return [(flat, leaves, True)]
    return [(param, [leaf], False) for param, leaf in zip(flat._params, leaves)]


def own_range(unit: Any, leaf: FlatShard) -> FlatShard | None:
    """The leaf as the range that its original parameter holds, or None if that is not flattened."""
    return leaf._replace(at=None) if unit._handle.uses_sharded_strategy else None


def has_run(unit: Any) -> bool:
    return unit._is_root is not None


def drop_gathered(unit: Any) -> None:
    """Free the unit's gathered parameters, so that its next forward gathers the shards again."""
    handle = unit._handle
    if handle is None or not has_run(unit):
        return
    if handle._training_state.name == "SUMMON_FULL_PARAMS":
        raise LayoutError(
            "The model is inside summon_full_params, which would hide or undo a write to its "
            "shards. Leave that block first."
        )
    if handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(free_unsharded_flat_param=True)


def original_buffer_dtypes(module: nn.Module) -> dict[str, torch.dtype]:
    """By name, the dtypes that a unit's buffers had before `buffer_dtype` converted them."""
    dtypes: dict[str, torch.dtype] = vars(module).get("_buffer_name_to_orig_dtype", {})
    return dtypes

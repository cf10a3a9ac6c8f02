"""The live shards of FullyShardedDataParallel, found with no collective.

FSDP's own state dicts are copies. The memory that training changes is each unit's flat parameter.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from spaces.adapters.leaves import is_instance
from spaces.adapters.local import Linear
from spaces_protos.errors import LayoutError

FLAT_PARAMETER = "_flat_param"

# For each module, by its id: the parameters that a flat parameter has taken over, by name.
Flattened = dict[int, dict[str, Linear]]


def is_unit(module: nn.Module) -> bool:
    return is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def add_flattened(unit: Any, flattened: Flattened) -> None:
    """Record this rank's part of each parameter that one unit manages, tied ones included."""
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
        leaf = Linear(tuple(shape), start, length, shard, at, order)
        flattened.setdefault(id(param.module), {})[param.param_name] = leaf
    for tied in flat._shared_param_infos:
        leaf = flattened[id(tied.prim_module)][tied.prim_param_name]
        flattened.setdefault(id(tied.module), {})[tied.param_name] = leaf


def after_lazy_init(model: nn.Module, callback: Callable[[], None]) -> None:
    """Call back once after the first forward, in which FSDP may cast buffers and pin shards."""
    root: Any = next(filter(is_unit, model.modules()), None)
    if root is None or root._is_root is not None:
        return

    def hook(*_: object) -> None:
        handle.remove()
        callback()

    handle = root.register_forward_hook(torch.compiler.disable(hook))

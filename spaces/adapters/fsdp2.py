"""The live shards of modules that went through fully_shard, found with no collective."""

from __future__ import annotations

from typing import Any

import torch

from spaces.adapters.shards import loaded_class


def unit_class() -> Any:
    return loaded_class("torch.distributed.fsdp", "FSDPModule")


def add_hidden(unit: Any, taken: dict[int, dict[str, Any]]) -> None:
    """Record in `taken` the shards of a unit whose modules now show gathered parameters instead."""
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:
        # Older releases of torch have one group in each unit.
        groups = [state._fsdp_param_group]
    for group in groups:
        if group is None or group.is_sharded:
            continue
        for param in group.fsdp_params:
            info = param._module_info
            shard: torch.Tensor = param.sharded_param
            modules = (info.module, *info.shared_modules)
            for module, name in zip(modules, (info.param_name, *info.shared_param_names)):
                taken.setdefault(id(module), {})[name] = shard


def has_run(unit: Any) -> bool:
    return unit._get_fsdp_state()._is_root is not None


def drop_gathered(unit: Any) -> None:
    unit.reshard()

"""Which ranks hold the shards of a model or a state dict between them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from spaces.adapters import fsdp1
from spaces.adapters.leaves import PLAIN, is_dtensor, is_sharded_tensor


def ranks_sharing(leaves: Iterable[Any], units: Iterable[nn.Module]) -> set[int]:
    """Their ranks in the default process group. `units` are the modules that FSDP manages."""
    meshes, groups = {}, set()
    for leaf in leaves:
        if type(leaf) in PLAIN:
            continue
        if is_dtensor(leaf) and not all(placement.is_replicate() for placement in leaf.placements):
            meshes[id(leaf.device_mesh)] = leaf.device_mesh
        elif is_sharded_tensor(leaf):
            groups.add(leaf._process_group)
    fsdp1_units: list[Any] = [unit for unit in units if isinstance(unit, fsdp1.unit_class())]
    groups.update(unit.process_group for unit in fsdp1_units if _is_sharding(unit))
    ranks = {rank for mesh in meshes.values() for rank in mesh.mesh.flatten().tolist()}
    return ranks.union(*map(dist.get_process_group_ranks, groups))


def _is_sharding(unit: Any) -> bool:
    return bool(unit.sharding_strategy.name != "NO_SHARD")

"""Finds the ranks over which a model or a state dict is sharded."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from spaces.adapters import fsdp1
from spaces.adapters.leaves import PLAIN, is_dtensor, is_sharded_tensor


def ranks_sharing(leaves: Collection[Any], units: Iterable[nn.Module]) -> set[int]:
    """The ranks of the default group that hold the shards. `units` are the modules of FSDP."""
    meshes, groups = {}, set()
    # Every pull calls this function, and most targets hold only plain tensors.
    if PLAIN.issuperset(map(type, leaves)):
        leaves = ()
    for leaf in leaves:
        if is_dtensor(leaf) and not all(placement.is_replicate() for placement in leaf.placements):
            meshes[id(leaf.device_mesh)] = leaf.device_mesh
        elif is_sharded_tensor(leaf):
            groups.add(leaf._process_group)
    fsdp1_units: list[Any] = [unit for unit in units if isinstance(unit, fsdp1.unit_class())]
    groups.update(unit.process_group for unit in fsdp1_units if _is_sharding(unit))
    return _spanned(list(meshes.values())).union(*map(dist.get_process_group_ranks, groups))


def _spanned(meshes: list[Any]) -> set[int]:
    """The ranks that these meshes link to this rank, directly or through other ranks.

    If some tensors are sharded over the rows of a mesh and others over its columns, that is the
    whole mesh.
    """
    members = [set(mesh.mesh.flatten().tolist()) for mesh in meshes]
    together: set[int] = set().union(*members)
    if not members or together in members:
        return together
    grid = meshes[0]._get_root_mesh().mesh
    places = torch.isin(grid, torch.tensor(list(together), device=grid.device)).nonzero()
    if len(places) < len(together):
        return set(range(dist.get_world_size()))
    # Take every dimension along which these ranks differ.
    index = tuple(
        slice(None) if along.unique().numel() > 1 else int(along[0]) for along in places.T
    )
    return set(grid[index].flatten().tolist())


def _is_sharding(unit: Any) -> bool:
    return bool(unit.sharding_strategy.name != "NO_SHARD")

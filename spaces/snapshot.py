"""Frozen copies of a rank's pieces."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from spaces.adapters.leaves import Leaf, flatten, localize, mark
from spaces.adapters.local import Local
from spaces.adapters.modules import module_leaves
from spaces.publisher import Publisher, shards_of
from spaces.updates import Updates
from spaces.values import Packed, pack_values
from spaces_client.targets import allocate
from spaces_protos.errors import LayoutError, VersionConflictError
from spaces_server.holder import Holder


def _copy(local: Local, dtype: torch.dtype | None) -> Local:
    # Always new memory: readers of the snapshot before may still be copying from that one.
    dtype = dtype if dtype is not None and local.dtype.is_floating_point else local.dtype
    boxes = [(box, allocate(box.length, dtype).copy_(held.detach())) for box, held in local.boxes]
    return Local(local.shape, dtype, boxes)


def take_snapshot(
    state: nn.Module | Mapping[Any, Any],
    prefix: str,
    dtype: torch.dtype | None,
    holder: Holder,
    publisher: Publisher,
    updates: Updates,
) -> None:
    if holder.state().writing:
        raise VersionConflictError(
            f"Rank {holder.rank} is inside an update(), or its last one raised, so its tensors "
            "have no version. Take the snapshot after an update has ended."
        )
    leaves: Mapping[str, Leaf | Packed]
    if isinstance(state, nn.Module):
        leaves = module_leaves(state, prefix)
    elif isinstance(state, Mapping):
        leaves = pack_values(flatten(state, prefix))
    else:
        raise LayoutError(
            f"snapshot copies a module or a state dict, not a {type(state).__name__}."
        )
    copies: dict[Hashable, Local] = {}
    shards = []
    for name, leaf in leaves.items():
        if isinstance(leaf, Packed):
            shards.append(leaf.shard(name))
            continue
        local, memory = localize(leaf, repr(name)), mark(leaf)
        if memory not in copies:
            copies[memory] = _copy(local, dtype)
        shards += shards_of(name, copies[memory])
    version = holder.state().version
    # Readers tell one rank's new copy from another's old one by the version alone.
    if any(p.frozen_version == version for name in leaves for p in holder.table.pieces(name)):
        with updates.update(None):
            pass
    publisher.freeze(shards, holder.state().version)

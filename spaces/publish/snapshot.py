"""Frozen copies of a rank's pieces."""

from __future__ import annotations

import secrets
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from spaces.adapters.leaves import Leaf, flatten, localize, memory_key
from spaces.adapters.modules import module_leaves
from spaces.adapters.shards import LocalShards
from spaces.adapters.values import Packed, pack_values
from spaces.publish.publisher import Publisher, shards_of
from spaces.publish.updates import Updates
from spaces_core.arguments import expect
from spaces_core.errors import LayoutError, VersionConflictError
from spaces_core.faults import fault_point
from spaces_core.limits import MAX_LEASE_SECONDS
from spaces_core.seqlock import undisturbed
from spaces_core.system.tensors import allocate, convert
from spaces_server.store.pieces import Shard
from spaces_server.store.store import RankStore


def _copy(local: LocalShards, dtype: torch.dtype | None) -> LocalShards:
    # Always new memory: readers of the snapshot before may still be copying from that one.
    dtype = dtype if dtype is not None and local.dtype.is_floating_point else local.dtype
    boxes = [(b, convert(allocate(b.length, dtype), held.detach())) for b, held in local.boxes]
    return LocalShards(local.shape, dtype, boxes)


@contextmanager
def _steady(store: RankStore) -> Iterator[int]:
    """Keep other threads' updates out of the block. Gives the version that the memory holds."""
    lease = secrets.randbits(63)
    try:
        version = store.pin(lease, 0, MAX_LEASE_SECONDS, renew=False)
        before = store.state()
        if version == before.version:
            yield version
        if version != before.version or not undisturbed(before, store.state()):
            raise VersionConflictError(
                f"Rank {store.rank} is inside an update(), or its last one raised, so its tensors "
                "have no version. Take the snapshot after an update has ended."
            )
    finally:
        store.unpin(lease)


def _copies(
    state: nn.Module | Mapping[Any, Any], prefix: str, dtype: torch.dtype | None
) -> list[Shard]:
    leaves: Mapping[str, Leaf | Packed]
    if isinstance(state, nn.Module):
        leaves = module_leaves(state, prefix)
    elif isinstance(state, Mapping):
        leaves = pack_values(flatten(state, prefix))
    else:
        raise LayoutError(
            f"snapshot copies a module or a state dict, not a {type(state).__name__}."
        )
    copies: dict[Hashable, LocalShards] = {}
    shards = []
    for name, leaf in leaves.items():
        if isinstance(leaf, Packed):
            shards.append(leaf.shard(name))
            continue
        local, memory = localize(leaf, repr(name)), memory_key(leaf)
        if memory not in copies:
            copies[memory] = _copy(local, dtype)
        shards += shards_of(name, copies[memory])
    return shards


def take_snapshot(
    state: nn.Module | Mapping[Any, Any],
    prefix: str,
    dtype: torch.dtype | None,
    store: RankStore,
    publisher: Publisher,
    updates: Updates,
) -> None:
    expect(prefix, str, "prefix")
    expect(dtype, torch.dtype, "dtype", optional=True)
    with _steady(store) as version:
        fault_point("snapshot.copying")
        shards = _copies(state, prefix, dtype)
    old = (piece for shard in shards for piece in store.table.pieces(shard.info.name))
    # Readers tell one rank's new copy from another's old one by the version alone.
    if any(piece.frozen_version == version for piece in old):
        version += 1
        with updates.update(version):
            pass
    publisher.freeze(shards, version)

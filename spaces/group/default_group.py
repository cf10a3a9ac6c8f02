"""The ranks that share a sharded target, and so must pull it at one version."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from weakref import WeakKeyDictionary

import torch.distributed as dist

from spaces.adapters.groups import ranks_sharing
from spaces.adapters.modules import ModuleState
from spaces.group.spec import GroupSpec

# For each default process group, the groups that were made of its ranks.
_groups: WeakKeyDictionary[dist.ProcessGroup, dict[tuple[int, ...], GroupSpec]] = (
    WeakKeyDictionary()
)


def group_of(leaves: Collection[object], module: ModuleState | None) -> GroupSpec | None:
    """The group in which to pull a target. None if this process holds all of it, or none."""
    world = dist.group.WORLD
    if world is None:
        return None
    units = [] if module is None else [unit for _, unit in module.units]
    ranks, me = tuple(sorted(ranks_sharing(leaves, units))), world.rank()
    if len(ranks) < 2 or me not in ranks:
        return None
    if len(ranks) == world.size():
        return world
    made = _groups.setdefault(world, {})
    if ranks not in made:
        prefix = f"spaces/ranks/{ranks[0]}/{zlib.crc32(repr(ranks).encode())}"
        store = dist.PrefixStore(prefix, world.get_group_store())
        made.setdefault(ranks, (store, ranks.index(me), len(ranks)))
    return made[ranks]

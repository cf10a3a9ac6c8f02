"""What torch's process groups and device meshes know and do not make public."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from spaces.adapters import checkpointable, deepspeed, fsdp1, zero
from spaces.adapters.deepspeed_optimizer import StandIn
from spaces.adapters.leaves import PLAIN, is_dtensor, is_sharded_tensor

# For each group, how much of its count of operations has come from sends and receives.
_messages: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()


def collectives_so_far() -> int:
    """How many collectives the default group has begun, or 0 if it cannot say.

    Every rank takes part in each collective, so the count tells how far the job has come. Sends and
    receives would spoil that, because the stages of a pipeline make different numbers of them. From
    the first call of this function on, they are left out of the count.
    """
    group = dist.group.WORLD
    if group is None:
        return 0
    _leave_out_messages()
    return _count(group) - _messages.get(group, 0)


def _count(group: dist.ProcessGroup) -> int:
    # Only some backends count.
    with suppress(RuntimeError):
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    return 0


@cache
def _leave_out_messages() -> None:
    for name in ("send", "recv", "recv_anysource"):
        setattr(dist.ProcessGroup, name, _uncounted(getattr(dist.ProcessGroup, name)))


def _uncounted(call: Callable[..., Any]) -> Callable[..., Any]:
    def send_or_receive(group: dist.ProcessGroup, *arguments: Any, **options: Any) -> Any:
        before = _count(group)
        work = call(group, *arguments, **options)
        _messages[group] = _messages.get(group, 0) + _count(group) - before
        return work

    return send_or_receive


def ranks_sharing(leaves: Collection[Any], units: Iterable[Any]) -> set[int]:
    """The ranks of the default group that hold the shards.

    `leaves` may include optimizers, and `units` are the modules of FSDP or DeepSpeed.
    """
    meshes, groups = {}, set()
    # Every pull calls this function, and most targets hold only plain tensors.
    if PLAIN.issuperset(map(type, leaves)):
        leaves = ()
    for leaf in leaves:
        if is_dtensor(leaf) and _is_divided(leaf):
            meshes[id(leaf.device_mesh)] = leaf.device_mesh
        elif is_sharded_tensor(leaf):
            groups.add(leaf._process_group)
        elif zero.is_zero(leaf):
            groups.add(leaf.process_group)
        elif isinstance(leaf, StandIn):
            groups.add(getattr(leaf.masters.zero, "dp_process_group", None) or dist.group.WORLD)
    for unit in units:
        if isinstance(unit, fsdp1.unit_class()) and unit.sharding_strategy.name != "NO_SHARD":
            groups.add(unit.process_group)
        elif deepspeed.is_in_use():
            groups |= deepspeed.groups_sharing(unit)
    return _spanned(list(meshes.values())).union(*map(dist.get_process_group_ranks, groups))


def _is_divided(dtensor: Any) -> bool:
    """A local tensor that lists its own shards overrules the placements."""
    is_replicated = all(placement.is_replicate() for placement in dtensor.placements)
    return not is_replicated or checkpointable.lists_shards(dtensor._local_tensor)


def ranks_replicating(model: object) -> set[int]:
    """The ranks of the default group over which DDP replicates a model, if it does."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return set()
    return set(dist.get_process_group_ranks(model.process_group))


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

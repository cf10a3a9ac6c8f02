"""What a save does when several ranks have different tensors under one key.

Optimizer state comes from a rank that has stepped it. A module's buffer is saved for each rank that
has its own. For a tensor of the caller's own, any difference fails the save. Parameters may drift,
and `state/replicas.py` has the test for those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint.save.messages import LocalPlan
from spaces.checkpoint.state import replicas
from spaces.checkpoint.state.per_rank import OWN_BUFFERS
from spaces.checkpoint.state.staleness import CHANGED
from spaces.sources.checksums import crc32
from spaces_core.device.copying import copy_all
from spaces_core.host import libc
from spaces_core.host.slabs import cut
from spaces_core.host.tensors import allocate, part_of

_SLAB_BYTES = 4 << 20


def checksum(local: LocalShards) -> int:
    """The CRC of the elements that this rank holds, whatever their strides and device."""
    crc = 0
    for box, tensor in local.boxes:
        for slab, _, data in cut(box, [(box, tensor)], local.dtype, _SLAB_BYTES):
            if data is None:
                on_host: torch.Tensor = allocate(slab.length, local.dtype)
                copy_all([(on_host, part_of(tensor, box, slab))])
                data = libc.memory_at(on_host.data_ptr(), on_host.nbytes)
            crc = crc32(data, crc)
    return crc


def drop_stale(plans: Sequence[LocalPlan]) -> None:
    """Take optimizer state out of a plan if another rank has changed it more since a load."""
    for key in {key for plan in plans for key in plan.unchanged}:
        holders = [plan for plan in plans if key in plan.metas]
        changes = [plan.unchanged.get(key, CHANGED) for plan in holders]
        most = max(changes, default=CHANGED)
        for plan, change in zip(holders, changes):
            if change < most:
                del plan.metas[key]
                plan.samples.pop(key, None)


def add_own_buffers(plans: Sequence[LocalPlan], own_keys: Sequence[dict[str, str]]) -> None:
    """Save a buffer under a second key, on each rank where it differs from the lowest rank's.

    Each new key is added to that rank's `own_keys`, with the key that the rank knows the buffer by.
    """
    first: dict[str, int] = {}
    for plan, own in zip(plans, own_keys):
        for key, fingerprint in plan.buffer_checksums.items():
            if first.setdefault(key, fingerprint) != fingerprint:
                path = OWN_BUFFERS, plan.rank_key, key
                new_key = ".".join(path)
                plan.metas[new_key] = plan.metas[key]._replace(memory="")
                plan.paths[new_key] = path
                own[new_key] = key


def to_checksum(plans: Sequence[LocalPlan]) -> list[list[str]]:
    """For each rank, the keys that must be exactly alike and that another rank has too."""
    holders = Counter(key for plan in plans for key in plan.exact)
    return [[key for key in plan.exact if holders[key] > 1] for plan in plans]


def compare_checksums(ranks: Sequence[Mapping[str, int]]) -> None:
    first: dict[str, tuple[int, int]] = {}
    conflicts: dict[str, tuple[int, int]] = {}
    for rank, checksums in enumerate(ranks):
        for key, crc in checksums.items():
            other, known = first.setdefault(key, (rank, crc))
            if known != crc:
                conflicts.setdefault(key, (other, rank))
    replicas.refuse(conflicts)

"""What a save does when several ranks offer different tensors under one key.

Optimizer state comes from a rank that has stepped it. A module's buffer is saved for each rank that
has its own. For a tensor of the caller's own, any difference fails the save. Parameters may drift,
and `state/replicas.py` has the test for those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint.assignment import LocalTensorMeta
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
    """Of the elements that this rank holds, whatever their strides and device."""
    crc = 0
    for box, tensor in local.boxes:
        for slab, _, data in cut(box, [(box, tensor)], local.dtype, _SLAB_BYTES):
            if data is None:
                on_host: torch.Tensor = allocate(slab.length, local.dtype)
                copy_all([(on_host, part_of(tensor, box, slab))])
                data = libc.memory_at(on_host.data_ptr(), on_host.nbytes)
            crc = crc32(data, crc)
    return crc


def drop_stale(offers: Sequence[dict[str, Any]]) -> None:
    """Take optimizer state out of an offer if another rank has changed it more since a load."""
    for key in {key for offer in offers for key in offer["unchanged"]}:
        holders = [offer for offer in offers if key in offer["metas"]]
        changes = [offer["unchanged"].get(key, CHANGED) for offer in holders]
        most = max(changes, default=CHANGED)
        for offer, change in zip(holders, changes):
            if change < most:
                del offer["metas"][key]
                offer["samples"].pop(key, None)


def add_own_buffers(offers: Sequence[dict[str, Any]], originals: Sequence[dict[str, str]]) -> None:
    """Offer a buffer under a second key, on each rank where it differs from the lowest rank's.

    `originals` gets each rank's own key for each new one.
    """
    first: dict[str, int] = {}
    for offer, own in zip(offers, originals):
        for key, fingerprint in offer["buffers"].items():
            if first.setdefault(key, fingerprint) != fingerprint:
                path = OWN_BUFFERS, offer["rank_key"], key
                new_key = ".".join(path)
                offer["metas"][new_key] = LocalTensorMeta(*offer["metas"][key])._replace(memory="")
                offer["paths"][new_key] = path
                own[new_key] = key


def to_checksum(offers: Sequence[dict[str, Any]]) -> list[list[str]]:
    """For each rank, the keys that must be exactly alike and that another rank has too."""
    holders = Counter(key for offer in offers for key in offer["exact"])
    return [[key for key in offer["exact"] if holders[key] > 1] for offer in offers]


def compare_checksums(ranks: Sequence[Mapping[str, int]]) -> None:
    first: dict[str, tuple[int, int]] = {}
    conflicts: dict[str, tuple[int, int]] = {}
    for rank, checksums in enumerate(ranks):
        for key, crc in checksums.items():
            other, known = first.setdefault(key, (rank, crc))
            if known != crc:
                conflicts.setdefault(key, (other, rank))
    replicas.refuse(conflicts)

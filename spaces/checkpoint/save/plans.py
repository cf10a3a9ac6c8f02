"""What the ranks of a save tell each other, and how rank 0 settles the differences between them.

Several ranks may have different things under one key:

- Pipeline stages have optimizers with different parameters. Their groups are numbered apart.
- Optimizer state comes from a rank that has stepped it.
- A module's buffer is saved for each rank that has its own.
- For a tensor of the caller's own, any difference fails the save.
- Parameters may drift, and `state/replicas.py` has the test for those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from spaces.adapters.shards import LocalShards
from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import LocalTensorMeta, Policy
from spaces.checkpoint.save.failures import LastOutcome, refuse_after_unseen_failure
from spaces.checkpoint.state import replicas, stages
from spaces.checkpoint.state.local import LocalState
from spaces.checkpoint.state.per_rank import OWN_BUFFERS
from spaces.checkpoint.state.staleness import CHANGED
from spaces.checkpoint.writers.base import IndexContents
from spaces.sources.checksums import crc32
from spaces.sources.paths import Path
from spaces_core.device.copying import copy_all
from spaces_core.errors import SettingError, VersionConflictError
from spaces_core.geometry.boxes import Box
from spaces_core.host import libc
from spaces_core.host.slabs import cut
from spaces_core.host.tensors import allocate, part_of

_SLAB_BYTES = 4 << 20


class LocalPlan(NamedTuple):
    """What one rank has to save. Rank 0 edits the dicts, where it renames or drops a key."""

    # The format and the policy, in words.
    terms: str
    # The fields of a LastOutcome. They travel here so that they cost no round of their own.
    last_outcome: Any
    metas: dict[str, LocalTensorMeta]
    paths: dict[str, Path]
    # The config files of each transformers model, by the prefix of its keys.
    models: dict[str, dict[str, str]]
    # The keys under which the state has optimizers.
    optimizers: Sequence[str]
    # This process's rank in each space that it saves views of, or None if it is an outside reader.
    spaces: dict[str, int | None]
    # A few elements of each parameter, by which `state/replicas.py` tells that replicas differ.
    samples: dict[str, Any]
    # The keys of the caller's own tensors, which must be exactly alike on all ranks that have them.
    exact: Sequence[str]
    # How little the optimizer state has changed since a load, as `state/staleness.py` measures it.
    unchanged: dict[str, int]
    buffer_checksums: dict[str, int]
    # The name under which this rank's own buffers are saved.
    rank_key: str
    # The prefixes of the models whose tokenizers this rank has. One rank will send each.
    companions: Sequence[str] = ()
    # In an export, the rank's `stages.split_ties`, each with a checksum added.
    split_ties: Mapping[str, Any] = {}
    # What a save to memory adds.
    in_memory: Any = None


class WritePlan(NamedTuple):
    """Rank 0's answer to a LocalPlan."""

    save_id: str
    # The bytes of the tensors that all ranks write.
    nbytes: int
    # The path of rank 0's folder, and the name of the claim that it has put there.
    folder: bytes
    claim: str
    # For each space whose views are saved, its ranks that take part in the save.
    present: dict[str, list[int | None]]
    # The keys and boxes that this rank writes, and the keys of which it reports a checksum.
    writes: Sequence[tuple[str, Any]]
    exact: Sequence[str]
    # The prefixes of the models whose tokenizers this rank reports.
    companions: Sequence[str] = ()


class WriteReport(NamedTuple):
    """What one rank has written and synced."""

    # What the writer's `commit` needs to know of the rank's files.
    files: Any
    # The version at which the rank has read each space.
    versions: dict[str, int]
    checksums: dict[str, int]
    companions: Mapping[str, str] = {}


def checksum(local: LocalShards) -> int:
    """The CRC of the elements that this rank holds, whatever their strides and device."""
    crc = 0
    for box, tensor in local.boxes:
        for slab, _, data in cut(box, [(box, tensor)], local.dtype, _SLAB_BYTES):
            if data is None:
                on_host = allocate(slab.length, local.dtype)
                copy_all([(on_host, part_of(tensor, box, slab))])
                data = libc.memory_at(on_host.data_ptr(), on_host.nbytes)
            crc = crc32(data, crc)
    return crc


def describe(
    state: LocalState,
    terms: str,
    last_outcome: LastOutcome,
    has_peers: bool,
    has_chunks: bool,
    checksums: Callable[[Sequence[str]], dict[str, int]],
) -> LocalPlan:
    """This rank's first message. `has_chunks` is the attribute of the format's writer."""
    # A file of whole tensors is an export, and has no place for each rank's buffers.
    buffers = state.keys_of_kind("own") if has_peers and has_chunks else []
    tied = checksums(list(state.split_ties) if has_peers else [])
    return LocalPlan(
        terms=terms,
        last_outcome=last_outcome,
        metas=state.metas(share=has_chunks),
        paths=state.paths,
        models=state.models,
        optimizers=state.optimizers,
        spaces={space: source.client.rank for space, source in state.sources.items()},
        samples=state.samples() if has_peers else {},
        exact=state.keys_of_kind("exact"),
        unchanged=state.unchanged,
        buffer_checksums=checksums(buffers),
        rank_key=state.rank_key,
        companions=list(state.companions),
        split_ties={key: (*state.split_ties[key], crc) for key, crc in tied.items()},
    )


def settle(plans: list[LocalPlan], policy: Policy) -> tuple[list[dict[str, str]], IndexContents]:
    """Check the ranks' plans and choose the writers. It also gives what `reconcile` does."""
    refuse_after_unseen_failure([LastOutcome(*plan.last_outcome) for plan in plans])
    for plan in plans:
        plan.metas.update({k: _meta(one) for k, one in plan.metas.items() if type(one) is tuple})
    own_keys = reconcile(plans)
    by_key = assignment.agree([plan.metas for plan in plans])
    replicas.compare([plan.samples for plan in plans])
    paths: dict[str, Path] = {}
    models: dict[str, dict[str, str]] = {}
    for plan in plans:
        paths |= plan.paths
        models = plan.models | models
    return own_keys, IndexContents(assignment.assign(by_key, len(plans), policy), paths, models)


def reconcile(plans: list[LocalPlan]) -> list[dict[str, str]]:
    """Edit the ranks' plans, so that all ranks mean the same by each key.

    For each rank, it gives a dict from each new key to the key that the rank itself uses.
    """
    for rank, plan in enumerate(plans):
        if plan.terms != plans[0].terms:
            raise SettingError(
                f"Ranks 0 and {rank} must save with the same policy and format, and both to memory "
                "or neither."
            )
    own_keys = _renumber_groups(plans)
    _drop_stale(plans)
    for key in stages.repeated_keys([p.split_ties for p in plans], [p.metas for p in plans]):
        for plan in plans:
            plan.metas.pop(key, None)
            plan.samples.pop(key, None)
    for key, _, rank in _differences(plan.buffer_checksums for plan in plans):
        # The lowest rank's buffer keeps the plain key.
        plan = plans[rank]
        path = OWN_BUFFERS, plan.rank_key, key
        new_key = ".".join(path)
        plan.metas[new_key] = plan.metas[key]._replace(memory="")
        plan.paths[new_key], own_keys[rank][new_key] = path, key
    return own_keys


def compare_reports(reports: Sequence[WriteReport]) -> None:
    """Raise if the ranks have read different versions, or have different tensors under one key."""
    versions = [report.versions for report in reports]
    for space, first, rank in _differences(versions):
        raise VersionConflictError(
            f"Rank {first} saved version {versions[first][space]} of its views, and rank {rank} "
            f"version {versions[rank][space]}. Every rank must make the same updates before it "
            "saves."
        )
    conflicts: dict[str, tuple[int, int]] = {}
    for key, first, rank in _differences(report.checksums for report in reports):
        conflicts.setdefault(key, (first, rank))
    replicas.refuse(conflicts)


def _differences(ranks: Iterable[Mapping[str, int]]) -> Iterator[tuple[str, int, int]]:
    """Yields a key, the lowest rank that has it, and a rank that has another value for it."""
    lowest: dict[str, tuple[int, int]] = {}
    for rank, values in enumerate(ranks):
        for key, value in values.items():
            first, known = lowest.setdefault(key, (rank, value))
            if value != known:
                yield key, first, rank


def _drop_stale(plans: Sequence[LocalPlan]) -> None:
    """Take optimizer state out of a plan if another rank has changed it more since a load."""
    for key in {key for plan in plans for key in plan.unchanged}:
        holders = [plan for plan in plans if key in plan.metas]
        changes = [plan.unchanged.get(key, CHANGED) for plan in holders]
        most = max(changes, default=CHANGED)
        for plan, change in zip(holders, changes):
            if change < most:
                del plan.metas[key]
                plan.samples.pop(key, None)


def _renumber_groups(plans: list[LocalPlan]) -> list[dict[str, str]]:
    """Give an optimizer's groups of different parameters different numbers."""
    own_keys: list[dict[str, str]] = [{} for _ in plans]
    for optimizer in dict.fromkeys(key for plan in plans for key in plan.optimizers):
        stem = f"{optimizer}.param_groups.".removeprefix(".")
        numbers: dict[tuple[int, str], int] = {}
        for rank, plan in enumerate(plans):
            new: dict[int, int] = {}
            while f"{stem}{len(new)}.params" in plan.metas:
                old = len(new)
                group = old, plan.metas[f"{stem}{old}.params"].identity
                new[old] = numbers.setdefault(group, len(numbers))
            if any(old != number for old, number in new.items()):
                plans[rank] = _renumbered(plan, stem, new, own_keys[rank])
    return own_keys


def _renumbered(
    plan: LocalPlan, stem: str, numbers: dict[int, int], own_keys: dict[str, str]
) -> LocalPlan:
    new_keys: dict[str, str] = {}
    paths = {}
    for key, path in plan.paths.items():
        if key.startswith(stem):
            old, _, setting = key.removeprefix(stem).partition(".")
            at = path.index("param_groups") + 1
            path = (*path[:at], numbers[int(old)], *path[at + 1 :])
            new_keys[key] = f"{stem}{numbers[int(old)]}.{setting}"
            own_keys[new_keys[key]] = key
        paths[new_keys.get(key, key)] = path
    metas = {new_keys.get(key, key): meta for key, meta in plan.metas.items()}
    return plan._replace(paths=paths, metas=metas)


@lru_cache(1024)
def _meta(fields: tuple[Any, ...]) -> LocalTensorMeta:
    """The record for the plain tuple that a message has made of it. Equal tensors share one."""
    shape, dtype, boxes, *rest = fields
    return LocalTensorMeta(shape, dtype, tuple(Box(*box) for box in boxes), *rest)

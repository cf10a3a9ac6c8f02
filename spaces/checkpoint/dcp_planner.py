"""RemoteTensorPlanner: lets stock `dcp.save` write views."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from spaces.adapters.trees import walk
from spaces.checkpoint import assignment
from spaces.checkpoint.assignment import LocalTensorMeta
from spaces.checkpoint.state import values
from spaces.checkpoint.state.views import ViewsBySpace
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import SettingError, VersionConflictError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import torch_dtype
from spaces_core.host.values import unpack


class _Seen(NamedTuple):
    """One rank's knowledge of one space."""

    rank: int | None
    version: int
    views: dict[str, View]


class _PlannerData(NamedTuple):
    """What a local plan brings to the coordinator."""

    paths: dict[str, Any]
    metas: dict[str, LocalTensorMeta]
    spaces: dict[str, _Seen]


def _write_item(key: str, meta: LocalTensorMeta, box: Box) -> WriteItem:
    if meta.dtype == VALUE:
        return WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)
    whole = box.length == meta.shape
    offsets = torch.Size(box.offset)
    return WriteItem(
        index=MetadataIndex(key, offsets),
        type=WriteItemType.TENSOR if whole else WriteItemType.SHARD,
        tensor_data=TensorWriteData(
            chunk=ChunkStorageMetadata(offsets, torch.Size(box.length)),
            properties=TensorProperties(dtype=torch_dtype(meta.dtype)),
            size=torch.Size(meta.shape),
        ),
    )


class RemoteTensorPlanner(DefaultSavePlanner):
    """Saves each RemoteTensor of a state dict exactly once, and all else as DCP does by default.

    Every rank of the save passes one to `dcp.save`. With `policy="majority"`, the rank that holds
    the most of a tensor fetches the rest and writes it whole. With `"in_place"`, each rank writes
    the boxes that it holds. The writers are chosen among the ranks whose state dict has the key.
    The space must stay at one version during the save. The files need no planner to be loaded.
    """

    def __init__(self, policy: str = "majority") -> None:
        super().__init__()
        self._policy = assignment.policy_named(policy)
        self._sources = ViewsBySpace()
        self._ready: dict[MetadataIndex, torch.Tensor | io.BytesIO] = {}

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        # DCP only looks inside a list that holds tensors, so views pass as tensors until the
        # tree is flat. That gives them the keys under which a plain load will look for them.
        stand_ins: dict[int, RemoteTensor] = {}

        def disguise(_: None, value: Any) -> Any:
            if not isinstance(value, RemoteTensor):
                return value
            stand_in = torch.empty(0, device="meta")
            stand_ins[id(stand_in)] = value
            return stand_in

        disguised = walk(state_dict, None, _holds_view, lambda *_: None, disguise)
        super().set_up_planner(disguised, storage_meta, is_coordinator)
        self._sources, self._ready = ViewsBySpace(), {}
        for key, value in list(self.state_dict.items()):
            if id(value) in stand_ins:
                del self.state_dict[key]
                self._sources.add(key, stand_ins[id(value)])

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        metas = self._sources.metas()
        for item in plan.items:
            key, data = item.index.fqn, item.tensor_data
            if data is None:
                metas[key] = LocalTensorMeta.of_value(values.identify(key, self.state_dict[key]))
            else:
                boxes = [*(metas[key].boxes if key in metas else ()), _box_of(item)]
                metas[key] = LocalTensorMeta(
                    tuple(data.size), dtype_name(data.properties.dtype), boxes
                )
        spaces = {
            space: _Seen(source.client.rank, source.newest_version(), source.views)
            for space, source in self._sources.items()
        }
        return replace(plan, planner_data=_PlannerData(plan.planner_data, metas, spaces))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        brought: list[_PlannerData] = [plan.planner_data for plan in all_plans]
        strays = [rank for rank, data in enumerate(brought) if not isinstance(data, _PlannerData)]
        if strays:
            raise SettingError(f"Ranks {strays} must pass a RemoteTensorPlanner to the save too.")
        # All this comes before any rank opens a file, so it leaves an older checkpoint as it is.
        by_key = assignment.agree([data.metas for data in brought])
        seen: dict[str, list[_Seen]] = {}
        for data in brought:
            for space, one in data.spaces.items():
                seen.setdefault(space, []).append(one)
        for space, source in self._sources.items():
            views = [view for one in seen[space] for view in one.views.values()]
            source.check_whole(views, {one.rank for one in seen[space]})

        homes = {key: space for space in seen for one in seen[space] for key in one.views}
        chosen = assignment.assign({key: by_key[key] for key in homes}, len(brought), self._policy)
        plans = []
        for plan, data, writes in zip(all_plans, brought, chosen.writes):
            items = [_write_item(key, chosen.contents[key], box) for key, box in writes]
            plans.append(replace(plan, items=plan.items + items, planner_data=data.paths))
        plans, metadata = super().create_global_plan(plans)
        # A single writer reads one version by itself, and may take whichever is newest.
        versions = {
            space: max(one.version for one in seen[space])
            for space in seen
            if sum(any(homes[key] == space for key, _ in own) for own in chosen.writes) > 1
        }
        return [replace(plan, planner_data=versions) for plan in plans], metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        # All that can fail happens here: the stock writer's threads swallow resolve_data's errors.
        for space, source in self._sources.items():
            items = [item for item in new_plan.items if item.index.fqn in source.views]
            wanted = [(item.index.fqn, _box_of(item)) for item in items]
            tensors = [source.blank(key, box) for key, box in wanted]
            version = new_plan.planner_data.get(space)
            found = source.fetch(wanted, tensors, version or 0)
            if version not in (None, found):
                raise VersionConflictError(
                    f"The save began at version {version}, but {wanted[0][0]!r} has moved on to "
                    f"{found}. Do not update during a save, or save a snapshot."
                )
            self._ready.update(zip((item.index for item in items), tensors))
        for item in new_plan.items:
            if item.type is WriteItemType.BYTE_IO:
                fetched = self._ready.get(item.index)
                if isinstance(fetched, torch.Tensor):
                    self.state_dict[item.index.fqn] = unpack(fetched, item.index.fqn)
                self._ready[item.index] = super().resolve_data(item)
        return super().finish_plan(new_plan)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        ready = self._ready.pop(write_item.index, None)
        return super().resolve_data(write_item) if ready is None else ready


def _holds_view(node: object) -> bool:
    """DCP does not look inside a tuple."""
    if not isinstance(node, (Mapping, list)):
        return False
    items = node.values() if isinstance(node, Mapping) else node
    return any(isinstance(item, RemoteTensor) or _holds_view(item) for item in items)


def _box_of(item: WriteItem) -> Box:
    if item.tensor_data is None:
        return Box((), ())
    return Box(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))

"""RemoteTensorPlanner: lets stock `dcp.save` write views."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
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

from spaces.checkpoint.election import POLICIES
from spaces.checkpoint.sources import Offer, Source
from spaces.settings import SettingError
from spaces_client.targets import torch_dtype
from spaces_client.tensor import RemoteTensor, client_of
from spaces_client.views import View
from spaces_protos.boxes import Box
from spaces_protos.dtypes import ITEMSIZE
from spaces_protos.errors import LayoutError


@dataclass(frozen=True)
class _Offered:
    """What a local plan brings to the coordinator."""

    paths: dict[str, Any]
    offers: list[Offer]


class _Assigned(NamedTuple):
    """What the coordinator adds to each plan: for each space, the version to be saved."""

    versions: dict[str, int]


def _write_item(key: str, view: View, box: Box) -> WriteItem:
    whole = box.length == view.shape
    offsets = torch.Size(box.offset)
    return WriteItem(
        index=MetadataIndex(key, offsets),
        type=WriteItemType.TENSOR if whole else WriteItemType.SHARD,
        tensor_data=TensorWriteData(
            chunk=ChunkStorageMetadata(offsets, torch.Size(box.length)),
            properties=TensorProperties(dtype=torch_dtype(view.dtype)),
            size=torch.Size(view.shape),
        ),
    )


class RemoteTensorPlanner(DefaultSavePlanner):
    """Saves each RemoteTensor of a state dict exactly once, and all else as DCP does by default.

    With `policy="majority"`, the rank that holds the most of a tensor fetches the rest and writes
    it whole. With `"in_place"`, each rank writes the boxes that it holds. The writers are chosen
    among the ranks whose state dict has the key. The files need no planner to be loaded.
    """

    def __init__(self, policy: str = "majority") -> None:
        if policy not in POLICIES:
            raise SettingError(f"The policy is {policy!r}. Choose one of {', '.join(POLICIES)}.")
        super().__init__()
        self._policy = POLICIES[policy]
        self._sources: dict[str, Source] = {}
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

        def disguise(value: Any) -> Any:
            if isinstance(value, RemoteTensor):
                stand_in = torch.empty(0, device="meta")
                stand_ins[id(stand_in)] = value
                return stand_in
            if isinstance(value, Mapping):
                return {key: disguise(item) for key, item in value.items()}
            if isinstance(value, list):
                before, items = len(stand_ins), [disguise(item) for item in value]
                return items if len(stand_ins) > before else value
            return value

        super().set_up_planner(disguise(state_dict), storage_meta, is_coordinator)
        self._sources, self._ready = {}, {}
        for key, value in list(self.state_dict.items()):
            if (tensor := stand_ins.get(id(value))) is not None:
                del self.state_dict[key]
                space = client_of(tensor).directory.roster.id
                if space not in self._sources:
                    self._sources[space] = Source(client_of(tensor))
                self._sources[space].add(key, tensor)

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        offers = [source.offer() for source in self._sources.values()]
        return replace(plan, planner_data=_Offered(plan.planner_data, offers))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        if strays := [
            i for i, p in enumerate(all_plans) if not isinstance(p.planner_data, _Offered)
        ]:
            raise SettingError(f"Ranks {strays} must pass a RemoteTensorPlanner to the save too.")
        offers = [(i, offer) for i, p in enumerate(all_plans) for offer in p.planner_data.offers]
        views = _agreed_views(all_plans, offers)
        versions: dict[str, int] = {}
        for _, offer in offers:
            versions[offer.space] = max(offer.version, versions.get(offer.space, 0))
        # Before any rank opens a file, so that a hole leaves an older checkpoint as it is.
        for space, source in self._sources.items():
            source.check_whole([offer for _, offer in offers if offer.space == space])

        items = [list(plan.items) for plan in all_plans]
        load: Counter[int] = Counter()
        for key, view in views.items():
            held = {i: offer.held[key] for i, offer in offers if key in offer.held}
            for writer, box in self._policy(view.shape, held, load):
                items[writer].append(_write_item(key, view, box))
                load[writer] += box.volume * ITEMSIZE[view.dtype]
        plans, metadata = super().create_global_plan(
            [
                replace(plan, items=own, planner_data=plan.planner_data.paths)
                for plan, own in zip(all_plans, items)
            ]
        )
        # One writer reads one version by itself, and may take whichever is newest.
        assigned = _Assigned(versions if len(load) > 1 else {})
        return [replace(plan, planner_data=assigned) for plan in plans], metadata

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        # All that can fail happens here: the stock writer's threads swallow resolve_data's errors.
        for space, source in self._sources.items():
            items = [item for item in new_plan.items if item.index.fqn in source.views]
            wanted = [(item.index.fqn, _box_of(item)) for item in items]
            tensors = source.fetch(wanted, new_plan.planner_data.versions.get(space))
            self._ready.update(zip((item.index for item in items), tensors))
        for item in new_plan.items:
            if item.type is WriteItemType.BYTE_IO:
                self._ready[item.index] = super().resolve_data(item)
        return super().finish_plan(new_plan)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor | io.BytesIO:
        ready = self._ready.pop(write_item.index, None)
        return super().resolve_data(write_item) if ready is None else ready


def _box_of(item: WriteItem) -> Box:
    chunk: Any = item.tensor_data and item.tensor_data.chunk
    return Box(tuple(chunk.offsets), tuple(chunk.sizes))


def _agreed_views(plans: list[SavePlan], offers: list[tuple[int, Offer]]) -> dict[str, View]:
    """Each key's view. Ranks that mean different things by one key would lose all but one."""
    first: dict[str, tuple[int, str, View]] = {}
    for index, offer in offers:
        for key, view in offer.views.items():
            other, space, known = first.setdefault(key, (index, offer.space, view))
            if (space, known) != (offer.space, view):
                raise LayoutError(
                    f"The key {key!r} is {_describe(known)} on rank {other}, but another view, "
                    f"{_describe(view)}, on rank {index}. All ranks must agree on a tensor's "
                    "shape and dtype, and state that differs by rank needs a key per rank."
                )
    for index, plan in enumerate(plans):
        for key in first.keys() & {item.index.fqn for item in plan.items}:
            raise LayoutError(
                f"The key {key!r} is a RemoteTensor on rank {first[key][0]}, but not on rank "
                f"{index}. Use a view on both, or a key per rank."
            )
    return {key: view for key, (_, _, view) in first.items()}


def _describe(view: View) -> str:
    names = ", ".join(dict.fromkeys(repr(part.info.name) for part in view.parts[:3]))
    return f"{view.dtype} {list(view.shape)}" + f" of {names}" * bool(names)

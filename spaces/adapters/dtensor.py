"""The boxes that one rank holds of a DTensor, worked out from its placements.

torch's own helpers give one box for each rank, which is wrong for a strided shard.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from spaces.adapters.shards import LocalShards, is_instance
from spaces.adapters.subclasses import unwrap
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.tensors import check_dense

_PLACEMENTS = "torch.distributed.tensor.placement_types"


class _Cut(NamedTuple):
    """One mesh dimension's sharding of one tensor dimension.

    The dimension is cut into `groups` chunks, and each of those into `ways` parts. This rank keeps
    part number `kept` of every chunk.
    """

    mesh_dim: int
    groups: int
    ways: int
    kept: int


def local_tensor(dtensor: Any) -> torch.Tensor:
    """The plain tensor that holds this rank's part. It waits for a pending collective."""
    local: torch.Tensor = dtensor._local_tensor
    if type(local) is torch.Tensor:
        return local
    if is_instance(local, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        local = dtensor._local_tensor.wait()
    return local if type(local) is torch.Tensor else unwrap(local)


class _Held(NamedTuple):
    """What one rank holds of a tensor."""

    local_shape: Shape
    # Each box, with the index that picks it out of the local tensor.
    boxes: Sequence[tuple[Box, tuple[slice, ...]]]


class _Layout(NamedTuple):
    """All that decides which elements of a DTensor a rank holds."""

    shape: Shape
    placements: tuple[Any, ...]
    # Some releases of torch take a strided shard to be equal to a plain one.
    classes: tuple[type, ...]
    mesh_shape: Shape
    coordinate: Shape
    # The spec's order of cuts, or None if the placements imply it.
    shard_order: Any


def _held(dtensor: Any, coordinate: Sequence[int], label: str) -> _Held:
    spec = dtensor._spec
    is_implied = getattr(spec, "use_strided_shard_as_shard_order", True)
    layout = _Layout(
        tuple(dtensor.shape),
        tuple(spec.placements),
        tuple(map(type, spec.placements)),
        spec.mesh.shape,
        tuple(coordinate),
        None if is_implied else spec.shard_order,
    )
    try:
        return _held_in(layout)
    except LayoutError as error:
        raise LayoutError(f"{label} is a DTensor {error}") from None


@lru_cache(1024)
def _held_in(layout: _Layout) -> _Held:
    """What the layout's rank holds. It is cached, as a model's layers have the same layouts."""
    held = [[range(size)] for size in layout.shape]
    for dim, cuts in _cuts(layout).items():
        for cut in _in_order(cuts, dim, layout):
            groups = (_chunk(held[dim], cut.groups, group) for group in range(cut.groups))
            held[dim] = [run for group in groups for run in _chunk(group, cut.ways, cut.kept)]
    boxes = []
    starts = [itertools.accumulate(map(len, runs), initial=0) for runs in held]
    for corner in itertools.product(*map(zip, held, starts)):
        inside = tuple(slice(at, at + len(run)) for run, at in corner)
        boxes.append((_box_of([run for run, _ in corner]), inside))
    return _Held(tuple(sum(map(len, runs)) for runs in held), boxes)


def boxes_at(dtensor: Any, coordinate: Sequence[int] | None, label: str) -> list[Box]:
    """The boxes of the rank at a coordinate of the mesh. A rank outside the mesh has none."""
    if coordinate is None:
        return []
    return [box for box, _ in _held(dtensor, coordinate, label).boxes]


def _box_of(runs: Sequence[range]) -> Box:
    return Box(tuple(run.start for run in runs), tuple(map(len, runs)))


def localize(dtensor: Any, label: str) -> LocalShards:
    shape, coordinate = tuple(dtensor.shape), dtensor.device_mesh.get_coordinate()
    if coordinate is None:
        return LocalShards(shape, dtensor.dtype, [])
    implied, held = _held(dtensor, coordinate, label)
    local = local_tensor(dtensor)
    check_dense(local, label)
    if not all(implied) and not local.numel():
        return LocalShards(shape, local.dtype, [])
    if local.shape != implied:
        raise LayoutError(
            f"{label} is a DTensor of shape {list(shape)} whose placements {dtensor.placements} "
            f"give this rank {list(implied)}, but its local tensor has shape {list(local.shape)}. "
            "Use register_shard, which takes the offset of the local tensor."
        )
    local = local.detach()
    boxes = [(box, local if box.length == implied else local[inside]) for box, inside in held]
    return LocalShards(shape, local.dtype, boxes)


def layout_key(dtensor: Any) -> Hashable:
    """A key that is equal for DTensors with the same boxes. Equality of specs ignores the flag."""
    spec = dtensor._spec
    return spec, getattr(spec, "use_strided_shard_as_shard_order", True)


def _cuts(layout: _Layout) -> dict[int, list[_Cut]]:
    """For each sharded dimension of the tensor, its cuts in the order of the mesh."""
    cuts: dict[int, list[_Cut]] = {}
    for mesh_dim, placement in enumerate(layout.placements):
        if placement.is_replicate():
            continue
        strided = is_instance(placement, _PLACEMENTS, "_StridedShard")
        if not strided and not is_instance(placement, _PLACEMENTS, "Shard"):
            raise LayoutError(
                f"with the placement {placement!r}, so its local tensor is not a part of its "
                "values. Redistribute it to Shard or Replicate first."
            )
        ways = layout.mesh_shape[mesh_dim]
        if ways > 1:
            groups = int(placement.split_factor) if strided else 1
            cut = _Cut(mesh_dim, groups, ways, layout.coordinate[mesh_dim])
            cuts.setdefault(placement.dim % len(layout.shape), []).append(cut)
    return cuts


def _in_order(cuts: list[_Cut], dim: int, layout: _Layout) -> list[_Cut]:
    """The cuts in the order in which they were made.

    FSDP2 cuts after the later mesh dimensions have, and records that as a stride equal to their
    ways. Applying such a stride literally gives the right boxes only if all chunks are even.
    """
    if layout.shard_order is not None:
        orders = (entry.mesh_dims for entry in layout.shard_order if entry.tensor_dim == dim)
        order = next(orders, range(len(layout.placements)))
        return sorted(cuts, key=lambda cut: order.index(cut.mesh_dim))
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        made = list(itertools.accumulate(ordered, lambda n, made: n * made.ways, initial=1))
        if cut.groups in made:
            ordered.insert(made.index(cut.groups), cut._replace(groups=1))
        elif cut is cuts[0]:
            ordered.insert(0, cut)
        else:
            raise LayoutError(
                f"whose placements {layout.placements} shard a strided shard again, which torch "
                "lays out in more than one way. Use register_shard for each range that this rank "
                "holds."
            )
    return ordered


def _chunk(runs: list[range], ways: int, index: int) -> list[range]:
    """Chunk number `index` of the indices in `runs`, as in torch.chunk.

    Late chunks may be empty.
    """
    size = -(-sum(map(len, runs)) // ways)
    start, stop, taken = size * index, size * (index + 1), []
    for run in runs:
        part = run[max(start, 0) : max(stop, 0)]
        if part:
            taken.append(part)
        start, stop = start - len(run), stop - len(run)
    return taken

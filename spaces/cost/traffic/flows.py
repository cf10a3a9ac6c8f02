"""Runs the planner on two layouts, to find what must go from which ranks to which."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from spaces.cost.layout import Layout, RankSet
from spaces.cost.models.model import Model, Split, shards
from spaces_client.plan.sharding import Replica, Sharding
from spaces_client.plan.tiling import tile_part
from spaces_client.plan.views import View
from spaces_core.dtypes import ITEMSIZE
from spaces_core.manifest import Geometry, TensorInfo


class Side(NamedTuple):
    """A layout, and the rank of the cluster at which it begins."""

    layout: Layout
    first: int

    def ranks(self, group: RankSet | None = None) -> list[int]:
        """The ranks of a set, or else of the whole layout, in rising order."""
        pp, tp, each = self.layout.pp, self.layout.tp, self.layout.tp * self.layout.dp
        stages, column = group or (range(pp), None)
        offsets = range(each) if column is None else range(column, each, tp)
        return [self.first + stage * each + offset for stage in stages for offset in offsets]


class Flow(NamedTuple):
    """A box that each of the receivers wants, and that any of the holders can supply."""

    holders: RankSet
    receivers: RankSet
    nbytes: int


def find_flows(model: Model, source: Layout, target: Layout) -> list[Flow]:
    """All boxes that must move, in the order in which a pull plans them."""
    flows = []
    for weight in model.weights:
        held, wanted = model.stages(weight, source.pp), model.stages(weight, target.pp)
        nameless = weight.info._replace(name="")
        for holder, receiver, nbytes in _plan(nameless, weight.split, source.tp, target.tp):
            flows.append(Flow(RankSet(held, holder), RankSet(wanted, receiver), nbytes))
    return flows


@lru_cache(maxsize=1024)
def _plan(
    info: TensorInfo, split: Split | None, source_tp: int, target_tp: int
) -> list[tuple[int | None, int | None, int]]:
    """For each copy: the holder's tensor-parallel index, the receiver's, and the bytes.

    A layout's boxes are equal or disjoint. So the copies are the same whichever replica is chosen,
    and one holder can stand for all replicas of its box.
    """
    held = list(shards(info.shape, split, source_tp))
    sharding = Sharding(Replica(at, Geometry(*info[1:], box)) for at, (_, box) in enumerate(held))
    return [
        (held[tile.nearest[0].rank][0], column, tile.box.volume * ITEMSIZE[info.dtype])
        for column, box in shards(info.shape, split, target_tp)
        for part in View.whole(info).crop(box).parts
        for tile in tile_part(part, sharding).tiles
    ]

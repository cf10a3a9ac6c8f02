"""Prices the move of a model from one layout to another."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

from spaces.cost.cluster import Cluster
from spaces.cost.inputs import whole_number
from spaces.cost.layout import MAX_RANKS, Layout, Spelling, as_layout
from spaces.cost.models.loading import Description, load_model
from spaces.cost.models.model import Model
from spaces.cost.traffic.broadcasts import add_broadcasts
from spaces.cost.traffic.flows import Side, find_flows
from spaces.cost.traffic.pulls import add_pulls
from spaces.cost.traffic.totals import Cost, TrafficTotals

Start = int | Literal["after"]


@dataclass(frozen=True)
class Estimate(Cost):
    """The cost of one pull by every rank of the target, and beside it that of broadcasts."""

    broadcast: Cost


@dataclass(frozen=True)
class Scenario:
    """All that an estimate depends on but the two layouts."""

    model: Model
    cluster: Cluster
    source_rank: int
    target_rank: Start

    def __post_init__(self) -> None:
        for field in ["source_rank"] + ([] if self.target_rank == "after" else ["target_rank"]):
            object.__setattr__(self, field, whole_number(getattr(self, field), field, 0, MAX_RANKS))

    def describe(self) -> dict[str, Any]:
        model = self.model
        return {
            "model": {"tensors": len(model.weights), "bytes": model.nbytes, "dtypes": model.dtypes},
            "cluster": asdict(self.cluster),
            "source_rank": self.source_rank,
            "target_rank": self.target_rank,
        }

    def place(self, source: Layout, target: Layout) -> tuple[Side, Side]:
        first, per_host = self.target_rank, self.cluster.ranks_per_host
        if first == "after":
            first = -(-(self.source_rank + source.size) // per_host) * per_host
            whole_number(first, "The first rank after the source's hosts", most=4 * MAX_RANKS)
        return Side(source, self.source_rank), Side(target, first)

    def price(self, source: Layout, target: Layout) -> Estimate:
        self.model.check(source, "source")
        self.model.check(target, "target")
        flows, sides = find_flows(self.model, source, target), self.place(source, target)
        ranks = sorted({rank for side in sides for rank in side.ranks()})
        pulls, broadcasts = TrafficTotals(self.cluster, ranks), TrafficTotals(self.cluster, ranks)
        add_pulls(pulls, flows, *sides, self.cluster.ranks_per_host)
        add_broadcasts(broadcasts, flows, *sides, self.cluster.ranks_per_host)
        return Estimate(**vars(pulls.cost()), broadcast=broadcasts.cost())


def estimate(
    model: Description,
    source: Spelling,
    target: Spelling,
    cluster: Cluster | None = None,
    *,
    source_rank: int = 0,
    target_rank: Start = 0,
    dtype: object = None,
) -> Estimate:
    """What it costs for every rank of `target` to pull its part of a model from `source`.

    `model` is a Hugging Face config or a name-to-shape table, as a mapping, a JSON file or the
    folder of a config.json. A layout is a `Layout`, text such as "tp=8,dp=2", or (pp, tp, dp).
    Each layout takes consecutive ranks from the one given; "after" puts the target on the first
    hosts that the source does not use. `dtype` replaces the model's.
    """
    layouts = as_layout(source), as_layout(target)
    scenario = Scenario(load_model(model, dtype), cluster or Cluster(), source_rank, target_rank)
    return scenario.price(*layouts)

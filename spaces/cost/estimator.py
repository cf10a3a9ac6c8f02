"""Prices the move of a model from one layout to another."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from math import prod
from numbers import Real
from typing import Any, Literal

from spaces.cost.cluster import Cluster
from spaces.cost.inputs import whole_number
from spaces.cost.layout import MAX_RANKS, Layout, Spelling, as_layout
from spaces.cost.models.loading import Description, load_model
from spaces.cost.models.model import Model
from spaces.cost.traffic.flows import Side, find_flows
from spaces.cost.traffic.senders import add_broadcasts, add_pulls
from spaces.cost.traffic.totals import Cost, TrafficTotals
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import LayoutError
from spaces_protos.deltas import expected_ratio

Start = int | Literal["after"]


@dataclass(frozen=True)
class Estimate(Cost):
    """The cost of one pull by every rank of the target. `broadcast` prices broadcasts instead."""

    broadcast: Cost


@dataclass(frozen=True)
class Scenario:
    """Everything that an estimate depends on, except the two layouts."""

    model: Model
    cluster: Cluster
    source_rank: int
    target_rank: Start
    # The share of the elements that a version changes, if the pull takes deltas.
    delta: float | None = None
    relay: bool = False

    def __post_init__(self) -> None:
        fields = ["source_rank"] if self.target_rank == "after" else ["source_rank", "target_rank"]
        for field in fields:
            object.__setattr__(self, field, whole_number(getattr(self, field), field, 0, MAX_RANKS))
        delta = self.delta
        is_share = isinstance(delta, Real) and not isinstance(delta, bool) and 0 <= delta <= 1
        if delta is not None and not is_share:
            raise LayoutError(
                f"delta is {delta!r}, and must be the share of the elements that change, from 0 "
                "to 1. For 2%, pass 0.02."
            )

    def describe(self) -> dict[str, Any]:
        model = self.model
        return {
            "model": {"tensors": len(model.weights), "bytes": model.nbytes, "dtypes": model.dtypes},
            "cluster": asdict(self.cluster),
            "source_rank": self.source_rank,
            "target_rank": self.target_rank,
            "delta": self.delta,
            "relay": self.relay,
        }

    def place(self, source: Layout, target: Layout) -> tuple[Side, Side]:
        """Put the two layouts on the cluster's ranks."""
        first, per_host = self.target_rank, self.cluster.ranks_per_host
        if first == "after":
            first = -(-(self.source_rank + source.size) // per_host) * per_host
            whole_number(first, "The first rank after the source's hosts", most=4 * MAX_RANKS)
        return Side(source, self.source_rank), Side(target, first)

    def price(self, source: Layout, target: Layout) -> Estimate:
        for side, layout in ("source", source), ("target", target):
            misfit = self.model.misfit(layout)
            if misfit is not None:
                raise LayoutError(f"In the {side} layout, {misfit}. Choose a factor that does.")
        flows, sides = find_flows(self.model, source, target), self.place(source, target)
        ranks = sorted({rank for side in sides for rank in side.ranks()})
        pulls = TrafficTotals(self.cluster, ranks, self._delta_ratio())
        broadcasts = TrafficTotals(self.cluster, ranks)
        add_pulls(pulls, flows, *sides, relay=self.relay)
        add_broadcasts(broadcasts, flows, *sides)
        return Estimate(**vars(pulls.cost()), broadcast=broadcasts.cost())

    def _delta_ratio(self) -> float:
        """The bytes that cross the network for each byte of the model."""
        if self.delta is None or not self.model.nbytes:
            return 1.0
        sizes = [(ITEMSIZE[w.info.dtype], prod(w.info.shape)) for w in self.model.weights]
        sent = sum(expected_ratio(self.delta, size) * size * numel for size, numel in sizes)
        return sent / self.model.nbytes


def estimate(
    model: Description,
    source: Spelling,
    target: Spelling,
    cluster: Cluster | None = None,
    *,
    source_rank: int = 0,
    target_rank: Start = 0,
    dtype: object = None,
    delta: float | None = None,
    relay: bool = False,
) -> Estimate:
    """Estimate what it costs for every rank of `target` to pull its part of a model from `source`.

    Any process may call this. It needs no space, no weights and no torch.

    Args:
        model: A Hugging Face config or a table of names and shapes. It may be a mapping, a JSON
            file, or the folder of a config.json.
        source: The layout that holds the model: a `Layout`, text such as "tp=8,dp=2", a mapping, or
            (pp, tp, dp).
        target: The layout that pulls the model, in the same forms.
        cluster: The hosts and links. By default it is `Cluster()`.
        source_rank: The first of the consecutive ranks that the source takes.
        target_rank: The same for the target. "after" puts the target on the first hosts that the
            source does not use.
        dtype: A dtype to use in place of the model's own.
        delta: The share of the elements that have changed, for a pull that takes deltas.
        relay: Whether the readers relay to each other.
    """
    layouts = as_layout(source), as_layout(target)
    loaded, cluster = load_model(model, dtype), cluster or Cluster()
    return Scenario(loaded, cluster, source_rank, target_rank, delta, relay).price(*layouts)

"""An estimate as tables for people and as JSON for programs."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from spaces.cost.estimator import Estimate, Scenario
from spaces.cost.flows import Side
from spaces.cost.ledger import Cost

_LISTED_RANKS = 16


def inputs_of(scenario: Scenario) -> dict[str, Any]:
    model = scenario.model
    return {
        "model": {"tensors": len(model.weights), "bytes": model.nbytes, "dtypes": model.dtypes},
        "cluster": asdict(scenario.cluster),
        "source_rank": scenario.source_rank,
        "target_rank": scenario.target_rank,
    }


def as_record(scenario: Scenario, source: Side, target: Side, estimate: Estimate) -> dict[str, Any]:
    layouts = {"source": asdict(source.layout), "target": asdict(target.layout)}
    return layouts | inputs_of(scenario) | {"target_rank": target.first} | asdict(estimate)


def print_tables(
    scenario: Scenario, source: Side, target: Side, estimate: Estimate, *, all_ranks: bool
) -> None:
    console, model, cluster = Console(highlight=False), scenario.model, scenario.cluster
    # A terminal that is too narrow wraps the lines, where rich would cut the numbers short.
    console.width = max(console.width, 80)
    size = decimal(model.nbytes)
    console.print(f"Model  {len(model.weights):,} tensors, {size} of {', '.join(model.dtypes)}")
    for label, (layout, first) in (("From", source), ("To", target)):
        console.print(f"{label:6} {layout} on ranks {first} to {first + layout.size - 1}")
    console.print(
        f"Hosts  {cluster.ranks_per_host} ranks each, {cluster.intra_host_gbits:g} Gbit/s inside, "
        f"{cluster.inter_host_gbits:g} between, {_time(cluster.transfer_seconds)} a transfer"
    )
    totals = _table("Schedule", "Bytes moved", "Between hosts", "Transfers", "Time", "Slowest rank")
    totals.add_row("pull", *_totals(estimate))
    totals.add_row("broadcast", *_totals(estimate.broadcast))
    console.print(totals)

    ranks = list(estimate.ranks)
    if not all_ranks and len(ranks) > _LISTED_RANKS:
        ranks = sorted(ranks, key=lambda rank: -rank.seconds)[:_LISTED_RANKS]
    table = _table("Rank", "Sent", "Received", "Already held", "Transfers", "Time")
    for rank in ranks:
        sizes = map(decimal, (rank.bytes_sent, rank.bytes_received, rank.bytes_local))
        table.add_row(str(rank.rank), *sizes, f"{rank.transfers:,}", _time(rank.seconds))
    console.print(table)
    if len(ranks) < len(estimate.ranks):
        console.print(
            f"The pull's {len(ranks)} slowest of {len(estimate.ranks):,} ranks. --all-ranks lists all."
        )


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _totals(cost: Cost) -> list[str]:
    sizes = map(decimal, (cost.bytes_moved, cost.bytes_between_hosts))
    return [*sizes, f"{cost.transfers:,}", _time(cost.seconds), str(cost.slowest_rank)]


def _time(seconds: float) -> str:
    if 0 < seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"

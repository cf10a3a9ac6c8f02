"""An estimate as tables for people and as JSON for programs."""

from __future__ import annotations

from dataclasses import asdict

from spaces.cli.output import count, print_json, print_table, say, size
from spaces.cost.estimator import Scenario
from spaces.cost.layout import Layout
from spaces.cost.traffic.totals import Cost, RankCost

_LISTED_RANKS = 16


def print_record(scenario: Scenario, source: Layout, target: Layout) -> None:
    layouts = {"source": asdict(source), "target": asdict(target)}
    inputs = scenario.describe() | {"target_rank": scenario.place(source, target)[1].first}
    print_json(layouts | inputs | asdict(scenario.price(source, target)))


def print_tables(scenario: Scenario, source: Layout, target: Layout, *, all_ranks: bool) -> None:
    estimate, model, cluster = scenario.price(source, target), scenario.model, scenario.cluster
    tensors = count(len(model.weights), "tensor")
    say(f"Model  {tensors}, {size(model.nbytes)} of {', '.join(model.dtypes)}")
    for label, (layout, first) in zip(("From", "To"), scenario.place(source, target)):
        say(f"{label:6} {layout} on ranks {first} to {first + layout.size - 1}")
    overhead = _time(cluster.transfer_seconds)
    say(
        f"Hosts  {count(cluster.ranks_per_host, 'rank')} each, {cluster.intra_host_gbits:g} Gbit/s "
        f"inside, {cluster.inter_host_gbits:g} between, {overhead} a transfer",
    )
    ways = []
    if scenario.delta is not None:
        ways.append(f"deltas of {100 * scenario.delta:g}% of the elements")
    if scenario.relay:
        ways.append("relays")
    if ways:
        trainer = set(scenario.place(source, target)[0].ranks())
        sent = sum(rank.bytes_sent for rank in estimate.ranks if rank.rank in trainer)
        say(f"With   {', and '.join(ways)}: in the pull, the source sends {size(sent)}")
    say("")
    print_table(
        ("SCHEDULE", "BYTES MOVED", "BETWEEN HOSTS", "TRANSFERS", "TIME", "SLOWEST RANK"),
        (["pull", *_totals(estimate)], ["broadcast", *_totals(estimate.broadcast)]),
    )
    say("")
    ranks = list(estimate.ranks)
    if not all_ranks and len(ranks) > _LISTED_RANKS:
        ranks = sorted(ranks, key=lambda rank: -rank.seconds)[:_LISTED_RANKS]
        say(f"The slowest {len(ranks)} of {len(estimate.ranks):,} ranks. --all-ranks lists all.")
    print_table(("RANK", "SENT", "RECEIVED", "LOCAL", "TRANSFERS", "TIME"), map(_row, ranks))


def _totals(cost: Cost) -> list[str]:
    sizes = map(size, (cost.bytes_moved, cost.bytes_between_hosts))
    return [*sizes, f"{cost.transfers:,}", _time(cost.seconds), str(cost.slowest_rank)]


def _row(rank: RankCost) -> list[str]:
    sizes = map(size, (rank.bytes_sent, rank.bytes_received, rank.bytes_local))
    return [str(rank.rank), *sizes, f"{rank.transfers:,}", _time(rank.seconds)]


def _time(seconds: float) -> str:
    if 0 < seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:,.2f} s"

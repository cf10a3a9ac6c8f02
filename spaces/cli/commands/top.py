"""`spaces top`: a live view of each rank's version, readers, rate and holds."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from spaces.cli import options
from spaces.cli.output import print_json, printable, say, size, table
from spaces_client.lookup import Directory
from spaces_core.errors import SpacesError
from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.operation import Lifetime, Operation
from spaces_protos import spaces_pb2 as pb

# For each rank, its metrics, or else the error that came in their place.
Ranks = dict[int, dict[str, Any]]
_READERS_SHOWN = 20


def _speed(rate: float) -> str:
    return f"{size(int(rate))}/s"


# For each column's title, the metric that it shows and the function that formats that.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "version": ("version", str),
    "old": ("old_snapshots", str),
    "readers": ("readers", str),
    "rate": ("bytes_per_second", _speed),
    "served": ("bytes_served", size),
    "holds": ("updates_held", str),
    "held": ("seconds_held", "{:.1f} s".format),
    "broken": ("holds_broken", str),
}
# Those that a rank must send. The rate is worked out here.
_METRICS = {metric for metric, _ in _COLUMNS.values()} - {"bytes_per_second"}


@options.with_connect_options
def top(
    connection: options.ConnectOptions,
    address: options.Address = None,
    interval: Annotated[float, options.seconds("The time between two views.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one view, and end.")] = False,
    as_json: options.Json = False,
) -> None:
    """Watch a space's versions, readers, rates and holds, until Ctrl-C."""
    console = Console()
    in_place = console.is_terminal and not (once or as_json)
    screen = Live(console=console, auto_refresh=False) if in_place else nullcontext()
    with connection.directory(address) as directory, screen as live:
        run_id, before, since = directory.roster.id, _ask(directory), time.monotonic()
        while True:
            time.sleep(interval)
            ranks, now = _ask(directory), time.monotonic()
            _add_rates(ranks, before if run_id == directory.roster.id else {}, now - since)
            run_id, before, since = directory.roster.id, ranks, now
            if as_json:
                print_json({"space": directory.roster.name, "run_id": run_id, "ranks": ranks})
            elif live is None:
                say(*_view(directory, ranks))
            else:
                live.update(
                    Text("\n", no_wrap=True, overflow="ellipsis").join(_view(directory, ranks)),
                    refresh=True,
                )
            if once:
                return


def _ask(directory: Directory) -> Ranks:
    peers, op = directory.peers, Operation(Lifetime(), STALL_SECONDS)
    ranks: Ranks = {}
    for peer, answer in directory.call_all(peers, "GetMetrics", pb.MetricsRequest(), op).items():
        if isinstance(answer, SpacesError):
            # A refresh also finds a job that has restarted.
            directory.refresh([peer], op)
            ranks[peer.rank] = {"error": str(answer)}
            continue
        if not ({*answer.numbers} >= _METRICS and all(map(math.isfinite, answer.numbers.values()))):
            ranks[peer.rank] = {"error": "its metrics are malformed"}
            continue
        readers = {name: {"bytes": nbytes} for name, nbytes in sorted(answer.readers.items())}
        numbers = {k: v if k == "seconds_held" else int(v) for k, v in answer.numbers.items()}
        ranks[peer.rank] = numbers | {"by_reader": readers, "pinned_by": list(answer.pinned_by)}
    return ranks


def _add_rates(ranks: Ranks, before: Ranks, seconds: float) -> None:
    for rank, now in ranks.items():
        if "error" not in now:
            then = before[rank] if "by_reader" in before.get(rank, ()) else now
            now["bytes_per_second"] = (now["bytes_served"] - then["bytes_served"]) / seconds
            for name, reader in now["by_reader"].items():
                earlier = then["by_reader"].get(name, {"bytes": 0})["bytes"]
                reader["bytes_per_second"] = max(0, reader["bytes"] - earlier) / seconds


def _view(directory: Directory, ranks: Ranks) -> list[Text]:
    rows: list[list[Text | str]] = []
    rates: dict[str, float] = {}
    for rank, one in ranks.items():
        if "error" in one:
            rows.append([str(rank), *"-" * len(_COLUMNS), Text(printable(one["error"]), "red")])
            continue
        cells = (show(one[key]) for key, show in _COLUMNS.values())
        rows.append([str(rank), *cells, ", ".join(one["pinned_by"])])
        for name, reader in one["by_reader"].items():
            rates[name] = rates.get(name, 0) + reader["bytes_per_second"]
    title = Text(printable(f"{directory.roster.name}, run {directory.roster.id}"), "bold")
    header = ["rank", *_COLUMNS, "pinned by"]
    fastest = sorted(rates, key=lambda name: -rates[name])[:_READERS_SHOWN]
    readers = table(["reader", "rate"], ([name, _speed(rates[name])] for name in fastest))
    return [title, *table(header, rows), *([Text(), *readers] if rates else [])]

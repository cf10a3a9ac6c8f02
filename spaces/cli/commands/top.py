"""`spaces top`: a live view of each rank's load, and of each reader's route, lag and time."""

from __future__ import annotations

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
from spaces.monitoring.overview import Overview, Ranks, survey
from spaces.monitoring.readers import PHASES, ReaderStatus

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
_READER_COLUMNS = ["route", "version", "lag", "retries", *PHASES, "speed"]


@options.with_connect_options
def top(
    connection: options.ConnectOptions,
    address: options.Address = None,
    interval: Annotated[float, options.seconds("The time between two views.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one view, and end.")] = False,
    as_json: options.Json = False,
) -> None:
    """Watch a space's versions, holds and readers, and why a reader is slow, until Ctrl-C."""
    console = Console()
    in_place = console.is_terminal and not (once or as_json)
    screen = Live(console=console, auto_refresh=False) if in_place else nullcontext()
    with connection.directory(address) as directory, screen as live:
        before, since = survey(directory), time.monotonic()
        while True:
            time.sleep(interval)
            found, now = survey(directory), time.monotonic()
            _add_rates(
                found.ranks, before.ranks if before.run_id == found.run_id else {}, now - since
            )
            before, since = found, now
            if as_json:
                print_json(found._asdict() | {"readers": found.readers_as_dicts()})
            elif live is None:
                say(*_view(found))
            else:
                lines = map(Text.assemble, _view(found))
                text = Text("\n", no_wrap=True, overflow="ellipsis").join(lines)
                live.update(text, refresh=True)
            if once:
                return


def _add_rates(ranks: Ranks, before: Ranks, seconds: float) -> None:
    for rank, now in ranks.items():
        if "error" not in now:
            then = before[rank] if "by_reader" in before.get(rank, ()) else now
            now["bytes_per_second"] = (now["bytes_served"] - then["bytes_served"]) / seconds
            for name, reader in now["by_reader"].items():
                earlier = then["by_reader"].get(name, {"bytes": 0})["bytes"]
                reader["bytes_per_second"] = max(0, reader["bytes"] - earlier) / seconds


def _view(found: Overview) -> list[Text | str]:
    rows: list[list[Text | str]] = []
    rates: dict[str, float] = {}
    for rank, one in found.ranks.items():
        if "error" in one:
            rows.append([str(rank), *"-" * len(_COLUMNS), Text(printable(one["error"]), "red")])
            continue
        cells = (show(one[key]) for key, show in _COLUMNS.values())
        rows.append([str(rank), *cells, ", ".join(one["pinned_by"])])
        for name, reader in one["by_reader"].items():
            rates[name] = rates.get(name, 0) + reader["bytes_per_second"]
    title = Text(printable(f"{found.space}, run {found.run_id}"), "bold")
    return [title, *table(["rank", *_COLUMNS, "pinned by"], rows), *_readers(found, rates)]


def _readers(found: Overview, rates: dict[str, float]) -> list[Text | str]:
    """A reader that has not reported, such as a plain gRPC client, has only its rate."""

    def worst_first(name: str) -> tuple[bool, int, float]:
        status, rate = found.readers.get(name), rates.get(name, 0.0)
        return (not status.causes, -(status.lag or 0), -rate) if status else (True, 0, -rate)

    names = sorted(found.readers | rates, key=worst_first)
    rows, notes = [], []
    for name in names[:_READERS_SHOWN]:
        status = found.readers.get(name)
        cells = _cells(status) if status else ["-"] * len(_READER_COLUMNS)
        rows.append([name, _speed(rates.get(name, 0)), *cells])
        notes += [f"{name}: {cause.reason}" for cause in (status.causes if status else ())]
    if len(names) > _READERS_SHOWN:
        notes.append(f"--json shows the other {len(names) - _READERS_SHOWN}.")
    lines = [Text(), *table(["reader", "rate", *_READER_COLUMNS], rows)] if rows else []
    return [*lines, *(Text(printable(note), "yellow") for note in notes)]


def _cells(status: ReaderStatus) -> list[str]:
    via = f"relay({status.follows})" if status.follows else "relay"
    return [
        "+".join(via if route == "relay" else route for route in status.routes) or "-",
        "-" if status.version is None else str(status.version),
        "old run" if status.old_run else "-" if status.lag is None else str(status.lag),
        str(status.retries),
        *(f"{status.shares[phase]:.0%}" for phase in PHASES),
        "-" if status.speed is None else _speed(status.speed),
    ]

"""`spaces demo`: runs the job in demo_job, and tells what happened."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.text import Text

from spaces.cli import options, picture
from spaces.cli.output import print_json, print_table, say, size

if TYPE_CHECKING:
    from spaces.cli.demo_job import Report

_BAR = 18
_ROUTES = {
    "local": "its own memory",
    "mapped": "the ranks' memory, mapped into the reader",
    "direct": "a peer's memory, copied by the kernel",
    "stream": "a TCP stream",
    "grpc": "gRPC",
}


def demo(as_json: options.Json = False) -> None:
    """Train, save, pull and load an FSDP model on 3 ranks, with a GPU if there is one."""
    with (
        Console(stderr=True).status("Starting 3 ranks, training one step and saving"),
        tempfile.TemporaryDirectory(prefix="spaces-demo-") as folder,
    ):
        from spaces.cli.demo_job import run

        report = run(Path(folder))
    if as_json:
        rows = [row._asdict() for row in report.rows]
        print_json(report._asdict() | {"rows": rows, "pull": asdict(report.pull)})
    else:
        tell(report)
    if not all(row.identical for row in report.rows):
        raise typer.Exit(1)


def tell(report: Report) -> None:
    ranks = len(report.save_bytes_by_route)
    say(
        _step(
            "Train",
            f"FSDP on {ranks} {'CPU' if report.device == 'cpu' else 'GPU'} ranks: "
            f"{report.parameters / 1e6:.1f} M parameters in {report.units} nested units, "
            "tied embeddings.",
        ),
        _step("", f"One step, loss {report.loss:.2f}."),
        _step("Publish", "views = fsdp_remote_tensor_state_dict(model, space)", "cyan"),
        _step("Save", "dcp.save(views, checkpoint_id=path, planner=RemoteTensorPlanner())", "cyan"),
        _step("", "Whoever holds the most of a tensor fetches the rest and writes it whole:"),
        "",
    )
    print_table(
        ["tensor", "shape", "held by rank", "written by"],
        (
            [
                row.name,
                str(row.shape),
                picture.share_bar(row.shares, _BAR),
                Text.assemble(picture.swatch(row.writer), f" with {row.shares[row.writer]:.0%}"),
            ]
            for row in report.rows
        ),
    )
    routes = sum(map(Counter, report.save_bytes_by_route), Counter[str]())
    pulled = sum(report.pull.bytes_by_route.values())
    on_gpu = report.device != "cpu"
    placed = f', device="{report.device}"' if on_gpu else ""
    wrong = [row.name for row in report.rows if not row.identical]
    verdict = "The pulled and the loaded weights equal FSDP's own, bit for bit."
    say(
        "",
        _step("Saved", f"{size(report.saved_bytes)} in {report.save_seconds:.2f} s, read from"),
        *_route_lines(routes),
        _step("Sync", f'space.snapshot(model, "served."{placed})  # on every rank', "cyan"),
        _step("", 'reader.pull(plain_model, "served.")  # in another process', "cyan"),
        _step(
            "",
            f"The whole model in {1e3 * report.pull.seconds:.1f} ms, "
            f"{pulled / report.pull.seconds / 1e9:.1f} GB/s, read from",
        ),
        *_route_lines(report.pull.bytes_by_route),
        _step("Load", "dcp.load(model.state_dict(), checkpoint_id=path)  # one process", "cyan"),
        _step("", f"These differ: {', '.join(wrong)}", "red")
        if wrong
        else _step("", verdict, "bold green"),
    )


def _route_lines(routes: Mapping[str, int]) -> list[Text]:
    return [
        _step("", f"  {size(routes[route]):>8}  {route:<6}  {meaning}")
        for route, meaning in _ROUTES.items()
        if route in routes
    ]


def _step(title: str, text: str, style: str = "") -> Text:
    return Text.assemble((f"{title:<9}", "bold"), (text, style))

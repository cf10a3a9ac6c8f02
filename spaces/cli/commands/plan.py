"""`spaces plan`: what a change of layout costs, for one pair of layouts or a sweep of them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from spaces.cli.output import replacing, warn
from spaces_core.arguments import local_path
from spaces_core.errors import LayoutError
from spaces_core.settings import CORES

if TYPE_CHECKING:
    from spaces.cost.estimator import Scenario
    from spaces.cost.sweep import Results

_SIZES = "4,8,16,32,64"


def _option(metavar: str | None, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def plan(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="MODEL",
            help="A config.json, its folder, or a JSON table of names and shapes. With --merge, "
            "the parts.",
        ),
    ],
    source: Annotated[str | None, _option("LAYOUT", "Such as pp=4,tp=8,dp=2.", "--from")] = None,
    target: Annotated[str | None, _option("LAYOUT", "Omitted factors are 1.", "--to")] = None,
    dtype: Annotated[str | None, _option("NAME", "Replaces the model's dtype.")] = None,
    as_json: Annotated[bool, _option(None, "Print JSON.", "--json")] = False,
    all_ranks: Annotated[
        bool, _option(None, "List every rank in the table.", "--all-ranks")
    ] = False,
    from_rank: Annotated[int, _option("RANK", "The source's first rank.")] = 0,
    to_rank: Annotated[
        str, _option("RANK|after", "The target's first rank, or the hosts after the source's.")
    ] = "0",
    ranks_per_host: Annotated[int, _option("N", "Consecutive ranks share a host.")] = 8,
    intra_host_gbits: Annotated[float, _option("GBIT/S", "Bandwidth inside a host.")] = 1800,
    inter_host_gbits: Annotated[float, _option("GBIT/S", "Bandwidth between hosts.")] = 200,
    local_gbits: Annotated[
        float | None, _option("GBIT/S", "Speed of a rank's own memory. Else it is free.")
    ] = None,
    transfer_seconds: Annotated[float, _option("SECONDS", "The cost of a transfer.")] = 10e-6,
    delta: Annotated[
        float | None, _option("SHARE", "Take deltas. This share of the elements changes: 0.02.")
    ] = None,
    relay: Annotated[bool, _option(None, "The readers are relays.", "--relay")] = False,
    sweep: Annotated[bool, _option(None, "Estimate every pair of layouts.", "--sweep")] = False,
    sizes: Annotated[
        str | None, _option("N,N,...", f"Sizes to sweep. By default {_SIZES}.")
    ] = None,
    part: Annotated[str | None, _option("I/N", "Compute only this part, such as 2/4.")] = None,
    jobs: Annotated[int | None, _option("N", "Processes. By default one per core.")] = None,
    merge: Annotated[bool, _option(None, "Join the parts of a sweep.", "--merge")] = False,
    output: Annotated[
        Path | None, _option("FILE", "A sweep's .json or .csv file.", "--output", "-o")
    ] = None,
) -> None:
    """Estimate what it costs to pull a model from one layout into another."""
    from spaces.cli import estimates
    from spaces.cost.cluster import Cluster
    from spaces.cost.estimator import Scenario
    from spaces.cost.layout import as_layout
    from spaces.cost.models.loading import load_model
    from spaces.cost.sweep import merge as merge_parts

    paths, output = list(map(local_path, paths)), output and local_path(output)
    layouts = {"--from": source, "--to": target, "--all-ranks": all_ranks or None}
    sweeping = {"--sizes": sizes, "--part": part, "--jobs": jobs}
    inputs = [file.resolve() for path in paths for file in (path, path / "config.json")]
    if output is not None and output.resolve() in inputs:
        raise LayoutError(f"{output} is one of the inputs. Give --output another name.")
    if merge:
        pricing = {"--dtype": dtype, "--delta": delta, "--relay": relay or None}
        _refuse(layouts | sweeping | pricing, "does not go with --merge")
        _deliver(partial(merge_parts, paths), output, _is_json(output, as_json))
        return
    if len(paths) > 1:
        raise LayoutError(
            f"{str(paths[1])!r} is one argument too many. Give one model, and put a layout or a "
            "list of sizes that has spaces in quotes."
        )
    start: Any = int(to_rank) if to_rank.strip().isdecimal() else to_rank.strip().lower()
    if isinstance(start, str) and start != "after":
        raise LayoutError(f"--to-rank is {to_rank!r}, and must be a rank or 'after'.")
    cluster = Cluster(
        ranks_per_host, intra_host_gbits, inter_host_gbits, transfer_seconds, local_gbits
    )
    scenario = Scenario(load_model(paths[0], dtype), cluster, from_rank, start, delta, relay)
    if sweep:
        _refuse(layouts, "does not go with --sweep, which tries every layout")
        if part is not None and output is not None and not _is_json(output, as_json):
            raise LayoutError("A part is written as JSON. Ask for CSV when you merge the parts.")
        work = partial(_sweep, scenario, _SIZES if sizes is None else sizes, part, jobs)
        _deliver(work, output, _is_json(output, as_json or part is not None))
        return
    _refuse(sweeping | {"--output": output}, "needs --sweep")
    if source is None or target is None:
        raise LayoutError(
            "Give both --from and --to, as in --from pp=2,tp=4 --to tp=8, or --sweep."
        )
    if as_json:
        estimates.print_record(scenario, as_layout(source), as_layout(target))
    else:
        estimates.print_tables(scenario, as_layout(source), as_layout(target), all_ranks=all_ranks)


def _refuse(options: dict[str, Any], reason: str) -> None:
    for name, value in options.items():
        if value is not None:
            raise LayoutError(f"{name} {reason}.")


def _sweep(scenario: Scenario, sizes: str, which: str | None, jobs: int | None) -> Results:
    from spaces.cost.inputs import whole_number
    from spaces.cost.sweep import Results, Sweep, SweepPart, parse_sizes

    sweep = Sweep(scenario, parse_sizes(sizes))
    part = SweepPart() if which is None else SweepPart.parse(which)
    jobs = CORES if jobs is None else whole_number(jobs, "--jobs")
    if sweep.skipped:
        count, example = len(sweep.skipped), next(iter(sweep.skipped.values()))
        warn(f"Layouts left out: {count}. For example, {example}.")
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task("Planning", total=len(sweep.pairs[part.rows]))
        rows = sweep.run(part, jobs, partial(progress.advance, task))
    return Results(sweep.id, part, len(sweep.pairs), scenario.describe(), sweep.skipped, rows)


def _is_json(output: Path | None, asked: bool) -> bool:
    if output is None:
        return asked
    suffix = output.suffix.lower()
    if suffix not in (".json", ".csv") or output.is_dir():
        raise LayoutError(f"--output is {output}, and must name a .json or a .csv file.")
    if asked and suffix == ".csv":
        raise LayoutError(f"--json does not go with the output {output}.")
    return suffix == ".json"


def _deliver(work: Callable[[], Results], output: Path | None, as_json: bool) -> None:
    """Print or write what `work` gives. A file that cannot be written fails before the work."""
    with nullcontext() if output is None else replacing(output) as file:
        results = work()
        text = results.as_json() if as_json else results.as_csv()
        if file is None:
            sys.stdout.write(text)
        else:
            file.write_text(text, encoding="utf-8")

"""`spaces locality`: each holder's share of a tensor, and a map of who holds which part."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.text import Text

from spaces.cli import options, picture
from spaces.cli.output import print_json, printable, say
from spaces.cli.selection import matching, select, warn_of_silent_ranks
from spaces.sources.catalog import Catalog
from spaces_client.lookup import Coverage
from spaces_client.plan.views import View
from spaces_core.errors import TensorNotFoundError


@options.with_connect_options
def locality(
    connection: options.ConnectOptions,
    address: options.Address = None,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="A name, a glob, or a range: 'weight[:1024]'."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show each rank's share of a tensor, with a map."""
    address, wanted = options.take_address(address, names or [], "NAME", many=True)
    with connection.directory(address) as directory:
        catalog = connection.survey(directory)
    views = {label: view for text in wanted for label, view in _expand(catalog, text).items()}
    warn_of_silent_ranks(catalog)
    found = {label: catalog.coverage(view) for label, view in views.items()}
    if as_json:
        print_json({label: coverage.shares() for label, coverage in found.items()})
    else:
        lines = [line for label, coverage in found.items() for line in _describe(label, coverage)]
        # Each description ends in a blank line, which the last one does not need.
        say(*lines[:-1])


def _expand(catalog: Catalog, text: str) -> dict[str, View]:
    try:
        return {text: select(catalog, text)[1]}
    except TensorNotFoundError:
        names = matching(catalog.names(), text)
        if not names:
            raise
    return {name: catalog.whole(name) for name in names}


def _describe(label: str, coverage: Coverage) -> list[Text]:
    view, drawing = coverage.view, picture.draw(coverage)
    legend = [
        (picture.swatch(rank), f"rank {rank}: {100 * share:.4g}%")
        for rank, share in coverage.shares().items()
    ]
    if missing := sum(box.volume for box in coverage.holes()):
        legend.append((picture.HOLE, f"nobody: {100 * missing / view.numel:.4g}%"))
    if any(picture.REPLICATED.plain in line.plain for line in drawing):
        legend.append((picture.REPLICATED, "all of these ranks"))
    return [
        Text.assemble((printable(label), "bold"), printable(f"  {view.dtype} {list(view.shape)}")),
        *drawing,
        *(Text.assemble("  ", glyph, " ", text) for glyph, text in legend),
        Text(),
    ]

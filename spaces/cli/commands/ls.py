"""`spaces ls`: the names in a space, with their shapes, versions, holders and holes."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich.text import Text

from spaces.cli import options
from spaces.cli.catalog import Catalog, matching
from spaces.cli.output import count, print_json, print_table, printable, say, size, spans
from spaces_client.plan.views import View
from spaces_core.dtypes import ITEMSIZE, VALUE

_HOLES_SHOWN = 3


@options.with_connect_options
def ls(
    connection: options.ConnectOptions,
    address: options.Address = None,
    glob: Annotated[
        str | None, typer.Argument(metavar="GLOB", help="Only the names that match.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List names, shapes, dtypes, versions, holders and holes."""
    address, patterns = options.take_address(address, [] if glob is None else [glob], None)
    with connection.directory(address) as directory:
        catalog = connection.catalog(directory)
    catalog.warn_of_silent_ranks()
    names = matching(catalog.names, patterns[0]) if patterns else catalog.names
    entries = {name: _entry(catalog, name) for name in names}
    if as_json:
        print_json(entries)
        return
    if entries:
        header = ["name", "shape", "dtype", "size", "version", "holders", "holes"]
        print_table(header, (_row(name, entry) for name, entry in entries.items()))
    roster, nbytes = catalog.directory.roster, sum(entry["bytes"] for entry in entries.values())
    found = count(len(catalog.names), "name")
    if patterns:
        found = f"{len(names):,} of {found} match {patterns[0]!r}"
    where = f"{count(len(roster.members), 'rank')} at {catalog.address}"
    say(Text(printable(f"{found}, {size(nbytes)}, in the space {roster.name!r} of {where}"), "dim"))


def _entry(catalog: Catalog, name: str) -> dict[str, Any]:
    info, *others = claims = catalog.claims(name)
    coverage = catalog.coverage(View.whole(info))
    return {
        "shape": list(info.shape),
        "dtype": info.dtype,
        "bytes": coverage.view.numel * ITEMSIZE.get(info.dtype, 0),
        "versions": catalog.versions(name),
        "frozen": catalog.is_frozen(name),
        "holders": list(coverage.boxes),
        "holes": [str(box) for box in coverage.holes()],
        "conflicts": [
            {"rank": claims[other], "shape": list(other.shape), "dtype": other.dtype}
            for other in others
        ],
    }


def _row(name: str, entry: dict[str, Any]) -> list[Text | str]:
    faults = entry["holes"][:_HOLES_SHOWN]
    if more := len(entry["holes"]) - len(faults):
        faults.append(f"and {more} more")
    faults += (f"(rank {c['rank']} has {c['dtype']} {c['shape']})" for c in entry["conflicts"])
    is_value = entry["dtype"] == VALUE
    return [
        name,
        "-" if is_value else str(entry["shape"]),
        "value" if is_value else entry["dtype"],
        size(entry["bytes"]),
        ",".join(map(str, entry["versions"])) + (" frozen" if entry["frozen"] else ""),
        spans(entry["holders"]),
        Text(printable(" ".join(faults)), "red") if faults else "-",
    ]

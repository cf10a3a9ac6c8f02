"""`spaces ls`: the names in a space or a checkpoint, with their shapes, holders and holes."""

from __future__ import annotations

from typing import Annotated, Any

import typer
from rich.text import Text

from spaces.cli import options
from spaces.cli.output import count, print_json, print_table, printable, say, size, spans
from spaces.cli.selection import matching, warn_of_silent_ranks
from spaces.sources.catalog import CheckpointCatalog
from spaces.sources.space_catalog import SpaceCatalog
from spaces_client.plan.views import View
from spaces_core.dtypes import ITEMSIZE, VALUE

# What is known of one name, as --json prints it.
_Entry = dict[str, Any]

_HOLES_SHOWN = 3


@options.with_connect_options
def ls(
    connection: options.ConnectOptions,
    address: options.AddressOrCheckpoint = None,
    glob: Annotated[
        str | None, typer.Argument(metavar="GLOB", help="Only the names that match.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List names, shapes, dtypes, versions, holders and holes, of a space or a checkpoint."""
    address, globs = options.take_address(address, [] if glob is None else [glob], None)
    catalog = connection.catalog(address)
    warn_of_silent_ranks(catalog)
    everything = sorted(catalog.names())
    names = matching(everything, globs[0]) if globs else everything
    if isinstance(catalog, SpaceCatalog):
        entries = {name: _published(catalog, name) for name in names}
        roster, peers = catalog.directory.roster, catalog.directory.peers
        where = f"{catalog} of {count(len(peers), 'rank')} at {peers[roster.rank].channel.address}"
    else:
        entries, where = {name: _saved(catalog, name) for name in names}, str(address)
    if as_json:
        print_json(entries)
        return
    if rows := [_row(name, entry) for name, entry in entries.items()]:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    found = count(len(everything), "name")
    if globs:
        found = f"{len(names):,} of {found} match {globs[0]!r}"
    nbytes = sum(entry["bytes"] for entry in entries.values())
    say(Text(printable(f"{found}, {size(nbytes)}, in {where}"), "dim"))


def _kind(view: View) -> _Entry:
    nbytes = view.numel * ITEMSIZE.get(view.dtype, 0)
    return {"shape": list(view.shape), "dtype": view.dtype, "bytes": nbytes}


def _saved(catalog: CheckpointCatalog, name: str) -> _Entry:
    if name not in catalog.chunks:
        return {"shape": [], "dtype": VALUE, "bytes": 0, "chunks": 1, "holes": []}
    holes = list(map(str, catalog.holes(name)))
    return _kind(catalog.whole(name)) | {"chunks": len(catalog.chunks[name]), "holes": holes}


def _published(catalog: SpaceCatalog, name: str) -> _Entry:
    info, *others = claims = catalog.claims(name)
    coverage = catalog.coverage(View.whole(info))
    return _kind(coverage.view) | {
        "versions": catalog.versions(name),
        "frozen": catalog.is_frozen(name),
        "holders": list(coverage.boxes),
        "holes": [str(box) for box in coverage.holes()],
        "conflicts": [
            {"rank": claims[other], "shape": list(other.shape), "dtype": other.dtype}
            for other in others
        ],
    }


def _row(name: str, entry: _Entry) -> dict[str, Text | str]:
    """The cells of a name's row, by the titles of their columns."""
    is_value = entry["dtype"] == VALUE
    row: dict[str, Text | str] = {
        "name": name,
        "shape": "-" if is_value else str(entry["shape"]),
        "dtype": "value" if is_value else entry["dtype"],
        "size": "-" if is_value and not entry["bytes"] else size(entry["bytes"]),
    }
    if "chunks" in entry:
        row["chunks"] = str(entry["chunks"])
    else:
        frozen = " frozen" if entry["frozen"] else ""
        row["version"] = ",".join(map(str, entry["versions"])) + frozen
        row["holders"] = spans(entry["holders"])
    faults = entry["holes"][:_HOLES_SHOWN]
    if more := len(entry["holes"]) - len(faults):
        faults.append(f"and {more} more")
    for other in entry.get("conflicts", ()):
        faults.append(f"(rank {other['rank']} has {other['dtype']} {other['shape']})")
    return row | {"holes": Text(printable(" ".join(faults)), "red") if faults else "-"}

"""`spaces ls`: the names in a space or a checkpoint, with their shapes, holders and holes."""

from __future__ import annotations

from math import prod
from typing import Annotated, Any

import typer
from rich.text import Text

from spaces.cli import checkpoints, options
from spaces.cli.catalog import Catalog, matching
from spaces.cli.output import count, print_json, print_table, printable, say, size, spans
from spaces_client.plan.views import View
from spaces_core.dtypes import ITEMSIZE, VALUE, dtype_name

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
    if address is not None and checkpoints.names_one(address):
        _list_checkpoint(address, glob, as_json)
        return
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
    found = _found(len(names), len(catalog.names), patterns[0] if patterns else None)
    where = f"{count(len(roster.members), 'rank')} at {catalog.address}"
    say(Text(printable(f"{found}, {size(nbytes)}, in the space {roster.name!r} of {where}"), "dim"))


def _found(matches: int, total: int, glob: str | None) -> str:
    everything = count(total, "name")
    return everything if glob is None else f"{matches:,} of {everything} match {glob!r}"


def _list_checkpoint(path: str, glob: str | None, as_json: bool) -> None:
    with checkpoints.opened(path) as checkpoint:
        keys = sorted([*checkpoint.tensors, *checkpoint.values])
    entries: dict[str, dict[str, Any]] = {}
    for key in keys if glob is None else matching(keys, glob):
        entries[key] = {"shape": [], "dtype": VALUE, "bytes": 0, "chunks": 1, "holes": []}
        if (stored := checkpoint.tensors.get(key)) is not None:
            entries[key] = {
                "shape": list(stored.shape),
                "dtype": dtype_name(stored.dtype),
                "bytes": prod(stored.shape) * stored.dtype.itemsize,
                "chunks": len(stored.chunks),
                "holes": list(map(str, stored.holes())),
            }
    if as_json:
        print_json(entries)
        return
    if entries:
        rows = ([*_kind(k, e), str(e["chunks"]), _faults(e)] for k, e in entries.items())
        print_table(["name", "shape", "dtype", "size", "chunks", "holes"], rows)
    found, nbytes = _found(len(entries), len(keys), glob), sum(e["bytes"] for e in entries.values())
    say(Text(printable(f"{found}, {size(nbytes)}, in {path}"), "dim"))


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


def _kind(name: str, entry: dict[str, Any]) -> list[Text | str]:
    if entry["dtype"] == VALUE:
        return [name, "-", "value", size(entry["bytes"]) if entry["bytes"] else "-"]
    return [name, str(entry["shape"]), entry["dtype"], size(entry["bytes"])]


def _faults(entry: dict[str, Any]) -> Text | str:
    faults = entry["holes"][:_HOLES_SHOWN]
    if more := len(entry["holes"]) - len(faults):
        faults.append(f"and {more} more")
    for other in entry.get("conflicts", ()):
        faults.append(f"(rank {other['rank']} has {other['dtype']} {other['shape']})")
    return Text(printable(" ".join(faults)), "red") if faults else "-"


def _row(name: str, entry: dict[str, Any]) -> list[Text | str]:
    versions = ",".join(map(str, entry["versions"])) + (" frozen" if entry["frozen"] else "")
    return [*_kind(name, entry), versions, spans(entry["holders"]), _faults(entry)]

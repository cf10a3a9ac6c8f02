"""`spaces diff`: two spaces or checkpoints, tensor by tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from rich.text import Text

from spaces.cli import options, selection
from spaces.cli.output import jsonable, print_json, print_table, printable, progress_bar, say
from spaces.sources.catalog import Catalog
from spaces.sources.space_catalog import SpaceCatalog
from spaces_client.plan.views import View
from spaces_core.arguments import local_path
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.arrays import batches, ints

if TYPE_CHECKING:
    import torch

    from spaces.sources.source import Source

_SIDE = "A space's host:port, or a checkpoint's path or URL."
# One read takes at most this much, or a single tensor. Reads renew a pin, so batches are short.
_BATCH_BYTES, _BATCH_TENSORS = 8 << 20, 256


class _Side(NamedTuple):
    source: Source
    catalog: Catalog
    views: dict[str, View]


@options.with_connect_options
def diff(
    connection: options.ConnectOptions,
    a: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    b: Annotated[str, typer.Argument(metavar="B", help=_SIDE)],
    prefix_a: Annotated[str, selection.prefix_option("A's names")] = "",
    prefix_b: Annotated[str, selection.prefix_option("B's names")] = "",
    exclude: selection.Exclude = None,
    skip_dead_ranks: selection.SkipDeadRanks = False,
    as_json: options.Json = False,
) -> None:
    """Compare two spaces or checkpoints, tensor by tensor.

    A space is held at one version meanwhile. The status is 1 if anything differs.
    """

    def open_side(text: str, prefix: str) -> _Side:
        is_path = not options.looks_like_address(text) or local_path(text).exists()
        source, catalog = stack.enter_context(connection.source(text, is_path=is_path))
        chosen = selection.Selection(prefix, exclude or (), skip_dead_ranks)
        return _Side(source, catalog, chosen.views(catalog, source.begin(connection.wait_seconds)))

    with ExitStack() as stack:
        first, second = sides = open_side(a, prefix_a), open_side(b, prefix_b)
        from spaces.pulling.comparison import compare

        names = sorted(first.views.keys() | second.views.keys())
        found = {name: _by_layout(first.views.get(name), second.views.get(name)) for name in names}
        common = [name for name in names if "status" not in found[name]]
        pins = _pin(first, second, common, stack)
        sizes = [_nbytes(first.views[name]) for name in common]
        done, total = 0, sum(sizes)
        values = [_each(pin, [side.views[n] for n in common]) for side, pin in zip(sides, pins)]
        with progress_bar("Comparing") as progress:
            for name, nbytes, one, other in zip(common, sizes, *values):
                result = compare(one, other)
                status = "identical" if result.identical else "equal" if result else "different"
                found[name] |= {"status": status, "summary": str(result), **vars(result)}
                done += nbytes
                progress(done, total)

    versions = [
        pin.version if common and side.catalog.has_versions else None
        for side, pin in zip(sides, pins)
    ]
    identical = all(entry["status"] == "identical" for entry in found.values())
    if as_json:
        print_json(jsonable({"identical": identical, "versions": versions, "tensors": found}))
    else:
        _tell(found, (a, b), versions)
    if not identical:
        raise typer.Exit(1)


def _nbytes(view: View) -> int:
    return view.numel * ITEMSIZE.get(view.dtype, 1)


def _each(source: Source, views: list[View]) -> Iterator[torch.Tensor]:
    """Read batches in turn into one buffer, as fresh memory costs more than the copy into it."""
    from spaces_core.host.buffers import ALIGNMENT
    from spaces_core.host.tensors import allocate, torch_dtype

    sizes = [_nbytes(view) + -_nbytes(view) % ALIGNMENT for view in views]
    buffer = allocate((max(*sizes, _BATCH_BYTES),), torch_dtype("uint8"))

    def place(view: View, start: int) -> torch.Tensor:
        dtype = torch_dtype(view.dtype)
        if view.dtype not in ITEMSIZE:
            return allocate(view.shape, dtype)
        return buffer[start : start + _nbytes(view)].view(dtype).view(view.shape)

    for rows in batches(ints([(size, 1) for size in sizes]), (_BATCH_BYTES, _BATCH_TENSORS)):
        starts = accumulate(sizes[rows], initial=0)
        yield from source.read(views[rows], list(map(place, views[rows], starts)))


def _by_layout(a: View | None, b: View | None) -> dict[str, Any]:
    """The start of a tensor's entry. It has a status if the values cannot be compared."""
    entry: dict[str, Any] = {
        side: info and {"shape": info.shape, "dtype": info.dtype}
        for side, info in (("a", a), ("b", b))
    }
    if a is None or b is None:
        entry["status"] = f"only in {'B' if a is None else 'A'}"
    elif a.shape != b.shape:
        entry |= {"status": "different", "summary": f"shape {list(a.shape)} and {list(b.shape)}"}
    return entry


def _pin(first: _Side, second: _Side, names: list[str], stack: ExitStack) -> list[Source]:
    """A pin for each side. Two live sides of one space get the same pin.

    A second pin could land on the next version, and wait for an update that the first holds back.
    """

    def live_run(side: _Side) -> str | None:
        catalog, views = side.catalog, map(side.views.__getitem__, names)
        if isinstance(catalog, SpaceCatalog) and catalog.is_live(views):
            return catalog.directory.roster.id
        return None

    def pin(*sides: _Side) -> Source:
        views = [side.views[name] for side in sides for name in names]
        return stack.enter_context(sides[0].source.pin(views))

    if live_run(first) is not None and live_run(first) == live_run(second):
        return [pin(first, second)] * 2
    return [pin(first), pin(second)]


def _tell(
    found: dict[str, dict[str, Any]], labels: Sequence[str], versions: Sequence[int | None]
) -> None:
    for side, label, version in zip("AB", labels, versions):
        say(printable(f"{side}: {label}" + ("" if version is None else f", version {version}")))
    rows = []
    for name, entry in found.items():
        dtypes = [side["dtype"] for side in (entry["a"], entry["b"]) if side]
        note = f" ({' and '.join(dtypes)})" if len(set(dtypes)) > 1 else ""
        if entry["status"] != "identical":
            rows.append([name, entry.get("summary", entry["status"]) + note])
    if rows:
        print_table(["name", "A - B"], rows)
    tally = Counter(entry["status"] for entry in found.values())
    summary = ", ".join(f"{number:,} {status}" for status, number in tally.most_common())
    say(Text(f"Tensors: {summary}.", "bold red" if rows else "bold green"))

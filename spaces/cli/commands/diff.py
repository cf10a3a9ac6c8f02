"""`spaces diff`: two spaces or checkpoints, tensor by tensor."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from math import prod
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from spaces.cli import checkpoints, options, selection
from spaces.cli.output import jsonable, print_json, print_table, printable, progress_bar, say
from spaces_client.directory.coverage import is_live
from spaces_client.plan.views import View
from spaces_core.arguments import local_path
from spaces_core.dtypes import ITEMSIZE, dtype_name
from spaces_core.manifest import TensorInfo

if TYPE_CHECKING:
    import torch

    from spaces.sources.base import CheckpointReader
    from spaces_client.client import Client, Pinned

_SIDE = "A space's host:port, or a checkpoint's path or URL."


@dataclass
class _Files:
    infos: dict[str, TensorInfo]
    checkpoint: CheckpointReader

    def read(self, name: str) -> torch.Tensor:
        return self.checkpoint.read_tensor(self.infos[name].name)


@dataclass
class _Space:
    infos: dict[str, TensorInfo]
    client: Client
    pinned: Pinned | None = None

    def read(self, name: str) -> torch.Tensor:
        return (self.pinned or self.client).read([View.whole(self.infos[name])]).tensors[0]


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
    with ExitStack() as stack:
        chosen = selection.Selection(prefix_a, exclude or (), skip_dead_ranks)
        first = _open(a, chosen, connection, stack)
        second = _open(b, chosen._replace(prefix=prefix_b), connection, stack)
        names = sorted(first.infos.keys() | second.infos.keys())
        found = {name: _by_layout(first.infos.get(name), second.infos.get(name)) for name in names}
        common = [name for name in names if "status" not in found[name]]
        from spaces.pulling.comparison import compare

        versions = _pin([first, second], common, stack)
        sizes = [
            prod(i.shape) * ITEMSIZE.get(i.dtype, 1) for i in map(first.infos.__getitem__, common)
        ]
        done, total = 0, sum(sizes)
        with progress_bar("Comparing") as progress:
            for name, nbytes in zip(common, sizes):
                result = compare(first.read(name), second.read(name))
                status = "identical" if result.identical else "equal" if result else "different"
                found[name] |= {"status": status, "summary": str(result), **asdict(result)}
                progress(done := done + nbytes, total)

    identical = all(entry["status"] == "identical" for entry in found.values())
    if as_json:
        print_json(jsonable({"identical": identical, "versions": versions, "tensors": found}))
    else:
        _tell(found, (a, b), versions)
    if not identical:
        raise typer.Exit(1)


def _open(
    text: str, chosen: selection.Selection, connection: options.ConnectOptions, stack: ExitStack
) -> _Files | _Space:
    if options.looks_like_address(text) and not local_path(text).exists():
        client = stack.enter_context(connection.client(text))
        catalog = connection.catalog(client.directory)
        views = chosen.of_space(client, catalog, connection.wait_seconds)
        infos = {n: TensorInfo(chosen.prefix + n, v.shape, v.dtype) for n, v in views.items()}
        return _Space(infos, client)
    checkpoint = stack.enter_context(checkpoints.opened(text))
    infos = {
        short: TensorInfo(name, stored.shape, dtype_name(stored.dtype))
        for short, name in chosen.of_names(checkpoint.tensors, text).items()
        for stored in [checkpoint.tensors[name]]
    }
    return _Files(infos, checkpoint)


def _by_layout(a: TensorInfo | None, b: TensorInfo | None) -> dict[str, Any]:
    """Has a status only if the values cannot be compared."""
    entry: dict[str, Any] = {
        side: info and {"shape": info.shape, "dtype": info.dtype}
        for side, info in (("a", a), ("b", b))
    }
    if a is None or b is None:
        entry["status"] = f"only in {'B' if a is None else 'A'}"
    elif a.shape != b.shape:
        entry |= {"status": "different", "summary": f"shape {list(a.shape)} and {list(b.shape)}"}
    return entry


def _pin(sides: Sequence[_Files | _Space], names: list[str], stack: ExitStack) -> list[int | None]:
    """Two sides in one space share a pin: a second would await an update that the first bars."""
    groups: dict[object, list[_Space]] = {}
    for side in sides:
        if isinstance(side, _Space) and names:
            directory = side.client.directory
            live = is_live(directory.holders(side.infos[name].name) for name in names)
            groups.setdefault(directory.roster.id if live else id(side), []).append(side)
    for group in groups.values():
        views = [View.whole(side.infos[name]) for side in group for name in names]
        pinned = stack.enter_context(group[0].client.pin(views))
        for side in group:
            side.pinned = pinned
    return [s.pinned.version if isinstance(s, _Space) and s.pinned else None for s in sides]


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

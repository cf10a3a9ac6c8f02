"""`spaces export`: one version of a running job, as a Hugging Face folder."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from spaces.cli import options, selection
from spaces.cli.output import count, print_json, progress_bar, say, size
from spaces_core.dtypes import ITEMSIZE, VALUE

_CONFIG = "config.json"


@options.with_connect_options
def export(
    connection: options.ConnectOptions,
    address: options.Address = None,
    target: Annotated[
        str | None, typer.Argument(metavar="DIR", help="A folder that holds no weights yet.")
    ] = None,
    prefix: Annotated[str, selection.prefix_option("the names")] = "",
    exclude: selection.Exclude = None,
    skip_dead_ranks: selection.SkipDeadRanks = False,
    as_json: options.Json = False,
) -> None:
    """Write one version of a space as Hugging Face safetensors.

    The job's next update waits until the last tensor has been read.
    """
    if target is None and address is not None and options.looks_like_address(address):
        address = None
    address, (target,) = options.take_address(address, [] if target is None else [target], "DIR")
    target = os.path.expanduser(target)
    with connection.client(address) as client:
        from spaces.adapters.values import unpack
        from spaces.checkpoint.saving import write_safetensors
        from spaces_client.tensor import RemoteTensor

        started, catalog = time.perf_counter(), connection.catalog(client.directory)
        chosen = selection.Selection(prefix, exclude or (), skip_dead_ranks)
        views = chosen.of_space(client, catalog, connection.wait_seconds)
        config, name = None, prefix + _CONFIG
        if name in catalog.names and (view := catalog.whole(name)).dtype == VALUE:
            config = unpack(client.read([view]).tensors[0], name)
        tensors = {short: RemoteTensor(client, prefix + short, v) for short, v in views.items()}
        with progress_bar("Exporting") as progress:
            version = write_safetensors(tensors, target, progress)
    folder = Path(target)
    if isinstance(config, str) and not (folder / _CONFIG).exists():
        (folder / _CONFIG).write_text(config, encoding="utf-8")

    seconds = time.perf_counter() - started
    nbytes = sum(view.numel * ITEMSIZE[view.dtype] for view in views.values())
    if as_json:
        facts = {"folder": target, "version": version, "tensors": len(views), "bytes": nbytes}
        print_json(facts | {"seconds": seconds})
        return
    say(
        f"Wrote version {version} to {target}: {count(len(views), 'tensor')}, {size(nbytes)}, in "
        f"{seconds:.2f} s."
    )
    if not (folder / _CONFIG).exists():
        say(f"For from_pretrained, add the model's {_CONFIG}.")

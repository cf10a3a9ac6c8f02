"""`spaces verify`: read checkpoints through, and check every checksum."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from spaces.cli import options
from spaces.cli.output import count, print_json, progress_bar, say, size
from spaces_core.errors import CheckpointError, IncompleteTensorError, LimitError
from spaces_core.wording import abbreviate, first_few


def verify(
    paths: Annotated[
        list[str], typer.Argument(metavar="PATH...", help="Checkpoints' folders, files or URLs.")
    ],
    as_json: options.Json = False,
) -> None:
    """Read all of a checkpoint, and check every checksum.

    The status is 1 if one is damaged, incomplete or cannot be read. No code in it runs.
    """
    found = {}
    for path in paths:
        found[path] = result = _verify(path)
        if not as_json:
            say(result["summary"])
    if as_json:
        print_json(found)
    if not all(result["ok"] for result in found.values()):
        raise typer.Exit(1)


def _verify(path: str) -> dict[str, Any]:
    try:
        with options.open_to_inspect(path) as checkpoint, progress_bar("Verifying") as progress:
            catalog = checkpoint.catalog()
            gapped = [name for name in catalog.chunks if catalog.holes(name)]
            if gapped:
                holes = [f"{name!r} {first_few(catalog.holes(name), 3)}" for name in gapped]
                listed = abbreviate(holes, "; ")
                raise IncompleteTensorError(f"{listed} was not saved in {path}, so it has a hole.")
            checked = checkpoint.verify(progress)
    except (CheckpointError, IncompleteTensorError, LimitError) as error:
        return {"ok": False, "summary": str(error)}
    tensors, nbytes = len(catalog.chunks), checkpoint.bytes_read
    verdict = "is intact" if checked else "is complete, but has no checksums for its values"
    summary = f"{path} {verdict}: {count(tensors, 'tensor')}, {size(nbytes)} read."
    return {
        "ok": True,
        "summary": summary,
        "checksums": checked,
        "tensors": tensors,
        "bytes": nbytes,
    }

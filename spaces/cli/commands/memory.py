"""`spaces memory`: list the checkpoints in this host's memory, and free those of dead jobs."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from spaces.checkpoint.memory import files
from spaces.checkpoint.memory.files import Folder
from spaces.cli import options
from spaces.cli.output import print_json, print_table, say, size, spans
from spaces_core.errors import SettingError


def memory(
    folder: Annotated[
        Path, typer.Argument(metavar="[FOLDER]", help="The `memory` folder of Checkpoints.")
    ] = files.DEFAULT,
    root: Annotated[
        str | None, typer.Option("--root", help="Only the run with this root.", show_default=False)
    ] = None,
    free: Annotated[
        bool, typer.Option("--free", help="Free what dead jobs have left. Their steps are lost.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List your checkpoints in this host's memory, or free them.

    It shows one line for each run. --free leaves the runs of running jobs alone.
    """
    if not folder.is_dir():
        raise SettingError(f"{folder} is not a folder. Pass the `memory` folder of Checkpoints.")
    wanted = None if root is None else {root.rstrip("/"), os.path.realpath(root)}
    runs = []
    for one in files.folders(folder):
        run = _describe(one)
        if run is not None and (wanted is None or run["root"] in wanted):
            # A job that has just restarted has files of its own beside those that it still needs.
            run["freed"] = one.free_dead() if free and not run["running"] else 0
            runs.append(run)
    if as_json:
        print_json(runs)
    elif not runs:
        say(f"You have no checkpoints{f' of {root}' if root else ''} in {folder}.")
    else:
        print_table(["root", "steps", "size", "last save", "job"], map(_row, runs))


def _describe(folder: Folder) -> dict[str, Any] | None:
    found = folder.files()
    if not found:
        return None
    roots = (os.fsdecode(one.label.root) for one in found if one.label is not None)
    return {
        "root": next(roots, None),
        "folder": str(folder.path),
        "steps": sorted({one.save.step for one in found if one.save is not None}),
        "bytes": sum(one.nbytes for one in found),
        "idle_seconds": max(0.0, time.time() - max(one.changed for one in found)),
        "running": any(one.is_in_use() for one in found),
    }


def _row(run: dict[str, Any]) -> list[str]:
    job = "running" if run["running"] else "dead, freed" if run["freed"] else "dead"
    minutes = run["idle_seconds"] / 60
    age = f"{minutes:.0f} min ago" if minutes < 120 else f"{minutes / 60:.0f} h ago"
    return [run["root"] or "unknown", spans(run["steps"]) or "none", size(run["bytes"]), age, job]

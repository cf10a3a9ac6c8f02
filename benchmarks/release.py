"""This tree beside the release 98d65ca. Each side runs its own benchmarks, in turns."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, Table, Timings

RELEASE = "98d65ca"

_ROOT = Path(__file__).parents[1]
_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6}
_GROWTH = "from benchmarks.growth import _Job, _measure; found = _measure(_Job('', 2, {}, 64), 1)"
_SCALE = "from benchmarks.scale import start_up; found = start_up({}).rows"


def _run(tree: Path, code: str) -> Any:
    """Gives the `found` of some code."""
    folders = (tree / name for name in ("", "core", "protos", "server", "client"))
    command = [sys.executable, "-c", f"{code}; import json; print(json.dumps(found))"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    output = subprocess.run(command, cwd=tree, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout)


def _an_eighth(rows: list[list[str]]) -> float:
    """The seconds from the manifests' bytes to that plan."""
    times = (row[1].split() for row in rows if "Plan" not in row[0] or "eighth" in row[0])
    return sum(float(number) * _UNITS[unit] for number, unit in times)


def beside_release(smoke: bool) -> Table | str:
    count, rounds = (20, 2) if smoke else (20_000, 3)
    archive = subprocess.run(["git", "-C", _ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        return f"Left out, for want of a clone whose history reaches back to {RELEASE}."
    register, save, plan = (defaultdict[str, list[float]](list) for _ in range(3))
    with tempfile.TemporaryDirectory(prefix="spaces-release-") as folder:
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        for side, tree in [("ours", _ROOT), (RELEASE, Path(folder))] * rounds:
            registering, _, _, saving, _ = _run(tree, _GROWTH.format(count))
            register[side].append(registering)
            save[side].append(saving)
            plan[side].append(_an_eighth(_run(tree, _SCALE.format(smoke))))
    lines: list[tuple[str, Timings, float]] = [
        (f"Register rows of {count:,} x 16 KiB on 2 ranks", register, 5),
        ("Save them", save, 5),
        ("Plan an eighth of every tensor in `scale`, from the manifests' bytes", plan, 15),
    ]
    return Table.of([Row.of(work, times, "ours", RELEASE, target) for work, times, target in lines])

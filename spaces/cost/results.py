"""A sweep's results as JSON or CSV, and the merging of its parts."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from spaces.cost.inputs import read_object
from spaces.cost.sweep import Row, SweepPart
from spaces_core.errors import LayoutError
from spaces_core.wording import first_few


class Results(NamedTuple):
    """A sweep, or one part of it. The fields are those of the JSON form."""

    sweep: str
    part: SweepPart
    # The number of rows in all parts together.
    total: int
    # The model, the cluster and the placement, for whoever reads the file.
    inputs: dict[str, Any]
    skipped: dict[str, str]
    rows: list[Row]

    def as_json(self) -> str:
        return json.dumps(self._asdict(), indent=2) + "\n"

    def as_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue()


def merge(paths: Sequence[Path]) -> Results:
    """Join the parts of a sweep. Their files are only read, so a failure loses none of them."""
    found: dict[int, tuple[Path, Results]] = {}
    faults = []
    for path in paths:
        try:
            results = _read(path)
        except (LayoutError, OSError) as error:
            fault = f"{path}: {error.strerror}." if isinstance(error, OSError) else str(error)
            faults.append(fault)
            continue
        other, first = next(iter(found.values()), (path, results))
        if len({(one.sweep, one.total, one.part.of) for one in (first, results)}) > 1:
            raise LayoutError(
                f"{other} and {path} are parts of different sweeps. All parts need the same "
                "model, sizes, options and number of parts."
            )
        found[results.part.number] = path, results
    if found:
        of = first.part.of
        missing = [f"{n}/{of}" for n in range(1, of + 1) if n not in found]
        if missing:
            faults.append(
                f"The sweep lacks part {first_few(missing, 16)}. Compute what is missing with "
                "--part, and merge again: the other parts are untouched."
            )
    if faults:
        raise LayoutError(" ".join(faults))
    rows: list[Row] = [{}] * first.total
    for _, results in found.values():
        rows[results.part.rows] = results.rows
    return first._replace(part=SweepPart(), rows=rows)


def _read(path: Path) -> Results:
    values = read_object(path)
    try:
        results = Results(**values)
        results = results._replace(part=SweepPart.parse("{}/{}".format(*results.part)))
        has_rows = len(results.rows) == len(range(results.total)[results.part.rows])
        whole = has_rows and all(row.keys() == results.rows[0].keys() for row in results.rows)
    except (TypeError, AttributeError, IndexError, KeyError, LayoutError):
        raise LayoutError(f"{path} is not a part that --sweep wrote.") from None
    if not whole or not results.total:
        raise LayoutError(f"{path} has lost rows or columns since --sweep wrote it.")
    return results

"""Estimates every pair of layouts for some cluster sizes, at once or in parts to be merged."""

from __future__ import annotations

import csv
import hashlib
import io
import json
import multiprocessing
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from spaces.cost.estimator import Scenario
from spaces.cost.inputs import read_object
from spaces.cost.layout import MAX_RANKS, Layout
from spaces_core.documents import check_form
from spaces_core.errors import LayoutError, SpacesError
from spaces_core.wording import first_few

Row = dict[str, Any]
Pair = tuple[Layout, Layout]

_TPS = (1, 2, 4, 8)
_TOTALS = ("bytes_moved", "bytes_between_hosts", "transfers", "seconds", "slowest_rank")


class SweepPart(NamedTuple):
    """Part `number` of `of`, counted from 1. Parts take rows in turn, which evens out the work."""

    number: int = 1
    of: int = 1

    @staticmethod
    def parse(text: str) -> SweepPart:
        match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:/|of)\s*([0-9]{1,5})\s*", text)
        if match is None or not 1 <= int(match[1]) <= int(match[2]):
            raise LayoutError(f"The part is {text!r}. Write it like 2/4, counting from 1.")
        return SweepPart(int(match[1]), int(match[2]))

    @property
    def rows(self) -> slice:
        return slice(self.number - 1, None, self.of)


def parse_sizes(text: str) -> list[int]:
    sizes = set()
    for item in re.split(r"[\s,;]+", text.strip(" \t,;")):
        size = int(item) if re.fullmatch("[0-9]{1,9}", item) else 0
        if not (size == 4 or (size % 8 == 0 and 0 < size <= MAX_RANKS)):
            raise LayoutError(
                f"The sizes {text!r} include {item!r}. A cluster size is 4, or a multiple of 8 "
                f"up to {MAX_RANKS:,}."
            )
        sizes.add(size)
    return sorted(sizes)


def factorisations(size: int) -> Iterator[Layout]:
    for pp, tp in product(range(1, size + 1), _TPS):
        if size % (pp * tp) == 0:
            yield Layout(pp, tp, size // (pp * tp))


class Sweep:
    def __init__(self, scenario: Scenario, sizes: Sequence[int]) -> None:
        self._scenario = scenario
        self.pairs: list[Pair] = []
        # The layouts that do not divide the model, and why.
        self.skipped: dict[str, str] = {}
        for size in sizes:
            misfits = {layout: scenario.model.misfit(layout) for layout in factorisations(size)}
            fitting = [layout for layout, why in misfits.items() if not why]
            self.pairs += product(fitting, fitting)
            self.skipped |= {str(layout): why for layout, why in misfits.items() if why}
        # The id is equal for parts that belong together, wherever each was computed.
        self.id = hashlib.sha256(repr((scenario, list(sizes))).encode()).hexdigest()[:16]

    def run(self, part: SweepPart, jobs: int, advance: Callable[[], object]) -> list[Row]:
        """Compute the part's rows in order, on `jobs` processes. `advance` is called after each."""
        pairs, rows = self.pairs[part.rows], []
        for row in _map(partial(_row, self._scenario), pairs, min(jobs, len(pairs))):
            rows.append(row)
            advance()
        return rows


def _map(work: Callable[[Pair], Row], pairs: list[Pair], jobs: int) -> Iterator[Row]:
    if jobs <= 1:
        yield from map(work, pairs)
        return
    # Ctrl-C reaches every process of the group, and only the parent should handle it.
    deafen = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), deafen) as pool:
        yield from pool.map(work, pairs)


def _row(scenario: Scenario, pair: Pair) -> Row:
    estimate = scenario.price(*pair)
    row: Row = {"ranks": pair[0].size}
    for side, layout in zip(("from", "to"), pair):
        row |= {f"{side}_{factor}": value for factor, value in asdict(layout).items()}
    row |= {total: getattr(estimate, total) for total in _TOTALS}
    return row | {f"broadcast_{total}": getattr(estimate.broadcast, total) for total in _TOTALS}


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
        except (SpacesError, OSError) as error:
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


def _are_numbers(row: Row) -> bool:
    titles_are_words = all(title.isascii() and title.isidentifier() for title in row)
    return titles_are_words and all(isinstance(cell, (int, float)) for cell in row.values())


def _read(path: Path) -> Results:
    values = read_object(path)
    try:
        results = Results(**values)
        check_form(results, (str, (int, int), int, dict, dict, [dict]), str(path))
        # A CSV file has no way to escape text, so only numbers and plain titles may reach one.
        if not all(_are_numbers(row) for row in results.rows):
            raise TypeError
        results = results._replace(part=SweepPart.parse("{}/{}".format(*results.part)))
        has_rows = len(results.rows) == len(range(results.total)[results.part.rows])
        whole = has_rows and all(row.keys() == results.rows[0].keys() for row in results.rows)
    except (TypeError, OverflowError, SpacesError):
        raise LayoutError(f"{path} is not a part that --sweep wrote.") from None
    if not whole or not results.total:
        raise LayoutError(f"{path} has lost rows or columns since --sweep wrote it.")
    return results

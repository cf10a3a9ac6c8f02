"""Estimates every pair of layouts for some cluster sizes, all at once or in parts."""

from __future__ import annotations

import hashlib
import multiprocessing
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from spaces.cost.estimator import Scenario
from spaces.cost.layout import MAX_RANKS, Layout
from spaces_core.errors import LayoutError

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

"""Runs contenders side by side, in an order that is shuffled for every round."""

from __future__ import annotations

import ctypes
import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

# For each contender, its seconds in each round.
Timings = dict[str, list[float]]
Contenders = dict[str, Callable[[], object]]
State = dict[str, torch.Tensor]


class Ratio(NamedTuple):
    """A contender's speed over its baseline's, taken round by round. Higher is better."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(timings: Timings, contender: str, baseline: str) -> Ratio:
        ratios = [theirs / ours for ours, theirs in zip(timings[contender], timings[baseline])]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return Ratio(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f} to {self.high:.2f})"


class Row(NamedTuple):
    """One line of the results."""

    work: str
    ours: str
    baseline: str
    ratio: Ratio
    target: float | None = None

    @staticmethod
    def of(
        work: str,
        timings: Timings,
        contender: str,
        baseline: str,
        target: float | None = None,
        nbytes: int = 0,
    ) -> Row:
        """With `nbytes`, the two sides are shown as speeds rather than as times."""

        def figure(name: str) -> str:
            seconds = statistics.median(timings[name])
            return f"{nbytes / seconds / 1e9:.2f} GB/s" if nbytes else duration(seconds)

        ratio = Ratio.of(timings, contender, baseline)
        return Row(work, figure(contender), f"{baseline}: {figure(baseline)}", ratio, target)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()

    @staticmethod
    def of(rows: Sequence[Row]) -> Table:
        header = ["Work", "Tensor spaces", "Baseline", "Speed ratio (quartiles)"]
        aimed = any(row.target is not None for row in rows)
        table = Table(header + ["Target"] * aimed, [])
        for work, ours, baseline, ratio, target in rows:
            verdict = ""
            if target is not None:
                verdict = f"{target:g}x, {'met' if ratio.median >= target else '**missed**'}"
            table.rows.append([work, ours, baseline, str(ratio)] + [verdict] * aimed)
        return table

    def __str__(self) -> str:
        head, *body = (f"| {' | '.join(cells)} |" for cells in (self.header, *self.rows))
        notes = ["", *self.notes] if self.notes else []
        return "\n".join([head, "|---" * len(self.header) + "|", *body, *notes])


def duration(seconds: float) -> str:
    scale, unit = next(
        s for s in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * s[0] >= 1 or s[0] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def forget_freed_memory() -> None:
    """A job that restarts has no freed pages to reuse, so each new tensor costs its page faults."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def resident_mib(field: str) -> float:
    """This process's VmRSS, or its peak, VmHWM."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def reset_peak_mib() -> float:
    """Make VmHWM count from now. Gives where it starts."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident_mib("VmRSS")


def extra_mib(work: Callable[[], object]) -> float:
    """How far this rank's memory peaks above where it stood, while all ranks do their work."""
    dist.barrier()
    before = reset_peak_mib()
    dist.barrier()
    work()
    dist.barrier()
    return resident_mib("VmHWM") - before


def slowest(ranks: Sequence[Timings]) -> Timings:
    """Work that all ranks share takes as long as the slowest of them, in each round."""
    return {name: list(map(max, zip(*(own[name] for own in ranks)))) for name in ranks[0]}


def _shared_seed() -> int:
    seed = [random.SystemRandom().getrandbits(32)]
    dist.broadcast_object_list(seed)
    return seed[0]


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    reset: Callable[[str], object] = lambda _: None,
    check: Callable[[str], object] = lambda _: None,
) -> Timings:
    """Time each contender on this rank. All ranks call this, with the same names.

    `reset` runs before each turn and `check` after it, outside the clock. A first round warms up.
    """
    order, shuffler = list(contenders), random.Random(_shared_seed())
    timings: Timings = {name: [] for name in order}
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            reset(name)
            dist.barrier()
            started = time.perf_counter()
            contenders[name]()
            timings[name].append(time.perf_counter() - started)
            dist.barrier()
            check(name)
    return {name: seconds[1:] for name, seconds in timings.items()}


def race_reads(
    reader: Contenders,
    owner: Contenders,
    rounds: int,
    expected: State,
    targets: State,
    prepare: Callable[[str], object] = lambda _: None,
    prepare_owner: Callable[[str], object] = lambda _: None,
) -> Timings:
    """Rank 0 fills the targets, which are checked after every turn. Rank 1 may have a part."""
    if dist.get_rank() == 1:
        return race({name: owner.get(name, lambda: None) for name in reader}, rounds, prepare_owner)
    outs = dict(targets)

    def reset(name: str) -> None:
        targets.update(outs)
        for out in outs.values():
            out.zero_()
        prepare(name)

    def check(name: str) -> None:
        if not all(torch.equal(targets[key], expected[key]) for key in expected):
            raise RuntimeError(f"{name} delivered other bytes")

    return race(reader, rounds, reset, check)

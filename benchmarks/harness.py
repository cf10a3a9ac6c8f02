"""Runs contenders side by side, in an order that is shuffled for every round."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch.distributed as dist

# For each contender, its seconds in each round.
Timings = dict[str, list[float]]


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


def race(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    reset: Callable[[str], object] = lambda _: None,
    check: Callable[[str], object] = lambda _: None,
) -> Timings:
    """Time each contender on this rank. All ranks call this, with the same names.

    `reset` runs before each turn and `check` after it, outside the clock. A first round warms up.
    """
    order, shuffler = list(contenders), random.Random(0)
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

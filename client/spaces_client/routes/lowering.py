"""Turns a task's copies into steps, each of which is one system call or one job for a device.

Every route gets its steps from `lower`, and says only which kinds of step it has and how much each
may hold. A step is also the unit of progress: between two, a read can be cancelled and its pins are
renewed. How copies are divided into steps depends on no address, so the steps outlast an attempt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_core.device.copying import JOB_BYTES
from spaces_core.geometry.arrays import Ints
from spaces_core.host.iovec import StepCache

Step = TypeVar("Step", covariant=True)
Value = TypeVar("Value")

STEP_BYTES = 32 << 20
STEPS_KEPT = 16


@dataclass(frozen=True)
class Limit(Generic[Step]):
    """One kind of step: how it is made, how much it may hold, and which copies it takes."""

    make: Callable[[Copies], Step]
    # The most bytes in a step, followed by the most of anything else that `cost` counts.
    budget: tuple[int, ...]
    cost: Callable[[CopyPattern], tuple[int, ...]] = lambda pattern: (pattern.nbytes,)
    takes: Callable[[CopyPattern], bool] = lambda _: True
    # Whether all the destinations of a step must be on one device.
    one_device: bool = False


def torch_limits(make: Callable[[Copies], Step]) -> list[Limit[Step]]:
    """The limits of steps in which torch copies between views."""
    on_host = Limit(make, (STEP_BYTES,), takes=lambda pattern: pattern.device < 0)
    return [on_host, Limit(make, (JOB_BYTES,), one_device=True)]


def lower(
    copies: Copies, limits: Sequence[Limit[Step]], *, in_order: bool = False, kept: int = STEPS_KEPT
) -> StepCache[tuple[Step, int]]:
    """Give the steps that make the copies, each with the number of bytes that it delivers.

    A copy goes into the first kind of step that takes it. Copies of one kind are brought together,
    unless their bytes arrive `in_order`. The steps are made as they are first used, and are kept
    for the next attempt if they have no more vectors than `kept` full steps.
    """
    return StepCache(partial(_steps, copies, limits, in_order), kept)


def _steps(
    copies: Copies, limits: Sequence[Limit[Step]], in_order: bool
) -> Iterator[tuple[tuple[Step, int], int]]:
    def kind_of(pattern: CopyPattern) -> tuple[int, int]:
        for index, limit in enumerate(limits):
            if limit.takes(pattern):
                return index, pattern.device if limit.one_device else -1
        raise AssertionError("A route's last kind of step must take every copy.")

    for (index, _), group in copies.grouped(kind_of, in_order=in_order):
        for part in _within(group, limits[index]):
            vectors = int(part.each(lambda pattern: pattern.most_runs).sum())
            yield (limits[index].make(part), part.nbytes), vectors


def _within(copies: Copies, limit: Limit[object]) -> Iterator[Copies]:
    return copies.steps(limit.cost, limit.budget)


class IdentityCache(Generic[Value]):
    """A value that follows from an attempt's addresses or records, kept for the last few arrays."""

    def __init__(self, derive: Callable[[Ints], Value], kept: int = 1) -> None:
        self._derive, self._kept = derive, kept
        self._known: list[tuple[Ints, Value]] = []

    def of(self, numbers: Ints) -> Value:
        for known, value in self._known:
            if known is numbers:
                return value
        value = self._derive(numbers)
        self._known = [(numbers, value), *self._known][: self._kept]
        return value

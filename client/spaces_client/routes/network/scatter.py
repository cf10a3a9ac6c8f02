"""Spreads packed bytes, as the owner sends them, over the destinations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from spaces_client.plan.copies import Copies
from spaces_client.routes.base import STEP_BYTES, STEPS_KEPT, IdentityCache, ReadAttempt
from spaces_client.routes.staged import UnpackBatch, staged_bytes
from spaces_core.device.staging import STAGING_BYTES
from spaces_core.host.iovec import MAX_VECTORS, MIN_RUN, Ranges, StepCache, Vectors

# Writes the next bytes into the vectors that it is given.
Fill = Callable[[Vectors], None]


class Receiver(NamedTuple):
    """Takes the bytes of one answer."""

    receive: Callable[[Fill], None]
    # Told of the bytes as they come, and of 0 while none do.
    moved: Callable[[int], object]
    # Whether they are those of live pieces.
    live: bool


def wire_dtype(copies: Copies) -> str:
    """What the holder is to convert a task's pieces to, if anything."""
    return next((p.narrowed for p in copies.patterns if p.exact), "")


def _steps(copies: Copies) -> Iterator[IdentityCache[Vectors] | UnpackBatch]:
    for vectored, some in copies.split(lambda p: p.raw and p.target_runs.reach(MIN_RUN)):
        yield from (_vectored if vectored else _staged)(some)


def _vectored(copies: Copies) -> Iterator[IdentityCache[Vectors]]:
    limits = STEP_BYTES, MAX_VECTORS
    for some in copies.steps(lambda p: (p.nbytes, p.target_runs.number), limits):
        ranges = Ranges.of([pattern.target_runs for pattern in some.patterns], some.which)
        yield IdentityCache(ranges.of_items(some.dest_indices).at)


def _staged(copies: Copies) -> Iterator[UnpackBatch]:
    limits = STAGING_BYTES, MAX_VECTORS
    for some in copies.steps(lambda p: (staged_bytes(p.nbytes), 1), limits):
        yield UnpackBatch(some, [pattern.source.packed() for pattern in some.patterns])


class Scatter:
    def __init__(self, copies: Copies) -> None:
        self._steps = StepCache(partial(_steps, copies), STEPS_KEPT)

    def receive(self, attempt: ReadAttempt, fill: Fill) -> None:
        for step in self._steps:
            if isinstance(step, IdentityCache):
                fill(step.of(attempt.addresses))
            else:
                step.receive(fill, attempt)

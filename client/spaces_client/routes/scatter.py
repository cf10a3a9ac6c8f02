"""Spreads packed bytes, as the owner sends them, over the destinations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from spaces_client.plan.moves import ByteCopy
from spaces_client.routes.base import STEP_BYTES, STEPS_KEPT, ReadAttempt, TargetList, TargetVectors
from spaces_client.routes.staged import UnpackBatch
from spaces_core.system.iovec import MIN_RUN, Program, Vectors, vectored_blocks
from spaces_core.system.staging import stageable_blocks


def _steps(copies: Sequence[ByteCopy]) -> Iterator[TargetVectors | UnpackBatch]:
    for vectored, some in groupby(copies, lambda c: c.raw and c.target.has_runs_of(MIN_RUN)):
        yield from (_vectored if vectored else _staged)(some)


def _vectored(copies: Iterable[ByteCopy]) -> Iterator[TargetVectors]:
    pending = TargetList()
    for copy in copies:
        for box in vectored_blocks((copy.target,), STEP_BYTES):
            runs = copy.target.block(box).runs()
            if not pending.has_room(runs, STEP_BYTES):
                yield pending.finish()
                pending = TargetList()
            pending.add_to(copy.slot, runs)
    yield pending.finish()


def _staged(copies: Iterable[ByteCopy]) -> Iterator[UnpackBatch]:
    batch = UnpackBatch()
    for copy in copies:
        for block in map(copy.block, stageable_blocks(copy.source.packed())):
            if not batch.has_room(block.source.nbytes):
                yield batch
                batch = UnpackBatch()
            batch.add(block, block.source.packed())
    yield batch


class Scatter:
    def __init__(self, copies: Sequence[ByteCopy]) -> None:
        self._steps = Program(lambda: _steps(copies), STEPS_KEPT)

    def receive(self, fill: Callable[[Vectors], None], attempt: ReadAttempt) -> None:
        """`fill` writes the next bytes into the vectors that it is given."""
        for step in self._steps:
            if isinstance(step, TargetVectors):
                fill(step.resolve(attempt))
            else:
                fill(step.vectors())
                step.unpack(attempt.tensors)

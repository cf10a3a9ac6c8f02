"""Spreads packed bytes, as the owner sends them, over the destinations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from spaces_client.plan.moves import ByteCopy
from spaces_client.routes.base import STEP_BYTES, STEPS_KEPT, ReadAttempt, TargetList, TargetVectors
from spaces_client.routes.staged import UnpackBatch
from spaces_core.system.iovec import MIN_RUN, Program, Vectors, vectored_blocks
from spaces_core.system.staging import stageable_blocks


def _steps(moves: Sequence[ByteCopy]) -> Iterator[TargetVectors | UnpackBatch]:
    for vectored, some in groupby(moves, lambda m: m.raw and m.target.has_runs_of(MIN_RUN)):
        yield from (_vectored if vectored else _staged)(some)


def _vectored(moves: Iterable[ByteCopy]) -> Iterator[TargetVectors]:
    pending = TargetList()
    for move in moves:
        for box in vectored_blocks((move.target,), STEP_BYTES):
            runs = move.target.block(box).runs()
            if not pending.has_room(runs, STEP_BYTES):
                yield pending.finish()
                pending = TargetList()
            pending.add_to(move.slot, runs)
    yield pending.finish()


def _staged(moves: Iterable[ByteCopy]) -> Iterator[UnpackBatch]:
    batch = UnpackBatch()
    for move in moves:
        for block in map(move.block, stageable_blocks(move.source.packed())):
            if not batch.has_room(block.source.nbytes):
                yield batch
                batch = UnpackBatch()
            batch.add(block, block.source.packed())
    yield batch


class Scatter:
    def __init__(self, moves: Sequence[ByteCopy]) -> None:
        self._steps = Program(lambda: _steps(moves), STEPS_KEPT)

    def receive(self, fill: Callable[[Vectors], None], attempt: ReadAttempt) -> None:
        """`fill` writes the next bytes into the vectors that it is given."""
        for step in self._steps:
            if isinstance(step, TargetVectors):
                fill(step.resolve(attempt))
            else:
                fill(step.vectors())
                step.unpack(attempt.tensors)

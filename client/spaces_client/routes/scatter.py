"""Spreads packed bytes, as the owner sends them, over the destinations."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from spaces_client import targets
from spaces_client.moves import Move
from spaces_client.routes.base import STEP_BYTES, STEPS_KEPT, Run, TargetList, TargetVectors
from spaces_protos.staging import stageable_blocks
from spaces_protos.vectors import MIN_RUN, Program, Vectors, vectored_blocks


def _steps(moves: Sequence[Move]) -> Iterator[TargetVectors | Move]:
    pending = TargetList()
    for move in moves:
        if move.raw and move.target.has_runs_of(MIN_RUN):
            for box in vectored_blocks((move.target,), STEP_BYTES):
                runs = move.target.block(box).runs()
                if not pending.has_room(runs, STEP_BYTES):
                    yield pending.finish()
                    pending = TargetList()
                pending.add_to(move.slot, runs)
            continue
        if pending.nbytes:
            yield pending.finish()
            pending = TargetList()
        yield from map(move.block, stageable_blocks(move.source.packed()))
    if pending.nbytes:
        yield pending.finish()


class Scatter:
    def __init__(self, moves: Sequence[Move]) -> None:
        self._steps = Program(lambda: _steps(moves), STEPS_KEPT)

    def receive(self, fill: Callable[[Vectors], None], run: Run) -> None:
        """`fill` writes the next bytes into the vectors that it is given."""
        for step in self._steps:
            if isinstance(step, TargetVectors):
                fill(step.resolve(run))
            else:
                fill(Vectors.one(targets.staging.address, step.source.nbytes))
                targets.unpack(step, step.source.packed(), step.target, run.tensors[step.slot])

"""How time and memory grow with the number of tensors, their size and the number of ranks.

Every rank holds rows of every tensor. Rank 0 pulls them all, and then the ranks save them.
"""

from __future__ import annotations

import gc
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import spaces
from benchmarks.harness import State, Table, Timings, duration, extra_mib, slowest

_COLUMNS, _CHECKED_ROWS = 64, 1024
_STEPS = ("Register", "First pull", "Warm pull", "Save")


class _Job(NamedTuple):
    label: str
    ranks: int
    count: int
    rows: int


def _rank(job: _Job, rounds: int, folder: Path) -> tuple[Timings, float]:
    warnings.simplefilter("ignore")
    rank, shape, rows = dist.get_rank(), (job.rows, _COLUMNS), job.rows // job.ranks
    place = (rank * rows, 0), (rows, _COLUMNS)

    def values(index: int, start: int, count: int) -> torch.Tensor:
        first = index + start * _COLUMNS
        return torch.arange(first, first + count * _COLUMNS, dtype=torch.int32).view(count, -1)

    shards = {f"w{index}": values(index, rank * rows, rows) for index in range(job.count)}
    targets = {name: torch.zeros(shape, dtype=torch.int32) for name in shards if rank == 0}
    timings: Timings = {step: [] for step in _STEPS}

    def timed(step: str, work: Callable[[], object]) -> None:
        # Otherwise a step pays at random for a full collection that earlier steps have brought on.
        gc.collect()
        dist.barrier()
        started = time.perf_counter()
        work()
        timings[step].append(time.perf_counter() - started)
        dist.barrier()

    def register(space: spaces.Spaces) -> None:
        for name, shard in shards.items():
            space.register_shard(name, shape, *place, shard)

    def check_and_clear(found: State) -> None:
        for index, target in enumerate(found.values()):
            for start, part in zip(range(0, job.rows, _CHECKED_ROWS), target.split(_CHECKED_ROWS)):
                if not torch.equal(part, values(index, start, len(part))):
                    raise RuntimeError("a pull or a save gave other bytes")
            target.zero_()

    def one_round(space: spaces.Spaces) -> None:
        timed("Register", partial(register, space))
        for step in ("First pull", "Warm pull"):
            timed(step, partial(space.pull, targets) if targets else int)
            check_and_clear(targets)
        views = {name: space.get_tensor(name) for name in shards}
        timed("Save", partial(spaces.save, views, folder, space))

    peaks = []
    for _ in range(rounds):
        with spaces.Spaces() as space:
            # What any first use loads is no part of the growth.
            spaces.save({"nothing": torch.zeros(1)}, folder, space)
            peaks.append(extra_mib(partial(one_round, space)))
    if targets:
        dcp.load(targets, checkpoint_id=folder, no_dist=True)
        check_and_clear(targets)
    # Later rounds find the first one's memory free.
    return timings, peaks[0]


def _measure(job: _Job, rounds: int) -> list[float]:
    with tempfile.TemporaryDirectory(prefix="spaces-growth-") as folder:
        timings, peaks = zip(*spaces.dist_run(_rank, job.ranks, (job, rounds, Path(folder))))
    return [*map(statistics.median, slowest(timings).values()), max(peaks)]


def growth(smoke: bool) -> Table:
    count, rows, rounds = (20, 1 << 10, 1) if smoke else (2000, 1 << 20, 3)
    many = _Job(f"{count:,} x 16 KiB on 2 ranks", 2, count, 64)
    one = _Job(f"One tensor of {rows / 4096:g} MiB on 2 ranks", 2, 1, rows)
    families = [
        [
            many,
            many._replace(label="10x the tensors", count=10 * count),
            many._replace(label="10x the bytes", rows=640),
            many._replace(label="8 ranks, so 4x the pieces", ranks=8),
        ],
        [one, one._replace(label="10x the bytes", rows=10 * rows)],
    ]
    table = Table(["Job", *_STEPS, "Most extra memory in a rank"], [])
    for jobs in [families[0][:2]] if smoke else families:
        found = [_measure(job, rounds) for job in jobs]
        for job, figures in zip(jobs, found):
            cells = [*map(duration, figures[:-1]), f"{figures[-1]:.0f} MiB"]
            if job is not jobs[0]:
                factors = (now / (base or now or 1) for now, base in zip(figures, found[0]))
                cells = [f"{cell} ({factor:.1f}x)" for cell, factor in zip(cells, factors)]
            table.rows.append([job.label, *cells])
    return table

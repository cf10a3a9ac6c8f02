"""What the save benchmarks share: a model of Linear layers, and a race with a clean folder."""

from __future__ import annotations

import gc
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from benchmarks.harness import Contenders, Timings, race


def layer(width: int, index: int) -> nn.Module:
    """The same on every rank. Random rows plus random columns are quick to make at any size."""
    torch.manual_seed(index)
    made = nn.Linear(width, width, device="meta")
    made.weight = nn.Parameter(torch.rand(width, 1) + torch.rand(width))
    made.bias = nn.Parameter(torch.rand(width))
    return made


def model(width: int, layers: int) -> nn.Module:
    return nn.Sequential(*(layer(width, index) for index in range(layers)))


def holds_the_model(path: Path, width: int, layers: int) -> bool:
    """Loads it with stock DCP, one layer at a time."""
    for index in range(layers):
        expected = layer(width, index).state_dict(prefix=f"{index}.")
        loaded = {key: torch.empty_like(tensor) for key, tensor in expected.items()}
        dcp.load(loaded, checkpoint_id=path, no_dist=True)
        if not all(torch.equal(loaded[key], tensor) for key, tensor in expected.items()):
            return False
    return True


def race_saves(
    contenders: Contenders,
    rounds: int,
    path: Path,
    is_right: Callable[[], bool],
    unchecked: Collection[str] = (),
    start: Callable[[], object] = lambda: None,
    finish: Callable[[str], object] = lambda _: None,
) -> Timings:
    """Each turn finds `path` empty. `start` and `finish` surround it, outside the clock.

    Rank 0 asks `is_right` about each contender's last checkpoint.
    """
    turns: Counter[str] = Counter()

    def reset(_: str) -> None:
        # A full collection would otherwise fall on whoever follows the one that left the garbage.
        gc.collect()
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            # The deletion reaches the disk now, and not inside the next contender's fsync.
            descriptor = os.open(path.parent, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        dist.barrier()
        start()

    def check(name: str) -> None:
        finish(name)
        turns[name] += 1
        due = dist.get_rank() == 0 and turns[name] > rounds and name not in unchecked
        if due and not is_right():
            raise RuntimeError(f"{name} saved other bytes")

    return race(contenders, rounds, reset, check)

"""Saves of Linear layers under FSDP1 and FSDP2, beside stock DCP and a raw write with fsync."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard

import spaces
from benchmarks.harness import Row, Timings, race, slowest

# Each row's work, contender and baseline, and the ratio that it is meant to reach.
ROWS: list[tuple[str, str, str, float]] = [
    ("FSDP1 state dict and save", "fsdp1", "sharded state dict and DCP", 3.0),
    ("FSDP1 state dict and save", "fsdp1", "raw write and fsync", 0.7),
    ("FSDP2 save, `in_place`", "in_place", "DCP", 1.0),
    ("FSDP2 save, `majority`", "majority", "DCP", 0.85),
    ("Time that `save_async` blocks", "async", "`dcp.async_save`", 2.0),
]


def _model(width: int, layers: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def _rank(width: int, layers: int, rounds: int, folder: Path) -> Timings:
    warnings.simplefilter("ignore")
    rank, size, path = dist.get_rank(), dist.get_world_size(), folder / "checkpoint"
    expected = _model(width, layers).state_dict()
    first = FullyShardedDataParallel(_model(width, layers), device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(first, StateDictType.SHARDED_STATE_DICT)
    second, mesh = _model(width, layers), init_device_mesh("cpu", (size,))
    for module in (*second.children(), second):
        fully_shard(module, mesh=mesh)
    share = next(first.parameters()).detach()
    # Stock's background save needs a group of its own, or it would collide with the barriers.
    background = dist.new_group(backend="gloo")
    pending: list[Future[Any]] = []

    def raw_write() -> None:
        with (path / f"raw-{rank}").open("wb") as file:
            file.write(share.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def stock_async() -> Any:
        return dcp.async_save(second.state_dict(), checkpoint_id=path, process_group=background)

    contenders: dict[str, Callable[[], object]] = {
        "raw write and fsync": raw_write,
        "sharded state dict and DCP": lambda: dcp.save(first.state_dict(), checkpoint_id=path),
        "fsdp1": partial(spaces.save, first, path),
        "DCP": lambda: dcp.save(second.state_dict(), checkpoint_id=path),
        "in_place": partial(spaces.save, second, path, policy="in_place"),
        "majority": partial(spaces.save, second, path),
        "`dcp.async_save`": lambda: pending.append(stock_async()),
        "async": lambda: pending.append(spaces.save_async(second, path, policy="in_place")),
    }
    checked = {"raw write and fsync"}

    def reset(_: str) -> None:
        dist.barrier()
        if rank == 0:
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            # The deletion reaches the disk now, and not inside the next contender's fsync.
            descriptor = os.open(folder, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def check(name: str) -> None:
        while pending:
            pending.pop().result()
        if rank == 0 and name not in checked:
            checked.add(name)
            loaded = {key: torch.empty_like(tensor) for key, tensor in expected.items()}
            dcp.load(loaded, checkpoint_id=path, no_dist=True)
            if not all(torch.equal(loaded[key], tensor) for key, tensor in expected.items()):
                raise RuntimeError(f"{name} saved other bytes")

    return race(contenders, rounds, reset, check)


def saves(smoke: bool) -> list[Row]:
    """The files go to the temporary folder, so TMPDIR chooses the disk."""
    width, layers, rounds = (64, 2, 2) if smoke else (3000, 20, 4)
    with tempfile.TemporaryDirectory(prefix="spaces-save-") as scratch:
        timings = slowest(spaces.dist_run(_rank, 2, (width, layers, rounds, Path(scratch))))
    return [Row.of(work, timings, *rest) for work, *rest in ROWS]

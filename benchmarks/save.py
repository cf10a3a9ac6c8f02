"""Saves of Linear layers under FSDP1 and FSDP2, beside stock DCP and a raw write with fsync."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard

import spaces
from benchmarks.checkpoints import holds_the_model, model, race_saves
from benchmarks.harness import Contenders, Row, Timings, slowest

_RAW = "raw write and fsync"
IN_PROCESS = "`dcp.async_save` in a process, with a reused stager"
# Each row's work, contender and baseline, and the ratio that it is meant to reach.
_ROWS: list[tuple[str, str, str, float | None]] = [
    ("FSDP1 state dict and save", "fsdp1", "sharded state dict and DCP", 3.0),
    ("FSDP1 state dict and save", "fsdp1", _RAW, 0.7),
    ("FSDP2 save, `in_place`", "in_place", "DCP", 1.0),
    ("FSDP2 save, `majority`", "majority", "DCP", 0.85),
    ("Time that `save_async` blocks, `in_place`", "async", "`dcp.async_save`", 2.0),
    ("Time that `save_async` blocks, `in_place`", "async", IN_PROCESS, 1.0),
]


def _fsdp1(plain: nn.Module, path: Path) -> Contenders:
    flat = FullyShardedDataParallel(plain, device_id=torch.device("cpu"))
    FullyShardedDataParallel.set_state_dict_type(flat, StateDictType.SHARDED_STATE_DICT)
    share = next(flat.parameters()).detach()

    def raw_write() -> None:
        with (path / f"raw-{dist.get_rank()}").open("wb") as file:
            file.write(share.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    return {
        _RAW: raw_write,
        "sharded state dict and DCP": lambda: dcp.save(flat.state_dict(), checkpoint_id=path),
        "fsdp1": partial(spaces.save, flat, path),
    }


def stock_async(sharded: nn.Module, path: Path, **options: Any) -> Callable[[], Any]:
    """A function that starts a save, and gives its future."""
    # Stock's background save needs a group of its own, or it would collide with the barriers.
    options["process_group"] = dist.new_group(backend="gloo")
    return lambda: dcp.async_save(sharded.state_dict(), checkpoint_id=path, **options)


def stock_in_process(sharded: nn.Module, path: Path) -> Callable[[], Any]:
    """Stock at its fastest. The state is copied when the function returns its future."""
    staging = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=True,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    start = stock_async(
        sharded,
        path,
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        async_stager=DefaultStager(staging),
        planner=dcp.DefaultSavePlanner(enable_plan_caching=True),
    )
    # The first save starts stock's process, which logs each step to the stderr that it has
    # inherited. Its errors still come back through the future.
    with _stderr_discarded():
        start().result()
    return start


def _fsdp2(sharded: nn.Module, path: Path, pending: list[Future[Any]], smoke: bool) -> Contenders:
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in (*sharded.children(), sharded):
        fully_shard(module, mesh=mesh)
    in_background = {
        "`dcp.async_save`": stock_async(sharded, path),
        "async": partial(spaces.save_async, sharded, path, policy="in_place"),
    }
    # Its processes take longer to import torch than all the rest of a smoke run takes.
    if not smoke:
        in_background[IN_PROCESS] = stock_in_process(sharded, path)

    def begin(name: str) -> None:
        pending.append(in_background[name]())

    return {
        "DCP": lambda: dcp.save(sharded.state_dict(), checkpoint_id=path),
        "in_place": partial(spaces.save, sharded, path, policy="in_place"),
        "majority": partial(spaces.save, sharded, path),
        **{name: partial(begin, name) for name in in_background},
    }


@contextmanager
def _stderr_discarded() -> Iterator[None]:
    with open(os.dup(2), "wb") as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def _rank(width: int, layers: int, rounds: int, path: Path, smoke: bool) -> Timings:
    warnings.simplefilter("ignore")
    pending: list[Future[Any]] = []
    contenders = _fsdp2(model(width, layers), path, pending, smoke)
    contenders |= _fsdp1(model(width, layers), path)

    def finish(_: str = "") -> None:
        while pending:
            pending.pop().result()

    is_right = partial(holds_the_model, path, width, layers)
    return race_saves(contenders, rounds, path, is_right, [_RAW], finish=finish)


def saves(smoke: bool) -> list[Row]:
    """The files go to the temporary folder, so TMPDIR chooses the disk."""
    width, layers, rounds = (64, 2, 2) if smoke else (3000, 20, 5)
    with tempfile.TemporaryDirectory(prefix="spaces-save-") as scratch:
        arguments = width, layers, rounds, Path(scratch, "checkpoint"), smoke
        timings = slowest(spaces.dist_run(_rank, 2, arguments))
    rows = [row for row in _ROWS if row[2] in timings]
    return [Row.of(work, timings, ours, *rest) for work, ours, *rest in rows]

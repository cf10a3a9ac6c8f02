"""Saves whose time is not that of their bytes: first ones, small ones, and those of a long run."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import spaces
from benchmarks.checkpoints import holds_the_model, model, race_saves
from benchmarks.harness import Row, Timings, race, slowest
from benchmarks.save import IN_PROCESS, stock_async, stock_in_process
from spaces.storage.files import sync_folder
from spaces_core.host.tensors import allocate

_OURS, _TORCH_SAVE = "ours", "`torch.save` with an fsync"
_REPLACE = "`torch.save` into a new folder, renamed and synced"
_LATER, _NEW_PAGES = "later ones", "a bare copy into new huge pages"
_STOCK_FIRST = "the first `dcp.async_save`"
_SHORT_RUN = "a new run"


def _sharded(width: int, layers: int) -> nn.Module:
    made, mesh = model(width, layers), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in (*made.children(), made):
        fully_shard(module, mesh=mesh)
    return made


def _blocks(start: Callable[[], Any]) -> float:
    dist.barrier()
    started = time.perf_counter()
    future = start()
    seconds = time.perf_counter() - started
    if future is not None:
        future.result()
    return seconds


def _first(width: int, layers: int, path: Path) -> Timings:
    warnings.simplefilter("ignore")
    made = _sharded(width, layers)
    shards, copies = [param.to_local().detach() for param in made.parameters()], []  # type: ignore[attr-defined]

    def copy() -> None:
        copies.extend(allocate(shard.shape, shard.dtype).copy_(shard) for shard in shards)

    def ours() -> Any:
        return spaces.save_async(made, path / _OURS, policy="in_place")

    # Each keeps its memory, since pages that have just been freed are quicker to get again.
    found = {_OURS: [_blocks(ours)], _NEW_PAGES: [_blocks(copy)]}
    found[_LATER] = [median(_blocks(ours) for _ in range(3))]
    found[_STOCK_FIRST] = [_blocks(stock_async(made, path / "stock"))]
    if dist.get_rank() == 0 and not holds_the_model(path / _OURS, width, layers):
        raise RuntimeError("save_async saved other bytes")
    return found


def _first_overlapped(width: int, layers: int, path: Path) -> Timings:
    """A job that begins with a restore, as in the guide. AdamW's moments triple each layer."""
    state = _trained(_sharded(width, layers // 3))
    checkpoints, steps = spaces.Checkpoints(path, keep=1), count()
    checkpoints.restore(state)

    def ours() -> Any:
        return checkpoints.save_async(state, next(steps), overlap=True)

    return {_OURS: [_blocks(ours)], _LATER: [median(_blocks(ours) for _ in range(3))]}


def _in_new_jobs(rank: Callable[..., Timings], smoke: bool) -> Timings:
    timings: Timings = {}
    for _ in range(2 if smoke else 3):
        with tempfile.TemporaryDirectory(prefix="spaces-first-") as scratch:
            ranks = spaces.dist_run(rank, 2, (64 if smoke else 3000, 9, Path(scratch)))
        for name, seconds in slowest(ranks).items():
            timings.setdefault(name, []).extend(seconds)
    return timings


def first_saves(smoke: bool) -> list[Row]:
    """FSDP2 on two ranks, of 160 MB each. The first call includes the imports that it needs."""
    plain, overlapped = _in_new_jobs(_first, smoke), _in_new_jobs(_first_overlapped, smoke)
    work = "Time that the first `save_async` blocks"
    return [
        Row.of(work, plain, _OURS, _LATER, 0.33),
        Row.of(work, plain, _OURS, _NEW_PAGES),
        Row.of(work, plain, _OURS, _STOCK_FIRST),
        Row.of("The same after a `restore`, with `overlap=True`", overlapped, _OURS, _LATER, 0.33),
    ]


def _trained(made: nn.Module) -> dict[str, Any]:
    optimizer = torch.optim.AdamW(made.parameters())
    for param in made.parameters():
        param.grad = param.detach().clone()
    optimizer.step()
    return {"model": made, "optim": optimizer}


def _small(state: dict[str, Any], path: Path, rounds: int) -> Timings:
    def torch_save(file: Path) -> None:
        with file.open("wb") as opened:
            torch.save({key: one.state_dict() for key, one in state.items()}, opened)
            opened.flush()
            os.fsync(opened.fileno())

    def replace() -> None:
        """What it takes for a step's folder to be whole or absent after a loss of power."""
        (path / "step").mkdir()
        sync_folder(path)
        torch_save(path / "step" / "pending")
        (path / "step" / "pending").rename(path / "step" / "state.pt")
        sync_folder(path / "step")

    def is_right() -> bool:
        with spaces.open_checkpoint(path / "step") as saved:
            wanted = state["model"].state_dict(prefix="model.").items()
            return all(torch.equal(saved.get_tensor(k).local_copy(), one) for k, one in wanted)

    contenders = {
        _OURS: partial(spaces.save, state, path / "step"),
        _TORCH_SAVE: partial(torch_save, path / "state.pt"),
        _REPLACE: replace,
    }
    return race_saves(contenders, rounds, path, is_right, [_TORCH_SAVE, _REPLACE])


def _long_run(state: dict[str, Any], path: Path, steps: int, rounds: int) -> Timings:
    runs = {name: spaces.Checkpoints(path / name, keep=None) for name in (_OURS, _SHORT_RUN)}
    runs[_OURS].save({"step": 0}, 0)
    for step in range(1, steps):
        shutil.copytree(path / _OURS / "step-0", path / _OURS / f"step-{step}")
    sync_folder(path / _OURS)
    following = count(steps)

    def save(name: str) -> None:
        runs[name].save(state, next(following))

    return race({name: partial(save, name) for name in runs}, rounds)


def _alone(path: Path, steps: int, rounds: int) -> list[Row]:
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    states = {
        "a transformer of 0.8 M weights": _trained(nn.TransformerEncoder(layer, 4)),
        "50 layers of 4,000 weights": _trained(model(64, 50)),
        "4 layers of 66,000 weights": _trained(model(256, 4)),
    }
    rows = []
    for what, state in states.items():
        timings, work = _small(state, path / "small", rounds), f"Save {what}, with AdamW"
        rows.append(Row.of(work, timings, _OURS, _TORCH_SAVE, 0.8))
    rows.append(Row.of(work, timings, _OURS, _REPLACE))
    timings = _long_run(state, path, steps, rounds)
    return [
        *rows,
        Row.of(f"The same, in a run of {steps:,} steps", timings, _OURS, _SHORT_RUN, 0.8),
    ]


def _many(layers: int, path: Path, rounds: int, smoke: bool) -> Timings:
    warnings.simplefilter("ignore")
    made, pending = _sharded(64, layers), list[Future[Any]]()
    starts = {
        _OURS: partial(spaces.save_async, made, path, policy="in_place"),
        # Its processes take longer to import torch than all the rest of a smoke run takes.
        IN_PROCESS: (stock_async if smoke else stock_in_process)(made, path),
    }

    def begin(name: str) -> None:
        pending.append(starts[name]())

    def is_right() -> bool:
        return holds_the_model(path, 64, 2)

    contenders = {name: partial(begin, name) for name in starts}
    return race_saves(contenders, rounds, path, is_right, finish=lambda _: pending.pop().result())


def small_saves(smoke: bool) -> list[Row]:
    """The files go to the temporary folder, so TMPDIR chooses the disk."""
    steps, layers, rounds = (10, 2, 2) if smoke else (1000, 500, 9)
    with tempfile.TemporaryDirectory(prefix="spaces-small-") as scratch:
        (rows,) = spaces.dist_run(_alone, 1, (Path(scratch), steps, rounds))
        many = slowest(spaces.dist_run(_many, 2, (layers, Path(scratch, "many"), rounds, smoke)))
    work = f"Time that `save_async` blocks, {2 * layers:,} small tensors under FSDP2"
    return [*rows, Row.of(work, many, _OURS, IN_PROCESS, 1)]

"""Saving and resuming a DeepSpeed engine, beside its own save_checkpoint and load_checkpoint.

It needs DeepSpeed on the path, where `make bench-deepspeed` puts it.
"""

from __future__ import annotations

import logging
import os
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import spaces
from benchmarks import checkpoints
from benchmarks.harness import Row, Timings, forget_freed_memory, race, slowest

_SAVE, _LOAD = "`save_checkpoint`", "`load_checkpoint`"


def _engine(stage: int, width: int, layers: int) -> Any:
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    import deepspeed

    # DeepSpeed would compile an all-reduce through shared memory, which neither side uses here.
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None
    deepspeed.logger.setLevel(logging.ERROR)
    model = checkpoints.model(width, layers)
    # Without this, the loss overflows, DeepSpeed skips the step, and there are no moments to save.
    for param in model.parameters():
        param.detach().div_(width)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1 << 22},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.randn(1, width).bfloat16()).float().square().mean())
    engine.step()
    if not engine.basic_optimizer.state:
        raise RuntimeError("The optimizer has not stepped.")
    return engine


def _sums(engine: Any) -> list[float]:
    state = engine.basic_optimizer.state
    tensors = [one for master in state for one in (master, *state[master].values())]
    tensors += (getattr(param, "ds_tensor", param) for param in engine.module.parameters())
    return sorted(tensor.detach().double().sum().item() for tensor in tensors)


def _race(stage: int, width: int, layers: int, rounds: int, root: Path) -> list[Timings]:
    engine, steps = _engine(stage, width, layers), count()
    ours, theirs, expected = spaces.Checkpoints(root / "ours", keep=1), root / "own", _sums(engine)

    def clear(name: str) -> None:
        if name == _SAVE and dist.get_rank() == 0:
            shutil.rmtree(theirs, ignore_errors=True)

    saves = {
        "ours": lambda: ours.save_async(engine, next(steps)),
        _SAVE: lambda: engine.save_checkpoint(theirs),
    }
    blocked = race(saves, rounds, clear, lambda _: ours.wait())

    def forget(_: str) -> None:
        """A job that restarts has no moments yet, and other weights."""
        for tensor in (*engine.basic_optimizer.state, *engine.module.parameters()):
            getattr(tensor, "ds_tensor", tensor).detach().zero_()
        engine.basic_optimizer.state.clear()
        forget_freed_memory()

    def check(name: str) -> None:
        if _sums(engine) != expected:
            raise RuntimeError(f"{name} restored other values")

    loads = {"ours": lambda: ours.restore(engine), _LOAD: lambda: engine.load_checkpoint(theirs)}
    return [blocked, race(loads, rounds, forget, check)]


def saves_and_resumes(smoke: bool) -> list[Row]:
    """Both sides read from the page cache. Only ours syncs its files and checks their CRCs."""
    rows = []
    for width, layers in [(16, 2)] if smoke else [(2048, 12), (256, 150)]:
        for stage in (2, 3):
            with tempfile.TemporaryDirectory(prefix="spaces-deepspeed-") as scratch:
                arguments = stage, width, layers, 2 if smoke else 5, Path(scratch)
                blocked, resumed = map(slowest, zip(*spaces.dist_run(_race, 2, arguments)))
            size = f"{layers * width * (width + 1) / 1e6:.0f} M weights in {2 * layers} tensors"
            work = f"ZeRO-{stage} on 2 ranks, {size}"
            rows.append(Row.of(f"{work}: a save blocks", blocked, "ours", _SAVE, target=5))
            rows.append(Row.of(f"{work}: resume", resumed, "ours", _LOAD, target=2))
    return rows

"""Saves and resumes under torchtitan's Trainer, beside torchtitan's own checkpoint manager.

It needs torchtitan on the path, and takes the stand-ins for a GPU from the tests.
"""

from __future__ import annotations

import itertools
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import spaces
from benchmarks.harness import Row, Timings, forget_freed_memory, race, slowest

# Its third mode, with pinned memory, needs a GPU.
_STOCK = 'torchtitan, `async_mode="async"`'
_OURS, _COPYING = "async_with_pinned_mem", "async"


def _measure(folder: Path, model: dict[str, int], rounds: int) -> tuple[list[Timings], int]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    from tests.frameworks.torchtitan import jobs

    if dist.get_rank() == 0:
        jobs.write_assets(folder / "assets")
    dist.barrier()
    options = {"model": model, "steps": 1000, "interval": 1, "keep_latest_k": 2}
    make = partial(jobs.make_trainer, folder / "assets", **options)
    trainers = {
        name: make(folder / mode / str(name == _STOCK), stock=name == _STOCK, async_mode=mode)
        for name, mode in {_STOCK: "async", _OURS: _OURS, _COPYING: _COPYING}.items()
    }
    batches = {name: one.batch_generator(one.dataloader) for name, one in trainers.items()}

    def step(name: str) -> None:
        trainers[name].step += 1
        trainers[name].train_step(batches[name])

    def save(name: str) -> None:
        trainers[name].checkpointer.save(trainers[name].step)

    def save_and_step(name: str) -> None:
        save(name)
        step(name)

    def finish(name: str) -> None:
        trainers[name].checkpointer.maybe_wait_for_saving()

    for trainer in trainers.values():
        trainer.metrics_processor.should_log = lambda _: False
    timings = [
        race({name: partial(work, name) for name in trainers}, rounds, step, finish)
        for work in (save, save_and_step)
    ]
    expected = {}
    for name in (_STOCK, _OURS):
        save(name)
        finish(name)
        expected[name] = _tensors(trainers[name])
    nbytes = sum(tensor.nbytes for tensor in expected[_OURS])

    def restart(name: str) -> None:
        """A new job has no optimizer state yet."""
        for optimizer in trainers[name].optimizers:
            optimizer.zero_grad()
            optimizer.state.clear()
        for param in trainers[name].model_parts[0].parameters():
            param.detach().zero_()
        forget_freed_memory()

    def check(name: str) -> None:
        pairs = itertools.zip_longest(_tensors(trainers[name]), expected[name])
        if not all(torch.equal(*pair) for pair in pairs):
            raise RuntimeError(f"{name} resumed with other values")

    loads = {name: trainers[name].checkpointer.load for name in expected}
    timings.append(race(loads, rounds, restart, check))
    for trainer in trainers.values():
        trainer.close()
    return timings, nbytes


def _tensors(trainer: Any) -> list[torch.Tensor]:
    """Copies of this rank's shards of the parameters and their moments."""
    (optimizer,) = trainer.optimizers
    return [
        tensor.detach().to_local().clone()
        for param in trainer.model_parts[0].parameters()
        for tensor in (param, *(optimizer.state[param][key] for key in ("exp_avg", "exp_avg_sq")))
    ]


def checkpoints(smoke: bool) -> list[Row]:
    """A Llama 3 under FSDP2 on 2 ranks. Each save has finished before the next turn begins."""
    model = {} if smoke else {"dim": 768, "layers": 6, "heads": 12, "kv_heads": 4}
    with tempfile.TemporaryDirectory(prefix="spaces-torchtitan-") as scratch:
        results = spaces.dist_run(_measure, 2, (Path(scratch), model, 2 if smoke else 5))
    blocked, stepped, resumed = map(slowest, zip(*(timings for timings, _ in results)))
    size = f"{sum(nbytes for _, nbytes in results) / 2**20:.0f} MiB"
    return [
        Row.of(f"torchtitan is blocked by a save, {size}", blocked, _OURS, _STOCK, 5),
        Row.of("The same, without the overlap", blocked, _COPYING, _STOCK),
        Row.of("A save and the next training step", stepped, _OURS, _STOCK),
        Row.of("A resume, from the page cache", resumed, _OURS, _STOCK, 2),
    ]

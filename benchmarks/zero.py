"""Saving a ZeroRedundancyOptimizer, beside the way that torch documents."""

from __future__ import annotations

import os
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import spaces
from benchmarks import checkpoints
from benchmarks.harness import Row, Timings, slowest

_STOCK = "`consolidate_state_dict` and `torch.save`"


def _saves(width: int, layers: int, rounds: int, path: Path) -> Timings:
    model = checkpoints.model(width, layers)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    for param in model.parameters():
        param.grad = param.detach()
    optimizer.step()
    optimizer.zero_grad()

    def stock() -> None:
        optimizer.consolidate_state_dict()
        if dist.get_rank() == 0:
            with open(path / "state.pt", "wb") as file:
                torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())

    def is_right() -> bool:
        with spaces.open_checkpoint(path) as saved:
            own = optimizer.optim.state
            return all(
                torch.equal(saved.get_tensor(f"optim.state.{name}.{key}").local_copy(), tensor)
                for name, param in model.named_parameters()
                for key, tensor in own.get(param, {}).items()
            )

    ours = partial(spaces.save, {"model": model, "optim": optimizer}, path)
    return checkpoints.race_saves({"ours": ours, _STOCK: stock}, rounds, path, is_right, [_STOCK])


def saves(smoke: bool) -> list[Row]:
    """Both sides sync their files."""
    rows = []
    for width, layers in [(16, 2)] if smoke else [(1024, 8), (64, 250)]:
        with tempfile.TemporaryDirectory(prefix="spaces-zero-") as scratch:
            arguments = width, layers, 2 if smoke else 5, Path(scratch, "checkpoint")
            timings = slowest(spaces.dist_run(_saves, 2, arguments))
        mib = 3 * 4 * layers * width * (width + 1) / 2**20
        work = f"ZeRO save by 2 ranks, {mib:.0f} MiB, {2 * layers} parameters"
        rows.append(Row.of(work, timings, "ours", _STOCK))
    return rows

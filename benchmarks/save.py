"""Saves of Linear layers under FSDP1 and FSDP2, beside stock DCP and a raw write with fsync.

python -m benchmarks.save [--width 3000] [--layers 20] [--ranks 2] [--rounds 5] [--folder DIR]
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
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
from benchmarks.harness import Ratio, Timings, race

# Each row's work, contender and baseline, and the ratio that it is meant to reach.
ROWS = [
    ("FSDP1 state dict and save", "fsdp1", "fsdp1 stock", 3.0),
    ("FSDP1 state dict and save", "fsdp1", "raw write", 0.7),
    ("FSDP2 save, `in_place`", "in_place", "fsdp2 stock", 1.0),
    ("FSDP2 save, `majority`", "majority", "fsdp2 stock", 0.85),
    ("Time that `save_async` blocks", "async", "async stock", 2.0),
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
        "raw write": raw_write,
        "fsdp1 stock": lambda: dcp.save(first.state_dict(), checkpoint_id=path),
        "fsdp1": partial(spaces.save, first, path),
        "fsdp2 stock": lambda: dcp.save(second.state_dict(), checkpoint_id=path),
        "in_place": partial(spaces.save, second, path, policy="in_place"),
        "majority": partial(spaces.save, second, path),
        "async stock": lambda: pending.append(stock_async()),
        "async": lambda: pending.append(spaces.save_async(second, path, policy="in_place")),
    }
    checked = {"raw write"}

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


def measure(width: int, layers: int, ranks: int, rounds: int, folder: str | None) -> Timings:
    """Each contender's seconds in each round, on its slowest rank."""
    with tempfile.TemporaryDirectory(prefix="spaces-save-", dir=folder) as scratch:
        by_rank = spaces.dist_run(_rank, ranks, (width, layers, rounds, Path(scratch)))
    return {name: list(map(max, zip(*(own[name] for own in by_rank)))) for name in by_rank[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time saves beside stock DCP.")
    parser.add_argument("--width", type=int, default=3000, help="of each square layer")
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="2 or more")
    parser.add_argument("--folder", help="on the disk to be measured; by default the temporary one")
    timings = measure(**vars(parser.parse_args()))

    def seconds(name: str) -> str:
        return f"{statistics.median(timings[name]):.3f} s"

    print("| Work | Time | Baseline | Ratio (quartiles) | Target |")
    print("|---|---|---|---|---|")
    for work, contender, baseline, target in ROWS:
        print(
            f"| {work} | {seconds(contender)} | {baseline}, {seconds(baseline)} "
            f"| {Ratio.of(timings, contender, baseline)} | {target:g}x |"
        )


if __name__ == "__main__":
    main()

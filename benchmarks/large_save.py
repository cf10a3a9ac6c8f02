"""FSDP1 on 8 ranks, with each layer a unit: its state dict and its save, beside stock's."""

from __future__ import annotations

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

import spaces
from benchmarks.checkpoints import holds_the_model, layer, race_saves
from benchmarks.harness import Ratio, Table, Timings, duration, slowest
from benchmarks.hosts import Host, network

_STOCK = "Sharded state dict and DCP"
_WIDEST = 10_000


def _widest_that_fits(ranks: int, layers: int) -> int:
    """Stock needs the model twice, three whole layers on each rank, and the processes."""
    free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    per_element, fixed = 4 * (2 * layers + 3 * ranks), ranks * (256 << 20)
    fitting = (w for w in range(_WIDEST, 0, -1000) if w * w * per_element + fixed < free)
    return next(fitting, 1000)


def _move_to(host: Host, store: Path) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    host.enter()
    rendezvous = dist.FileStore(str(store), size)
    dist.init_process_group("gloo", store=rendezvous, rank=rank, world_size=size)


def _rank(
    width: int, layers: int, rounds: int, path: Path, hosts: Sequence[Host]
) -> tuple[Timings, Timings, dict[str, int]]:
    """Gives the whole times, the state dicts' part of them, and the bytes that came in."""
    warnings.simplefilter("ignore")
    host = hosts[dist.get_rank()] if hosts else None
    if host is not None:
        _move_to(host, path.with_name("store"))
    wrap = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    model = wrap(nn.Sequential(*(wrap(layer(width, index)) for index in range(layers))))
    FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
    gathering: Timings = {}
    received: dict[str, int] = {}
    before: list[int] = []

    def turn(name: str, state_dict: Callable[[], Any], save: Callable[[Any], object]) -> None:
        started = time.perf_counter()
        state = state_dict()
        gathering.setdefault(name, []).append(time.perf_counter() - started)
        save(state)

    with spaces.Spaces() as space:
        views = partial(spaces.fsdp_remote_tensor_state_dict, model, space)
        ways = {_STOCK: (model.state_dict, partial(dcp.save, checkpoint_id=path))}
        for policy in ("majority", "in_place"):
            ways[f"`{policy}`"] = views, partial(spaces.save, path=path, policy=policy)

        def count() -> int:
            return 0 if host is None else host.received_bytes()

        def finish(name: str) -> None:
            received[name] = count() - before.pop()
            dist.barrier()
            # So that every turn pays for its registrations.
            for key in space.names():
                space.unregister(key)

        contenders = {name: partial(turn, name, *way) for name, way in ways.items()}
        is_right = partial(holds_the_model, path, width, layers)
        whole = race_saves(
            contenders, rounds, path, is_right, (), lambda: before.append(count()), finish
        )
    return whole, {name: seconds[1:] for name, seconds in gathering.items()}, received


def _run(ranks: int, smoke: bool, hosts: Sequence[Host] = ()) -> Table:
    width, layers, rounds = (64, 2, 2) if smoke else (_widest_that_fits(ranks, 20), 20, 2)
    with tempfile.TemporaryDirectory(prefix="spaces-save-") as scratch:
        arguments = width, layers, rounds, Path(scratch, "checkpoint"), hosts
        wholes, gatherings, received = zip(*spaces.dist_run(_rank, ranks, arguments))
    whole, gathering = slowest(wholes), slowest(gatherings)
    work = f"{layers} x Linear({width}, {width}), {4e-9 * layers * width * (width + 1):.1f} GB"
    columns = [work, "State dict", "Save", "Both", "Speed ratio"]
    table = Table(columns + ["Crossed the network"] * bool(hosts), [])
    for name in sorted(whole, key=lambda name: (name != _STOCK, name)):
        first, both = statistics.median(gathering[name]), statistics.median(whole[name])
        ratio = "" if name == _STOCK else f"{Ratio.of(whole, name, _STOCK).median:.1f}x"
        crossed = [f"{sum(rank[name] for rank in received) / 1e6:,.1f} MB"] if hosts else []
        table.rows.append([name, *map(duration, (first, both - first, both)), ratio, *crossed])
    return table


def on_one_host(smoke: bool) -> Table:
    return _run(2 if smoke else 8, smoke)


def on_many_hosts(smoke: bool) -> Table:
    with network(2 if smoke else 8) as hosts:
        return _run(len(hosts), smoke, hosts)

"""The ranks of `memory.py`. No checkpoint library is imported before a contender asks for it."""

from __future__ import annotations

import importlib
import json
import os
import random
import signal
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

OURS, OVERLAPPED, DLROVER = "ours", "overlapped", "DLRover"
DCP, FLOOR = "`dcp.async_save` in a process", "a bare copy and CRC-32"
# Starts the save of a step, and gives a function that waits for the rest of it.
Saver = Callable[[int], Callable[[], object]]


class Setup(NamedTuple):
    width: int
    layers: int
    # A folder on the disk, and one on a tmpfs.
    scratch: Path
    memory: Path


def _join(rank: int, size: int, store: Path) -> None:
    warnings.simplefilter("ignore")
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def _model(setup: Setup, dim: int = 0) -> nn.Module:
    """Linear layers under FSDP2, whose weights are sharded along `dim`."""
    layers = (nn.Linear(setup.width, setup.width, device="meta") for _ in range(setup.layers))
    model, mesh = nn.Sequential(*layers), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    for module in (*model, model):
        fully_shard(module, mesh=mesh, shard_placement_fn=lambda p: Shard(min(dim, p.ndim - 1)))
    return model.to_empty(device="cpu")


def _shards(model: nn.Module, step: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each shard of this rank, with the values that it has at a step."""
    pairs = []
    for index, param in enumerate(model.parameters()):
        assert isinstance(param, DTensor) and isinstance(param.placements[0], Shard)
        line = torch.arange(len(param), dtype=torch.float32) + 100 * step + index
        values = line if param.ndim == 1 else line[:, None] * 2 + line
        own = values.chunk(dist.get_world_size(), param.placements[0].dim)[dist.get_rank()]
        pairs.append((param.to_local().detach(), own))
    return pairs


def _local(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.to_local() for name, tensor in model.state_dict().items()}


def _flash(setup: Setup) -> Any:
    """DLRover takes each rank's shards as they are, so it cannot restore another layout."""
    module = importlib.import_module("dlrover.trainer.torch.flash_checkpoint.ddp")
    return module.DdpCheckpointer(str(setup.scratch / DLROVER), 2, 2)


def _saver(name: str, model: nn.Module, setup: Setup) -> Saver:
    if name == DLROVER:
        flash = _flash(setup)
        kinds = importlib.import_module("dlrover.trainer.torch.flash_checkpoint.ddp").StorageType

        def to_flash(step: int) -> Callable[[], object]:
            flash.save_checkpoint(step, _local(model), storage_type=kinds.MEMORY)
            return lambda: None

        return to_flash
    if name == DCP:
        from benchmarks.save import stock_in_process

        start = stock_in_process(model, setup.scratch / "dcp")
        return lambda _: start().result
    if name == FLOOR:
        from zlib_ng.zlib_ng import crc32

        pairs = [(own.clone().share_memory_(), own) for own in _local(model).values()]

        def copy(_: int) -> Callable[[], object]:
            copies = [target.copy_(own) for target, own in pairs]
            return lambda: [crc32(one.numpy().data) for one in copies]

        return copy
    import spaces

    checkpoints = spaces.Checkpoints(setup.scratch / name, memory=setup.memory)
    save = partial(checkpoints.save_async, model, persist=False, overlap=name == OVERLAPPED)
    return lambda step: save(step).result


def save_and_die(rank: int, out: Path, setup: Setup, names: list[str], rounds: int) -> None:
    """Report how long each save blocks and takes. The first two rounds fill the buffers."""
    _join(rank, 2, out / "store")
    model = _model(setup)
    savers = {name: _saver(name, model, setup) for name in names}
    timings: dict[str, list[float]] = {}
    for step in range(1, rounds + 3):
        for shard, values in _shards(model, step):
            shard.copy_(values)
        for name in random.Random(f"{out}{step}").sample(names, len(names)):
            dist.barrier()
            started = time.perf_counter()
            finish = savers[name](step)
            blocked = time.perf_counter() - started
            finish()
            timings.setdefault(f"{name} blocks", []).append(blocked)
            timings.setdefault(name, []).append(time.perf_counter() - started)
    (out / str(rank)).write_text(json.dumps({name: own[2:] for name, own in timings.items()}))
    dist.barrier()
    # The rank leads a group of its own, which also has DCP's process.
    os.killpg(0, signal.SIGKILL)


def restore(rank: int, out: Path, setup: Setup, name: str, size: int, dim: int, step: int) -> None:
    """The clock starts once the process has its model, and covers the library's import."""
    _join(rank, size, out / "store")
    model = _model(setup, dim)
    for shard in _local(model).values():
        shard.fill_(-1)
    dist.barrier()
    started = time.perf_counter()
    if name == DLROVER:
        importlib.import_module("dlrover.trainer.torch.flash_checkpoint.ddp")
        imported = time.perf_counter()
        # The loaded tensors are valid only while the checkpointer lives.
        flash = _flash(setup)
        saved = flash.load_checkpoint()
        for key, shard in _local(model).items():
            shard.copy_(saved[key])
    else:
        from spaces import Checkpoints
        from spaces_core.threads.collector import import_without_collector

        if size > 1:
            # The call would import this itself, as only several ranks need gRPC.
            import_without_collector("spaces.checkpoint.save.group_queue")
        imported = time.perf_counter()
        Checkpoints(setup.scratch / OURS, memory=setup.memory).restore(model)
    ended = time.perf_counter()
    dist.barrier()
    if not all(torch.equal(*pair) for pair in _shards(model, step)):
        raise RuntimeError(f"{name} restored other bytes")
    timings = {"all": [ended - started], "imported": [ended - imported]}
    (out / str(rank)).write_text(json.dumps(timings))
    dist.barrier()
    os.killpg(0, signal.SIGKILL)


def run(rank: int, environment: dict[str, str], work: Callable[..., None], *rest: object) -> None:
    os.setsid()
    os.environ.update(environment)
    work(rank, *rest)


def agent(rank: int, environment: dict[str, str], pipe: Any) -> None:
    """What dlrover-run does beside the ranks: it holds their memory, and outlives them."""
    os.environ.update(environment, LOCAL_WORLD_SIZE="2")
    module = importlib.import_module("dlrover.python.elastic_agent.torch.ckpt_saver")
    module.AsyncCheckpointSaver.start_async_saving_ckpt()
    pipe.send(None)
    with suppress(EOFError):
        pipe.recv()
    if saver := module.AsyncCheckpointSaver.get_ckpt_saver():
        saver.close()
    os._exit(0)

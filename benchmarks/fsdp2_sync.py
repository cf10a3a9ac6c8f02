"""The most common weight sync: an FSDP2 trainer fills a whole model in another process."""

from __future__ import annotations

import tempfile

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from benchmarks.checkpoints import model
from benchmarks.harness import Contenders, Row, Timings, race, slowest
from spaces import Spaces, connect, dist_run

# The trainer has the first ranks, and the reader is the one after them.
_TRAINERS = _READER = 2
_SHARDS, _GATHERED = "each shard sent over gloo", "`full_tensor()` and a send over gloo"


def _trainer(sharded: nn.Module, group: dist.ProcessGroup, path: str, rounds: int) -> Timings:
    rank, mesh = dist.get_rank(), DeviceMesh.from_group(group, "cpu")
    for module in (*sharded.children(), sharded):
        fully_shard(module, mesh=mesh)
    state = sharded.state_dict()

    def send_shards() -> None:
        sends = [dist.isend(tensor.to_local(), _READER) for tensor in state.values()]
        for send in sends:
            send.wait()

    def send_gathered() -> None:
        for tensor in state.values():
            whole = tensor.full_tensor()
            if rank == 0:
                dist.send(whole, _READER)

    with Spaces(store=dist.FileStore(path), rank=rank, world_size=_TRAINERS) as space:
        space.register_module(sharded)
        dist.broadcast_object_list([space.address, space.token])
        return race({"pull": lambda: None, _SHARDS: send_shards, _GATHERED: send_gathered}, rounds)


def _reader(whole: nn.Module, rounds: int) -> Timings:
    target = whole.state_dict()
    expected = {name: tensor.clone() for name, tensor in target.items()}

    def receive_shards() -> None:
        receives = [
            dist.irecv(rows, rank)
            for tensor in target.values()
            for rank, rows in enumerate(tensor.chunk(_TRAINERS))
        ]
        for receive in receives:
            receive.wait()

    def receive_gathered() -> None:
        for tensor in target.values():
            dist.recv(tensor, 0)

    def reset(_: str) -> None:
        torch._foreach_zero_(list(target.values()))

    def check(name: str) -> None:
        if not all(torch.equal(target[key], expected[key]) for key in target):
            raise RuntimeError(f"{name} delivered other bytes")

    dist.broadcast_object_list(access := ["", ""])
    with connect(*access) as reader:
        contenders: Contenders = {
            "pull": lambda: reader.pull(whole),
            _SHARDS: receive_shards,
            _GATHERED: receive_gathered,
        }
        return race(contenders, rounds, reset, check)


def _rank(width: int, layers: int, rounds: int, path: str) -> Timings:
    trainers = dist.new_group(range(_TRAINERS))
    if dist.get_rank() == _READER:
        return _reader(model(width, layers), rounds)
    return _trainer(model(width, layers), trainers, path, rounds)


def from_fsdp2(smoke: bool) -> list[Row]:
    width, layers, rounds = (64, 2, 2) if smoke else (3000, 20, 7)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = width, layers, rounds, f"{scratch}/store"
        timings = slowest(dist_run(_rank, _TRAINERS + 1, arguments))
    work = "Pull from FSDP2 on 2 ranks, same host"
    return [Row.of(work, timings, "pull", _SHARDS, 2.0), Row.of(work, timings, "pull", _GATHERED)]

"""The main job, small enough for a laptop: sync, save and load an FSDP model through a space."""

from __future__ import annotations

import os
import re
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from spaces.checkpoint.dcp_planner import RemoteTensorPlanner
from spaces.job.spawn import dist_run
from spaces.pulling.report import PullReport
from spaces.reader import connect
from spaces.space import Spaces, fsdp_remote_tensor_state_dict
from spaces_core.host.tensors import same_bits

# The ranks that train. One more process stands for an inference server, outside their space.
WORLD_SIZE = 3
_WORDS, _WIDTH, _BLOCKS = 8192, 512, 2
_TIMEOUT = 300.0


class Row(NamedTuple):
    """What happened to one tensor."""

    name: str
    shape: list[int]
    shares: dict[int, float]
    writer: int
    identical: bool


class Report(NamedTuple):
    parameters: int
    units: int
    loss: float
    rows: list[Row]
    saved_bytes: int
    save_seconds: float
    # For each rank, the bytes that its save read over each route.
    save_bytes_by_route: list[dict[str, int]]
    pull: PullReport
    device: str


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(_WIDTH)
        self.up = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.down = nn.Linear(3 * _WIDTH, _WIDTH)

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.down(self.up(self.norm(x)).relu())


class _Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(_WORDS, _WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
        self.head = nn.Linear(_WIDTH, _WORDS, bias=False)
        self.embed.weight = self.head.weight

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.head(self.blocks(self.embed(tokens)))


def _pick_device() -> torch.device:
    """Ranks may share a GPU, as their process group is gloo's."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = dist.get_rank() % torch.cuda.device_count()
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _train_one_step(
    device: torch.device, trainers: dist.ProcessGroup
) -> tuple[FullyShardedDataParallel, float]:
    torch.manual_seed(0)
    model = FullyShardedDataParallel(
        _Model(),
        trainers,
        auto_wrap_policy=partial(
            lambda_auto_wrap_policy, lambda_fn=lambda module: isinstance(module, _Block)
        ),
        device_id=device,
    )
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(_WORDS, (33,)).to(device)
    loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model, loss.item()


def _process(folder: str) -> dict[str, Any]:
    # Only the demo's own processes have its token, so CUDA IPC exposes nothing to anyone else.
    os.environ.setdefault("SPACES_CUDA_IPC", "1")
    device, trainers = _pick_device(), dist.new_group(range(WORLD_SIZE))
    if dist.get_rank() < WORLD_SIZE:
        return _train(folder, device, trainers)
    return _serve(folder, device)


def _train(folder: str, device: torch.device, trainers: dist.ProcessGroup) -> dict[str, Any]:
    model, loss = _train_one_step(device, trainers)
    with Spaces(name="demo", group=trainers) as space:
        views = fsdp_remote_tensor_state_dict(model, space)
        dist.barrier(trainers)
        started = time.perf_counter()
        dcp.save(views, checkpoint_id=folder, planner=RemoteTensorPlanner(), process_group=trainers)
        result: dict[str, Any] = {
            "seconds": time.perf_counter() - started,
            "routes": {route: sum(by_rank.values()) for route, by_rank in space.stats().items()},
        }
        space.snapshot(model, "served.", device=device)
        # FSDP's own all-gather is the reference: it shares no code with the space.
        gathered = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        if space.rank == 0:
            result |= {
                "shares": {name: view.localities() for name, view in views.items()},
                "units": len(FullyShardedDataParallel.fsdp_modules(model)),
                "loss": loss,
                "gathered": gathered,
            }
        dist.broadcast_object_list([space.address, space.token], src=0)
        # The server pulls meanwhile.
        dist.barrier()
    return result


def _serve(folder: str, device: torch.device) -> dict[str, Any]:
    pulled, loaded = _Model().to(device), _Model().to(device)
    access = ["", ""]
    dist.broadcast_object_list(access, src=0)
    with connect(access[0], access[1]) as reader:
        # The first pull maps the memory. The second shows what each later one costs.
        reader.pull(pulled, "served.")
        report = reader.pull(pulled, "served.")
    dist.barrier()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is .* single process")
        dcp.load(loaded.state_dict(), checkpoint_id=folder, no_dist=True)
    return {
        "pull": report,
        "pulled": pulled.cpu().state_dict(),
        "loaded": loaded.cpu().state_dict(),
        "device": device.type,
    }


def _writers(folder: Path) -> dict[str, int]:
    """The rank that wrote each key. A data file's name starts with its writer's rank."""
    places = dcp.FileSystemReader(folder).read_metadata().storage_data
    return {
        index.fqn: int(re.findall(r"\d+", place.relative_path)[0])
        for index, place in places.items()
    }


def run(folder: Path) -> Report:
    """Train and save on three ranks. A fourth process pulls the model, and loads the files."""
    *ranks, server = dist_run(_process, WORLD_SIZE + 1, args=(str(folder),), timeout=_TIMEOUT)
    first, loaded = ranks[0], server["loaded"]
    writers = _writers(folder)
    rows = [
        Row(
            name,
            list(tensor.shape),
            first["shares"][name],
            writers[name],
            all(same_bits(tensor, found[name]) for found in (first["gathered"], server["pulled"])),
        )
        for name, tensor in loaded.items()
    ]
    return Report(
        sum(parameter.numel() for parameter in _Model().parameters()),
        first["units"],
        first["loss"],
        rows,
        sum(tensor.nbytes for tensor in loaded.values()),
        max(rank["seconds"] for rank in ranks),
        [rank["routes"] for rank in ranks],
        server["pull"],
        server["device"],
    )

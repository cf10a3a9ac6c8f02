"""Work inside a job: changing a layout, and a training step while nobody reads."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from benchmarks.harness import Row, Timings, race, slowest
from spaces import Spaces, dist_run

_STOCK = "`redistribute` on gloo"


def _reshard(count: int, size: int, rounds: int) -> Timings:
    mesh, rank = dist.init_device_mesh("cpu", (2,)), dist.get_rank()
    whole = torch.arange(size * size, dtype=torch.int32).view(size, size)

    def shards(dim: int) -> dict[str, DTensor]:
        part = whole.chunk(2, dim)[rank].contiguous()
        return {str(i): DTensor.from_local(part + i, mesh, [Shard(dim)]) for i in range(count)}

    rows, kept = shards(0), shards(1)
    columns = dict(kept)

    def redistribute() -> None:
        columns.update({name: t.redistribute(mesh, [Shard(1)]) for name, t in rows.items()})

    def pull_into_new_tensors() -> None:
        columns.update({name: torch.empty_like(tensor) for name, tensor in kept.items()})
        space.pull(columns)

    def reset(name: str) -> None:
        columns.update(kept)
        for tensor in kept.values():
            tensor.to_local().zero_()

    def check(name: str) -> None:
        part = whole.chunk(2, 1)[rank]
        if not all(torch.equal(t.to_local(), part + int(i)) for i, t in columns.items()):
            raise RuntimeError(f"{name} delivered other bytes")

    with Spaces() as space:
        space.register_state_dict(rows)
        contenders = {"pull": lambda: space.pull(columns), "new": pull_into_new_tensors}
        return race(contenders | {_STOCK: redistribute}, rounds, reset, check)


def reshard(smoke: bool) -> list[Row]:
    count, size, rounds = (2, 64, 2) if smoke else (20, 3000, 7)
    timings = slowest(dist_run(_reshard, 2, (count, size, rounds)))
    work = f"Rows to columns, {count} x [{size}, {size}], 2 ranks"
    return [
        Row.of(work, timings, "pull", _STOCK, 10.0),
        Row.of(f"{work}, into new tensors", timings, "new", _STOCK),
    ]


def _step(smoke: bool, device: str) -> Timings:
    """One model serves both sides, since where its memory lies matters more than the space."""
    torch.set_num_threads(1)
    # On a GPU a turn is several steps, since Python may run ahead from one into the next.
    width, tokens, steps = (256, (4, 64), 1) if device == "cpu" or smoke else (1024, (16, 512), 5)
    layers, rounds = (1, 2) if smoke else (6, 41)
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(block, layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.randn(*tokens, width, device=device)
    opened: list[Spaces] = []

    def step() -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        torch.get_device_module(device).synchronize()

    def reset(name: str) -> None:
        if name == "published":
            opened.append(space := Spaces())
            space.register_module(model)
            space.register_optimizer(model, optimizer)
            space.track(optimizer)
        step()

    def check(name: str) -> None:
        if opened:
            with opened.pop() as space:
                if space.version != 2 * steps:
                    raise RuntimeError("the steps were not tracked")

    timings = race({"published": step, "no space": step}, rounds, reset, check)
    return {name: [total / steps for total in totals] for name, totals in timings.items()}


def step(smoke: bool, device: str = "cpu") -> list[Row]:
    (timings,) = dist_run(_step, 1, (smoke, device))
    return [Row.of("Training step, published and unread", timings, "published", "no space", 0.98)]

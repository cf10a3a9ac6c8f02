"""Pulls, saves and a training step with the tensors on one GPU, which the ranks share."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist

from benchmarks import save, training
from benchmarks.harness import Row, Table, Timings, race_reads
from spaces import Spaces, dist_run

_GLOO, _PLAIN = "gloo through pinned memory", "`copy_` in one process"


def _pulls(count: int, elements: int, there: str, here: str, rounds: int) -> Timings:
    """Rank 0 fills tensors that are `here` from rank 1's, which are `there`."""
    values = torch.arange(count * elements, dtype=torch.int32).chunk(count)
    sources = {f"w{index}": part.to(there, copy=True) for index, part in enumerate(values)}
    targets = {name: torch.zeros_like(part, device=here) for name, part in sources.items()}
    expected = {name: part.to(here) for name, part in sources.items()}
    wire = torch.empty(count * elements, dtype=torch.int32, pin_memory=True)
    slots = wire.chunk(count)

    def copy(into: Iterable[torch.Tensor], out_of: Iterable[torch.Tensor]) -> None:
        for target, source in zip(into, out_of):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    def send() -> None:
        if count == 1 and there == "cpu":
            dist.send(sources["w0"], 0)
            return
        copy(slots, sources.values())
        dist.send(wire, 0)

    def receive() -> None:
        if count == 1 and here == "cpu":
            dist.recv(targets["w0"], 1)
            return
        dist.recv(wire, 1)
        copy(targets.values(), slots)

    with Spaces() as space:
        if space.rank == 1:
            space.register_state_dict(sources)
        reader = {
            "pull": lambda: space.pull(targets),
            _GLOO: receive,
            _PLAIN: lambda: copy(targets.values(), sources.values()),
        }
        return race_reads(reader, {_GLOO: send}, rounds, expected, targets)


def _rank(cases: list[tuple[int, int, str, str]], rounds: int) -> list[Timings]:
    return [_pulls(*case, rounds) for case in cases]


def pulls(smoke: bool) -> list[Row]:
    mib, count, rounds = (4, 20, 2) if smoke else (256, 2000, 11)
    batches = {f"{mib} MiB": (1, mib << 18), f"{count:,} x 16 KiB": (count, 4096)}
    ways = {"GPU to GPU": ("cuda", "cuda"), "Host to GPU": ("cpu", "cuda")}
    ways |= {"GPU to host": ("cuda", "cpu")}
    cases = {f"{w}, {b}": (*batches[b], *ways[w]) for w in ways for b in batches}
    found = dist_run(_rank, 2, (list(cases.values()), rounds))[0]
    return [
        Row.of(work, timings, "pull", baseline)
        for work, timings in zip(cases, found)
        for baseline in (_GLOO, _PLAIN)
    ]


def everything(smoke: bool) -> Table:
    rows = pulls(smoke) + save.saves(smoke, "cuda") + training.step(smoke, "cuda")
    return Table.of([row._replace(target=None) for row in rows])

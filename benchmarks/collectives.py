"""all_to_all and all_gather on one host beside gloo's, and the size below which gloo wins."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.harness import Ratio, Table, Timings, duration, race, slowest
from spaces import Spaces, collectives, dist_run

TABLES, DIM = 4, 128
ROW_BYTES = TABLES * DIM * 4
SMALLEST = 16 << 10
KINDS = ("all_to_all", "all_gather")

# Newer torch releases have renamed it.
gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

Calls = dict[str, Callable[[], list[torch.Tensor]]]


def _all_to_all(space: Spaces, values: torch.Tensor) -> Calls:
    size = space.world_size
    tables = [table.contiguous() for table in values.chunk(TABLES, 1)]
    packed, out = torch.zeros_like(values), torch.zeros_like(values)

    def gloo(packed: torch.Tensor, out: torch.Tensor) -> list[torch.Tensor]:
        dist.all_to_all_single(out, torch.cat(tables, 1, out=packed))
        return list(out.chunk(size))

    return {
        "spaces": lambda: collectives.all_to_all(space, tables, [TABLES] * size).wait(),
        "reused": lambda: gloo(packed, out),
        "new": lambda: gloo(torch.empty_like(packed), torch.empty_like(out)),
    }


def _all_gather(space: Spaces, values: torch.Tensor) -> Calls:
    out = values.repeat(space.world_size, 1)

    def gloo(out: torch.Tensor) -> list[torch.Tensor]:
        gather_into(out, values)
        return [out]

    return {
        "spaces": lambda: [collectives.all_gather(space, values)],
        "reused": lambda: gloo(out),
        "new": lambda: gloo(torch.empty_like(out)),
    }


def _time(contenders: Calls, rounds: int) -> Timings:
    expected, results = contenders["new"](), []

    def check(name: str) -> None:
        if not all(map(torch.equal, found := results.pop(), expected)):
            raise RuntimeError(f"{name} delivered other bytes")
        # Both sides use this memory again.
        for tensor in found:
            tensor.zero_()

    turns = {name: lambda run=run: results.append(run()) for name, run in contenders.items()}
    return race(turns, rounds, check=check)


def _rank(sizes: list[int], rounds: int) -> dict[tuple[str, int], Timings]:
    timings = {}
    with Spaces() as space:
        torch.manual_seed(space.rank)
        for nbytes in sizes:
            rows = max(1, nbytes // ROW_BYTES // space.world_size) * space.world_size
            values = torch.rand(rows, TABLES * DIM)
            for kind, make in zip(KINDS, (_all_to_all, _all_gather)):
                timings[kind, nbytes] = _time(make(space, values), rounds)
    return timings


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:g} MiB" if nbytes >= 1 << 20 else f"{nbytes / 2**10:g} KiB"


def beside_gloo(smoke: bool) -> Table:
    sizes, rounds = [SMALLEST if smoke else 64 << 20], 2 if smoke else 21
    while sizes[-1] > SMALLEST:
        sizes.append(sizes[-1] // 2)
    ranks = dist_run(_rank, 2, (sizes, rounds))
    header = ["Call", "Per rank", "Tensor spaces", "gloo, buffers reused", "Speed ratio"]
    rows, verdicts = [], []
    for kind in KINDS:
        lost = []
        for nbytes in sizes:
            timings = slowest([rank[kind, nbytes] for rank in ranks])
            row = [f"`{kind}`", _size(nbytes), duration(statistics.median(timings["spaces"]))]
            for name in ("reused", "new"):
                ratio = Ratio.of(timings, "spaces", name)
                row += [duration(statistics.median(timings[name])), str(ratio)]
            rows += [row] * (nbytes in (sizes[0], sizes[-1]))
            lost += [nbytes] * (Ratio.of(timings, "spaces", "reused").median < 1)
        if not lost:
            verdict = f"at no size down to {_size(sizes[-1])}"
        elif lost[0] == sizes[0]:
            verdict = f"at {_size(sizes[0])}, the largest size tried"
        else:
            verdict = f"below {_size(2 * lost[0])} per rank"
        verdicts.append(f"For `{kind}`, gloo with reused buffers wins {verdict}.")
    return Table([*header, "gloo, new buffers", "Speed ratio"], rows, verdicts)

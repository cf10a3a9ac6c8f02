"""all_to_all and all_gather on one host beside gloo's, and the size below which gloo wins.

python -m benchmarks.collectives [--mib 64] [--ranks 2] [--rounds 15]
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.harness import Ratio, Timings, race, slowest
from spaces import Spaces, collectives, dist_run

TABLES, DIM = 4, 128
ROW_BYTES = TABLES * DIM * 4
SMALLEST = 16 << 10
KINDS = ("all_to_all", "all_gather")

# Newer torch releases have renamed it.
gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)

Contenders = dict[str, Callable[[], list[torch.Tensor]]]


def _all_to_all(space: Spaces, values: torch.Tensor) -> Contenders:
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


def _all_gather(space: Spaces, values: torch.Tensor) -> Contenders:
    out = values.repeat(space.world_size, 1)

    def gloo(out: torch.Tensor) -> list[torch.Tensor]:
        gather_into(out, values)
        return [out]

    return {
        "spaces": lambda: [collectives.all_gather(space, values)],
        "reused": lambda: gloo(out),
        "new": lambda: gloo(torch.empty_like(out)),
    }


def _time(contenders: Contenders, rounds: int) -> Timings:
    expected, results = contenders["new"](), []

    def check(name: str) -> None:
        if not all(map(torch.equal, results.pop(), expected)):
            raise RuntimeError(f"{name} delivered other bytes")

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


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the collectives beside gloo's.")
    parser.add_argument("--mib", type=float, default=64, help="the largest size per rank")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    sizes = [int(options.mib * 2**20)]
    while sizes[-1] > SMALLEST:
        sizes.append(sizes[-1] // 2)
    ranks = dist_run(_rank, options.ranks, (sizes, options.rounds))

    print("| Call | Per rank | spaces | gloo, buffers reused | Ratio | gloo, new buffers | Ratio |")
    print("|---|---|---|---|---|---|---|")
    verdicts = []
    for kind in KINDS:
        lost = []
        for nbytes in sizes:
            timings = slowest([rank[kind, nbytes] for rank in ranks])
            ms = {name: f"{statistics.median(t) * 1e3:.2f} ms" for name, t in timings.items()}
            reused, new = (Ratio.of(timings, "spaces", name) for name in ("reused", "new"))
            print(
                f"| `{kind}` | {_size(nbytes)} | {ms['spaces']} | {ms['reused']} | {reused} "
                f"| {ms['new']} | {new} |"
            )
            lost += [nbytes] * (reused.median < 1)
        if not lost:
            verdicts.append(f"{kind}: gloo wins at no size down to {_size(sizes[-1])}.")
        elif lost[0] == sizes[0]:
            verdicts.append(f"{kind}: gloo wins at {_size(sizes[0])}, the largest size tried.")
        else:
            verdicts.append(f"{kind}: gloo wins below {_size(2 * lost[0])} per rank.")
    print("", *verdicts, sep="\n")


if __name__ == "__main__":
    main()

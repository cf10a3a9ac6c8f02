"""Do two ways to the same result give the same bits? Four ranks, on two simulated hosts, find out.

Run it with `python examples/fidelity.py`.
"""

import os

import torch
import torch.distributed as dist

import spaces
from spaces import Spaces, collectives, dist_run


def reductions(space: Spaces, dtype: torch.dtype) -> list[str]:
    values = torch.randn(64 * space.world_size, 256).to(dtype)
    reduced, chunks = values.clone(), list(values.chunk(space.world_size))
    dist.all_reduce(reduced)
    dist.reduce_scatter(scattered := torch.empty_like(chunks[0]), chunks)
    ours = collectives.reduce_scatter(space, values), collectives.all_reduce(space, values)
    return [
        f"{who} reduce_scatter against all_reduce, {dtype}: "
        f"{spaces.compare(collectives.all_gather(space, part), whole)}"
        for who, (part, whole) in {"torch": (scattered, reduced), "spaces": ours}.items()
    ]


def gathers(space: Spaces) -> list[str]:
    def across_hosts() -> int:
        mine = sum(space.stats().get("stream", {}).values())
        dist.all_reduce(total := torch.tensor(mine))
        return int(total)

    values, counts, results = torch.randn(100 + space.rank, 256), [across_hosts()], []
    for hierarchical in (True, False):
        results.append(collectives.all_gather(space, values, hierarchical=hierarchical))
        counts.append(across_hosts())
    return [
        f"hierarchical against flat all_gather: {spaces.compare(*results)}",
        f"bytes across hosts: {counts[1] - counts[0]} hierarchical, {counts[2] - counts[1]} flat",
    ]


def report() -> list[str]:
    os.environ["SPACES_HOST_ID"] = f"host-{dist.get_rank() // 2}"
    torch.manual_seed(dist.get_rank())
    with Spaces(host="127.0.0.1") as space:
        dtypes = torch.bfloat16, torch.float16, torch.float32
        return [line for dtype in dtypes for line in reductions(space, dtype)] + gathers(space)


if __name__ == "__main__":
    print(*dist_run(report, world_size=4)[0], sep="\n")

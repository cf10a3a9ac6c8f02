"""One large read into `out=` on each route, beside that route's baseline.

python -m benchmarks.read [--mib 256] [--rounds 15]
"""

from __future__ import annotations

import argparse
import ctypes
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks import bare_grpc
from benchmarks.harness import Ratio, Timings, race
from spaces import Spaces, dist_run

# Each route's baseline, and the share of the baseline's speed that it is meant to reach.
TARGETS = {"direct": ("memcpy", 0.8), "stream": ("gloo", 0.9), "grpc": ("bare gRPC", 0.7)}


def _memory(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) / 1024


def _extra_mib(work: Callable[[], object]) -> float:
    """How far the process's resident memory peaks above where it stood."""
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before = _memory("VmRSS")
    dist.barrier()
    work()
    dist.barrier()
    return _memory("VmHWM") - before


def _rank(mib: int, rounds: int) -> tuple[Timings, dict[str, float]]:
    reads = dist.get_rank() == 0
    source = torch.arange(mib << 18, dtype=torch.int32)
    out = torch.zeros_like(source)
    with ExitStack() as stack:
        spaces = {name: stack.enter_context(Spaces(name, routes=[name])) for name in TARGETS}
        port = [0]
        if not reads:
            for space in spaces.values():
                space.register("x", source)
            server, port[0] = bare_grpc.serve(source.numpy().data.cast("B"))
            stack.callback(lambda: server.stop(5).wait())
        dist.broadcast_object_list(port, src=1)
        channel = stack.enter_context(bare_grpc.dial(port[0]))
        contenders: dict[str, Callable[[], object]] = {
            "memcpy": partial(ctypes.memmove, out.data_ptr(), source.data_ptr(), source.nbytes),
            "gloo": partial(dist.recv, out, 1),
            "bare gRPC": partial(bare_grpc.fetch, channel, out.numpy().data.cast("B")),
        }
        for name, space in spaces.items():
            contenders[name] = partial(space.get_tensor("x").local_copy, out=out)
        if not reads:
            contenders = dict.fromkeys(contenders, lambda: None)
            contenders["gloo"] = partial(dist.send, source, 0)

        def check(name: str) -> None:
            if reads and not torch.equal(out, source):
                raise RuntimeError(f"{name} delivered other bytes")

        extra = {name: _extra_mib(contenders[name]) for name in TARGETS}
        return race(contenders, rounds, lambda _: out.zero_(), check), extra


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one large read on each route.")
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    (timings, reader), (_, owner) = dist_run(_rank, 2, (options.mib, options.rounds))

    def speed(name: str) -> str:
        return f"{(options.mib << 20) / statistics.median(timings[name]) / 1e9:.2f} GB/s"

    print("| Route | Speed | Baseline | Ratio (quartiles) | Target | Extra MiB: reader, owner |")
    print("|---|---|---|---|---|---|")
    for route, (baseline, target) in TARGETS.items():
        print(
            f"| `{route}` | {speed(route)} | {baseline}, {speed(baseline)} "
            f"| {Ratio.of(timings, route, baseline)} | {target}x "
            f"| {reader[route]:.0f}, {owner[route]:.0f} |"
        )


if __name__ == "__main__":
    main()

"""A warm pull of many small tensors on one host, and what an update costs their owner.

python -m benchmarks.pull [--tensors 2000] [--kib 16] [--rounds 31]
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.harness import Ratio, Timings, race
from spaces import Spaces, dist_run

_PER_BLOCK = 10


def _model(tensors: int, kib: int) -> nn.Module:
    torch.manual_seed(0)
    layers = [nn.Linear(256, kib, bias=False) for _ in range(tensors)]
    blocks = (nn.Sequential(*layers[at : at + _PER_BLOCK]) for at in range(0, tensors, _PER_BLOCK))
    return nn.Sequential(*blocks)


def _rank(tensors: int, kib: int, rounds: int) -> Timings:
    source, target = _model(tensors, kib), _model(tensors, kib)
    wanted, state = source.state_dict(), target.state_dict()
    with Spaces() as space:

        def copy_loop() -> None:
            for name, tensor in state.items():
                tensor.copy_(wanted[name])

        def update() -> None:
            with space.update():
                pass

        contenders: dict[str, Callable[[], object]] = {
            "copy_ loop": copy_loop,
            "pull(state dict)": lambda: space.pull(state),
            "load_state_dict": lambda: target.load_state_dict(wanted),
            "pull(module)": lambda: space.pull(target),
        }
        if dist.get_rank() == 1:
            space.register_module(source)
            contenders = dict.fromkeys(contenders, lambda: None)

        def check(name: str) -> None:
            if dist.get_rank() == 0 and not all(map(torch.equal, state.values(), wanted.values())):
                raise RuntimeError(f"{name} delivered other bytes")

        timings = race(contenders, rounds, lambda _: torch._foreach_zero_([*state.values()]), check)
        own = {"empty update()": update, "state_dict()": source.state_dict}
        return timings | race(own if space.rank else dict.fromkeys(own, lambda: None), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a warm pull of many small tensors.")
    parser.add_argument("--tensors", type=int, default=2000)
    parser.add_argument("--kib", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    reader, owner = dist_run(_rank, 2, (options.tensors, options.kib, options.rounds))
    print("| Call | Time | Baseline | Ratio (quartiles) |")
    print("|---|---|---|---|")
    for timings, name, baseline in [
        (reader, "pull(state dict)", "copy_ loop"),
        (reader, "pull(module)", "copy_ loop"),
        (reader, "pull(module)", "load_state_dict"),
        (owner, "empty update()", "state_dict()"),
    ]:
        ours, theirs = (f"{statistics.median(timings[n]) * 1e3:.1f} ms" for n in (name, baseline))
        print(f"| {name} | {ours} | {baseline}, {theirs} | {Ratio.of(timings, name, baseline)} |")


if __name__ == "__main__":
    main()

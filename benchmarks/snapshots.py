"""How long a snapshot keeps the trainer waiting, beside other ways to hand over a frozen copy."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import spaces
from benchmarks.harness import Row, State, Timings, race

_OURS, _FILE, _COPY = "snapshot", "`save_file` into /dev/shm", "a local copy"


def _rank(count: int, width: int, dtype: torch.dtype, rounds: int) -> Timings:
    state = {f"w{index}": torch.rand(width, width) for index in range(count)}
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in state.values()]

    def cast() -> State:
        return {key: tensor.to(dtype) for key, tensor in state.items()}

    with spaces.Spaces() as space, tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        # Snapshots take turns in two buffers, and `race` warms up only one.
        space.snapshot(state, dtype=dtype)
        contenders = {
            _OURS: partial(space.snapshot, state, dtype=dtype),
            _FILE: lambda: save_file(cast(), Path(folder, "model.safetensors")),
            _COPY: partial(torch._foreach_copy_, copies, list(state.values())),
        }
        timings = race(contenders, rounds)
        if not all(map(torch.equal, (space.get_tensor(key).local_copy() for key in state), copies)):
            raise RuntimeError("The snapshot has other bytes")
    return timings


def blocking(smoke: bool) -> list[Row]:
    cases = [(32, 2048, torch.float32), (32, 2048, torch.bfloat16), (2000, 64, torch.float32)]
    rows = []
    for count, width, dtype in [(2, 16, torch.bfloat16)] if smoke else cases:
        timings = spaces.dist_run(_rank, 1, (count, width, dtype, 2 if smoke else 9))[0]
        work = f"A snapshot of {count:,} x {width * width // 256:,} KiB"
        work += " of fp32 as bf16" if dtype is torch.bfloat16 else ""
        rows += [Row.of(work, timings, _OURS, _FILE, 2), Row.of(work, timings, _OURS, _COPY)]
    return rows

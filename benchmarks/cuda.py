"""A 7 GB bf16 model on its way between two processes that share a GPU, and to a disk."""

from __future__ import annotations

import os
import tempfile
import warnings
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from math import prod
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

import spaces
from benchmarks import training
from benchmarks.checkpoints import race_saves
from benchmarks.harness import Contenders, Row, State, Table, Timings, race, race_reads
from spaces import Spaces, dist_run

_FOREACH, _UP, _DOWN = "local `_foreach_copy_`", "pinned copy to the GPU", "pinned copy to the host"
_HOST_STREAM, _STOCK = "CPU tensors on `stream`", "`dcp.async_save`"


def _shapes(smoke: bool) -> list[tuple[int, int]]:
    """Llama's."""
    width, words, layers = (96, 256, 2) if smoke else (3072, 128_256, 31)
    rows = [width, width // 3, width // 3, width, *[8 * width // 3] * 3, 1, 1]
    return [(count, width) for count in [words, *rows * layers]]


def _model(smoke: bool) -> State:
    """The same in every process."""
    torch.manual_seed(0)
    made = (torch.rand(shape, device="cuda", dtype=torch.bfloat16) for shape in _shapes(smoke))
    return {f"w{index}": tensor for index, tensor in enumerate(made)}


def _on_host(state: State) -> State:
    return {
        name: torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
        for name, tensor in state.items()
    }


def _copy(targets: State, sources: State) -> None:
    torch._foreach_copy_(list(targets.values()), list(sources.values()), non_blocking=True)
    torch.cuda.synchronize()


def _pulls(smoke: bool, rounds: int) -> Timings:
    sources = _model(smoke)
    targets, host = {k: torch.zeros_like(v) for k, v in sources.items()}, _on_host(sources)
    with ExitStack() as stack:
        space = stack.enter_context(Spaces())
        streamed = stack.enter_context(Spaces("streamed", routes=["stream"]))
        if space.rank == 1:
            space.register_state_dict(sources)
            space.snapshot(sources, "host.")
            streamed.register_state_dict(sources)
            streamed.register_state_dict(host, "host.")

        def settle(name: str) -> None:
            # That turn leaves the targets alone, which are checked after every one.
            if name == _HOST_STREAM:
                _copy(targets, sources)
            torch.cuda.synchronize()

        reader: Contenders = {
            "live": partial(space.pull, targets),
            "from the host": partial(space.pull, targets, "host."),
            "stream": partial(streamed.pull, targets),
            _HOST_STREAM: partial(streamed.pull, host, "host."),
            _FOREACH: partial(_copy, targets, sources),
            _UP: partial(_copy, targets, host),
        }
        timings = race_reads(reader, {}, rounds, sources, targets, settle)
        if space.rank == 0 and list(space.stats()) != ["mapped"]:
            raise RuntimeError(f"the pulls took {list(space.stats())}; see `spaces doctor`")
        return timings


def _copies_out(smoke: bool, rounds: int, path: Path) -> Timings:
    warnings.simplefilter("ignore")
    state = _model(smoke)
    host = _on_host(state)
    pending: list[Future[Any]] = []

    def stock() -> Any:
        return dcp.async_save(state, checkpoint_id=path)

    def finish(_: str) -> None:
        while pending:
            pending.pop().result()

    def is_right() -> bool:
        dcp.load(loaded := {k: torch.zeros_like(v) for k, v in host.items()}, checkpoint_id=path)
        return all(torch.equal(loaded[name], host[name]) for name in host)

    with Spaces() as space:
        down = partial(_copy, host, state)
        # The race's first round fills the second of the buffers that snapshots take turns in.
        space.snapshot(state)
        timings = race({"snapshot": partial(space.snapshot, state), _DOWN: down}, rounds)
        space.pull(copy := {name: torch.zeros_like(tensor) for name, tensor in state.items()})
        if not all(torch.equal(copy[name], state[name]) for name in state):
            raise RuntimeError("the snapshot has other bytes")
    saves: Contenders = {
        "async": lambda: pending.append(spaces.save_async(state, path)),
        _STOCK: lambda: pending.append(stock()),
        "pinned copy": down,
    }
    return timings | race_saves(saves, 2, path, is_right, ["pinned copy"], finish=finish)


def transfers(smoke: bool) -> list[Row]:
    rounds, nbytes = 2 if smoke else 5, 2 * sum(map(prod, _shapes(smoke)))
    with mock.patch.dict(os.environ, SPACES_CUDA_IPC="1"), tempfile.TemporaryDirectory() as scratch:
        timings = dist_run(_pulls, 2, (smoke, rounds))[0]
        timings |= dist_run(_copies_out, 1, (smoke, rounds, Path(scratch, "saved")))[0]
    lines = [
        ("GPU to GPU, between processes", "live", _FOREACH, 0.8),
        ("GPU to a host snapshot", "snapshot", _DOWN, 0.8),
        ("Another process's host snapshot to the GPU", "from the host", _UP, 0.8),
        ("GPU to GPU on `stream`", "stream", _HOST_STREAM, 0.8),
        ("Time that `save_async` blocks", "async", "pinned copy", 0.8),
        ("Time that `save_async` blocks", "async", _STOCK, None),
    ]
    return [Row.of(w, timings, c, b, t, nbytes) for w, c, b, t in lines]


def everything(smoke: bool) -> Table:
    (step,) = training.step(smoke, "cuda")
    return Table.of([*transfers(smoke), step._replace(target=0.99)])

"""Saves and resumes of a Megatron run, beside megatron-core's own `dist_checkpointing`.

It needs megatron-core on the path, and takes the run and its stand-ins for a GPU from the tests.
"""

from __future__ import annotations

import importlib
import shutil
import tempfile
import warnings
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import spaces
from benchmarks.harness import Row, Timings, forget_freed_memory, race, slowest

# Of the distributed optimizer's formats, only this one needs no gather. It cannot change TP or PP.
_FORMAT = {"distrib_optim_sharding_type": "dp_reshardable"}
_SAVE = "`dist_checkpointing`, async with a cached plan"
_LOAD = "`dist_checkpointing`"


class _Stock:
    """What Megatron-LM's own saves and loads do, with its fastest options.

    On a CPU its save copies nothing, since the writer is a fork. The next step pays for the pages.
    """

    def __init__(self, run: Any, folder: Path) -> None:
        module = partial(importlib.import_module, package="megatron.core.dist_checkpointing")
        self._run, self._folder, self._api = run, folder, module(".serialization")
        self._model = run.model[0].module.module
        self._queue = module(".strategies.async_utils").AsyncCallsQueue()
        plain = module(".strategies.torch").TorchDistSaveShardedStrategy(
            "torch_dist", 1, cached_metadata=True
        )
        group = run.model[0].dp_cp_group
        wrapper = module(".strategies.fully_parallel").FullyParallelSaveStrategyWrapper
        self._strategy, self._is_checked = wrapper(plain, group, do_cache_distribution=True), False

    def _state(self, *, is_loading: bool) -> dict[str, Any]:
        run = self._run
        model = self._model.sharded_state_dict()
        optimizer = run.optimizer.sharded_state_dict(model, is_loading, metadata=_FORMAT)
        return {"model": model, "optimizer": optimizer, "scheduler": run.scheduler.state_dict()}

    def clear(self) -> None:
        if dist.get_rank() == 0:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir()

    def save(self) -> None:
        request = self._api.save(
            self._state(is_loading=False),
            str(self._folder),
            self._strategy,
            validate_access_integrity=not self._is_checked,
            async_sharded_save=True,
        )
        self._is_checked = True
        self._queue.schedule_async_request(request)

    def wait(self) -> None:
        self._queue.maybe_finalize_async_calls(blocking=True)

    def load(self) -> None:
        run, state = self._run, self._state(is_loading=True)
        loaded = self._api.load(state, str(self._folder), validate_access_integrity=False)
        self._model.load_state_dict(loaded["model"])
        with torch.no_grad():
            run.optimizer.load_state_dict(loaded["optimizer"])
        run.scheduler.load_state_dict(loaded["scheduler"])


def _race(width: int, layers: int, tp: int, rounds: int, root: Path) -> Timings:
    warnings.simplefilter("ignore")
    runs = importlib.import_module("tests.frameworks.megatron.runs")
    sizes = {"hidden_size": width, "ffn_hidden_size": 3 * width, "num_layers": layers}
    run = runs.Run(tp, dtype=torch.bfloat16, **sizes)
    for buffer in run.model[0].buffers:
        buffer.grad_data.fill_(1)
    run.optimizer.step()
    stock, checkpoints = _Stock(run, root / "stock"), spaces.Checkpoints(root / "ours", keep=1)
    steps = count()
    saves = {
        "ours": lambda: checkpoints.save_async(run.state, next(steps)),
        "overlap": lambda: checkpoints.save_async(run.state, next(steps), overlap=True),
        _SAVE: stock.save,
    }

    def clear(name: str) -> None:
        if name == _SAVE:
            stock.clear()

    timings = race(saves, rounds, clear, lambda _: (checkpoints.wait(), stock.wait()))
    inner = run.optimizer.optimizer

    def live() -> list[torch.Tensor]:
        return [*run.model[0].parameters(), *(one["exp_avg"] for one in inner.state.values())]

    expected = [tensor.detach().clone() for tensor in live()]

    def wipe(_: str) -> None:
        for tensor in live():
            tensor.detach().zero_()
        forget_freed_memory()

    def check(name: str) -> None:
        if not all(map(torch.equal, live(), expected)):
            raise AssertionError(f"{name} has loaded other values.")

    loads = {"resume": lambda: spaces.Checkpoints(root / "ours").restore(run.state)}
    runs.end_writers()
    return timings | race({**loads, _LOAD: stock.load}, rounds, wipe, check)


def checkpoints(smoke: bool) -> list[Row]:
    """A model in bfloat16 with the distributed optimizer, on 2 ranks."""
    rows = []
    for width, layers, tp in [(32, 2, 2)] if smoke else [(768, 6, 2), (128, 48, 1)]:
        with tempfile.TemporaryDirectory(prefix="spaces-megatron-") as scratch:
            arguments = width, layers, tp, 2 if smoke else 5, Path(scratch)
            timings = slowest(spaces.dist_run(_race, 2, arguments))
        mib = 12 * layers * 12 * width**2 / 2**20
        size = f"{mib:.0f} MiB, {layers} layers, TP {tp}, DP {2 // tp}"
        rows += [
            Row.of(f"Megatron save blocks, {size}", timings, "ours", _SAVE, 5),
            Row.of("The same with `overlap=True`", timings, "overlap", _SAVE, 5),
            Row.of(f"Megatron resume, {size}", timings, "resume", _LOAD, 2),
        ]
    return rows

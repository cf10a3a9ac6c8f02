"""Starts a few ranks on this machine, for examples, tests and small jobs."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from spaces.job import lifecycle
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, RankFailedError, SettingError
from spaces_core.settings import CORES

Result = TypeVar("Result")

_EXIT_SECONDS = 30.0


class _Report(NamedTuple):
    result: Any = None
    failure: str | None = None
    # Of several failures the first is the cause. A rank that died without a word counts as first.
    when: float = 0.0


def dist_run(
    fn: Callable[..., Result],
    world_size: int = 2,
    args: Sequence[Any] = (),
    timeout: float | None = None,
) -> list[Result]:
    """Call `fn(*args)` in new processes that share a gloo process group, and give the results.

    The processes are spawned, so `fn` must be importable, and a script must call this under
    `if __name__ == "__main__":`. If a rank fails, or `timeout` passes, all are ended and the error
    carries that rank's traceback.
    """
    expect(world_size, Integral, "world_size")
    expect(args, Iterable, "args")
    expect(timeout, Real, "timeout", optional=True)
    if world_size < 1:
        raise SettingError(f"world_size is {world_size}, and must be at least 1.")
    try:
        # Plain pickle: multiprocessing's own would move the caller's tensors into shared memory.
        call = pickle.dumps((fn, tuple(args)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentError(
            f"dist_run cannot send its function and arguments to the ranks: {error}. Define the "
            "function at the top level of a module."
        ) from error
    context = multiprocessing.get_context("spawn")
    ranks: list[tuple[BaseProcess, Connection]] = []
    with tempfile.TemporaryDirectory(prefix="spaces-run-") as folder:
        with open(os.path.join(folder, "call"), "wb") as file:
            file.write(call)
        try:
            for rank in range(world_size):
                inbox, outbox = context.Pipe(duplex=False)
                with outbox:
                    child = context.Process(target=_main, args=(rank, world_size, folder, outbox))
                    child.start()
                ranks.append((child, inbox))
            results = _gather(ranks, timeout)
            for process, _ in ranks:
                process.join(_EXIT_SECONDS)
            return results
        finally:
            for process, pipe in ranks:
                process.kill()
                process.join()
                pipe.close()


def _gather(ranks: list[tuple[BaseProcess, Connection]], timeout: float | None) -> list[Any]:
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    reports: dict[int, _Report] = {}
    while waiting := [rank for rank in range(len(ranks)) if rank not in reports]:
        if (remaining := deadline - time.monotonic()) <= 0:
            raise RankFailedError(f"Ranks {waiting} had not finished after {timeout:g} s.")
        # A rank's own children can keep its pipe open after its death, hence the polling.
        wait([ranks[rank][1] for rank in waiting], min(remaining, 0.5))
        for rank in waiting:
            process, pipe = ranks[rank]
            if not process.is_alive() or pipe.poll():
                reports[rank] = _receive(process, pipe)
        if failed := [(r.when, rank, r.failure) for rank, r in reports.items() if r.failure]:
            _, rank, failure = min(failed)
            raise RankFailedError(f"Rank {rank} of {len(ranks)} {failure}")
    return [reports[rank].result for rank in range(len(ranks))]


def _receive(process: BaseProcess, pipe: Connection) -> _Report:
    with suppress(EOFError):
        if pipe.poll():
            report: _Report = pickle.loads(pipe.recv_bytes())
            return report
    process.join(_EXIT_SECONDS)
    code = process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return _Report(failure=f"{how} before its function returned.")


def _exit_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _main(rank: int, world_size: int, folder: str, outbox: Connection) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    for scope in ("", "LOCAL_"):
        os.environ[f"{scope}RANK"], os.environ[f"{scope}WORLD_SIZE"] = str(rank), str(world_size)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, CORES // world_size))
    try:
        with open(os.path.join(folder, "call"), "rb") as file:
            fn, args = pickle.load(file)
        store = dist.FileStore(os.path.join(folder, "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        report = pickle.dumps(_Report(fn(*args)))
        lifecycle.close_all(wait=True)
    except BaseException:
        failure = _Report(failure=f"failed:\n{traceback.format_exc()}", when=time.monotonic())
        sys.stdout.flush()
        outbox.send_bytes(pickle.dumps(failure))
        # Staying until the parent ends all ranks keeps the others from failing for want of this.
        time.sleep(_EXIT_SECONDS)
        os._exit(1)
    sys.stdout.flush()
    outbox.send_bytes(report)
    if dist.is_initialized():
        dist.destroy_process_group()

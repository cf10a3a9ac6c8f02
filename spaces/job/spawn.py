"""Starts a few ranks on this machine, for examples, tests and small jobs."""

from __future__ import annotations

import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from spaces.job import lifecycle
from spaces_core.arguments import expect
from spaces_core.errors import ArgumentError, RankFailedError, SettingError
from spaces_core.settings import CORES

Result = TypeVar("Result")

# How long a rank whose function has returned may take to exit.
_EXIT_SECONDS = 30.0
_POLL_SECONDS = 0.5


def dist_run(
    fn: Callable[..., Result],
    world_size: int = 2,
    args: Sequence[Any] = (),
    timeout: float | None = None,
) -> list[Result]:
    """Call `fn(*args)` in new processes that share a gloo process group, and return the results.

    One process calls this, and is not a rank itself. The results come in the order of the ranks.
    If a rank fails or the timeout passes, all ranks are killed and `RankFailedError` is raised,
    with the traceback of the rank that failed first.

    Args:
        fn: The function that each rank runs. The ranks import it, so define it at the top level of
            a module, and call `dist_run` under `if __name__ == "__main__":`.
        world_size: How many ranks to start.
        args: The arguments of `fn`. Each rank gets a copy of its own.
        timeout: The most seconds that the ranks may take. By default there is no limit.
    """
    expect(world_size, Integral, "world_size")
    expect(args, Iterable, "args")
    expect(timeout, Real, "timeout", optional=True)
    if world_size < 1:
        raise SettingError(f"world_size is {world_size}, and must be at least 1.")
    try:
        # multiprocessing's own pickler would move the caller's tensors into shared memory.
        call = pickle.dumps((fn, tuple(args)))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ArgumentError(
            f"dist_run cannot send its function and arguments to the ranks: {error}. Define the "
            "function at the top level of a module."
        ) from error
    with tempfile.TemporaryDirectory(prefix="spaces-run-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(call)
        ranks: list[BaseProcess] = []
        try:
            # One call for all ranks would lose those that it had started, if it were interrupted.
            for rank in range(world_size):
                ranks += start_processes(_main, (rank, world_size, folder), join=False).processes
            _await_results(ranks, folder, timeout)
            for process in ranks:
                process.join(_EXIT_SECONDS)
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(world_size)]


def _await_results(processes: list[BaseProcess], folder: Path, timeout: float | None) -> None:
    """Return when all ranks have a result, or raise for the rank that failed first.

    torch's own `join` reports the first exit that it sees, which may be that of a rank that failed
    only because another had.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        unfinished = [rank for rank in range(len(processes)) if not (folder / str(rank)).exists()]
        causes = []
        if (folder / "failure").exists():
            causes.append((folder / "failure").read_text())
            # The peers of a rank that was killed can notice that before this process can.
            time.sleep(_POLL_SECONDS)
        for rank, process in enumerate(processes):
            if not process.is_alive() and not (folder / str(rank)).exists():
                how = _how_it_ended(process.exitcode or 0)
                causes.insert(
                    0, f"Rank {rank} of {len(processes)} {how} before its function returned."
                )
        if causes:
            raise RankFailedError("\n".join(causes))
        if not unfinished:
            return
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise RankFailedError(f"Ranks {unfinished} had not finished after {timeout:g} s.")
        # A rank's forked children keep its sentinel open after its death, so this also polls.
        wait([processes[rank].sentinel for rank in unfinished], min(remaining, _POLL_SECONDS))


def _how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _main(_: int, rank: int, world_size: int, folder: Path) -> None:
    """Run one rank. It writes its result or its traceback to a file named after the rank."""
    # torch has the kernel send SIGINT when the parent dies, which must also end a blocked C call.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # No signal comes for a parent that died while this process was still importing.
    parent = multiprocessing.parent_process()
    if parent is not None and not parent.is_alive():
        os._exit(1)
    for scope in ("", "LOCAL_"):
        os.environ[f"{scope}RANK"], os.environ[f"{scope}WORLD_SIZE"] = str(rank), str(world_size)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, CORES // world_size))
    outcome, pending = folder / str(rank), folder / f"{rank}.tmp"
    try:
        fn, args = pickle.loads((folder / "call").read_bytes())
        store = dist.FileStore(str(folder / "store"), world_size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
        # A rank that ends, or destroys the group, would fail those that are still connecting to it.
        dist.barrier()
        pending.write_bytes(pickle.dumps(fn(*args)))
        lifecycle.close_all(wait=True)
        # From here on the rank may be killed, if another fails or its own exit hangs.
        sys.stdout.flush()
        pending.rename(outcome)
    except BaseException:
        try:
            pending.write_text(f"Rank {rank} of {world_size} failed:\n{traceback.format_exc()}")
            # Only the first rank that fails can make this link.
            with suppress(FileExistsError):
                os.link(pending, folder / "failure")
            pending.rename(outcome)
            sys.stdout.flush()
        finally:
            os._exit(1)
    if dist.is_initialized():
        dist.destroy_process_group()

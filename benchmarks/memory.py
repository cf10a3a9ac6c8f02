"""Checkpoints in memory, beside DLRover's and beside DCP's background save to the disk."""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import secrets
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import spaces
from benchmarks import memory_ranks
from benchmarks.harness import Row, Table, Timings, duration, slowest
from benchmarks.machines import Machine, machines
from benchmarks.memory_ranks import DCP, DLROVER, FLOOR, OURS, OVERLAPPED, Setup
from spaces.adapters.shards import BoxShard
from spaces_core.geometry.boxes import Box

# The width and the number of the layers, and how many saves and restarts are timed.
_FULL = 3000, 20, 9, 5
_SAME = "our restore on the same ranks"
# For each restore, the library, the number of ranks, and the dimension that they shard.
_RESTORES = {
    _SAME: (OURS, 2, 0),
    DLROVER: (DLROVER, 2, 0),
    "1 rank": (OURS, 1, 0),
    "3 ranks, by columns": (OURS, 3, 1),
}


def _job(
    method: str, environment: dict[str, str], size: int, work: Callable[..., None], *rest: object
) -> Timings:
    """Run ranks that end by killing themselves, and give the slowest rank's timings."""
    context = multiprocessing.get_context(method)
    with tempfile.TemporaryDirectory() as out:
        ranks = [
            context.Process(  # type: ignore[attr-defined]
                target=memory_ranks.run, args=(rank, environment, work, Path(out), *rest)
            )
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            wait([process.sentinel for process in ranks])
        finally:
            for process in filter(lambda process: process.pid, ranks):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        if not all(Path(out, str(rank)).exists() for rank in range(size)):
            raise RuntimeError(f"The ranks ended with {[process.exitcode for process in ranks]}.")
        return slowest([json.loads(Path(out, str(rank)).read_text()) for rank in range(size)])


@contextmanager
def _dlrover_agent(environment: dict[str, str]) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    agent = context.Process(target=memory_ranks.agent, args=(0, environment, theirs))
    agent.start()
    theirs.close()
    try:
        ours.recv()
        yield
    finally:
        with suppress(OSError):
            ours.send(None)
        agent.join(30)
        agent.kill()
        # An agent that was interrupted leaves these behind.
        for path in Path("/dev/shm").glob(f"{environment['TORCHELASTIC_RUN_ID']}_*"):
            path.unlink()


def speed(smoke: bool) -> list[Row]:
    """DLRover is left out unless it is installed. TMPDIR chooses the disk."""
    width, layers, rounds, restarts = (60, 2, 2, 2) if smoke else _FULL
    # The peers' processes take longer to start than all the rest of a smoke run.
    peers = [] if smoke else [DCP, *[DLROVER] * (find_spec("dlrover") is not None)]
    method = "forkserver" if smoke else "spawn"
    environment = {
        "ROLE_NAME": "dlrover-trainer",
        "DLROVER_LOG_LEVEL": "ERROR",
        "DLROVER_EVENT_ENABLE": "false",
        "TORCHELASTIC_RUN_ID": f"spaces{secrets.token_hex(4)}",
    }
    restores: Timings = {}
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="spaces-memory-"))
        memory = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
        setup, names = Setup(width, layers, Path(scratch), Path(memory)), [OURS, OVERLAPPED, FLOOR]
        if DLROVER in peers:
            stack.enter_context(_dlrover_agent(environment))
        saves = _job(
            method, environment, 2, memory_ranks.save_and_die, setup, names + peers, rounds
        )
        kinds = [kind for kind in _RESTORES if kind != DLROVER or DLROVER in peers]
        for _ in range(restarts):
            for kind in random.sample(kinds, len(kinds)):
                name, size, dim = _RESTORES[kind]
                arguments = setup, name, size, dim, rounds + 2
                timings = _job(method, environment, size, memory_ranks.restore, *arguments)
                restores.setdefault(kind, []).extend(timings["all"])
                restores.setdefault(f"{kind}, imported", []).extend(timings["imported"])
    return _rows(saves, restores, peers)


def _rows(saves: Timings, restores: Timings, peers: list[str]) -> list[Row]:
    blocks = {name.removesuffix(" blocks"): own for name, own in saves.items() if "blocks" in name}
    best = min(peers or [FLOOR], key=lambda name: median(blocks[name]))
    safe, restore = "A step is safe in memory", "Restore from memory in new processes"
    rows = [
        Row.of("Time that a save to memory blocks, `overlap=True`", blocks, OVERLAPPED, best, 5),
        Row.of("Time that a save to memory blocks", blocks, OURS, best),
        Row.of(safe, saves, OURS, FLOOR),
    ]
    if DCP in peers:
        rows.append(Row.of(f"{safe}, or on the disk", saves, OURS, DCP, 10))
    if DLROVER in peers:
        warm = {"ours": restores[f"{_SAME}, imported"], DLROVER: restores[f"{DLROVER}, imported"]}
        rows += [
            Row.of(safe, saves, OURS, DLROVER, 1),
            Row.of(restore, restores, _SAME, DLROVER, 1.5),
            Row.of(f"{restore}, not counting imports", warm, "ours", DLROVER),
        ]
    others = [kind for kind in _RESTORES if kind not in (_SAME, DLROVER)]
    return rows + [Row.of(f"{restore}, on {kind}", restores, kind, _SAME, 0.6) for kind in others]


def _replicate(
    hosts: list[Machine], scratch: str, count: int, cases: list[tuple[int, int]]
) -> list[tuple[int, float]]:
    """For each number of shards and of replicas: this host's bytes and seconds for one save."""
    rank, size, found = dist.get_rank(), dist.get_world_size(), []
    hosts[rank].enter()
    store = dist.FileStore(f"{scratch}/store", -1)
    with spaces.Spaces(store=store, rank=rank, world_size=size) as space:
        for shards, replicas in cases:
            box = Box((rank % shards * count,), (count,))
            state = {"x": BoxShard((shards * count,), box, torch.ones(count))}
            root = f"{scratch}/{shards}-{replicas}"
            with spaces.Checkpoints(root, space=space, replicas=replicas) as checkpoints:
                for step in range(3):
                    dist.barrier()
                    before, started = hosts[rank].host.sent_bytes(), time.perf_counter()
                    checkpoints.save_async(state, step, persist=False).result()
                    seconds = time.perf_counter() - started
                    dist.barrier()
                    sent = hosts[rank].host.sent_bytes() - before
            found.append((sent, seconds))
    return found


def traffic(smoke: bool) -> Table:
    """Three hosts with one rank each. The bytes are those that the host's link has counted."""
    share = 4 << 20 if smoke else 240_000_000
    # The number of shards and of replicas, and how many times a host should send its share.
    cases = {(3, 0): 0, (3, 1): 1, (3, 2): 2, (1, 1): 0}
    with machines(3, 8 * share) as hosts, tempfile.TemporaryDirectory() as scratch:
        ranks = spaces.dist_run(_replicate, 3, (hosts, scratch, share // 4, list(cases)))
    header = ["State", "Replicas", "Share", "Bytes that leave a host", "Safe after", "Target"]
    table = Table(header, [])
    for ((shards, replicas), times), found in zip(cases.items(), zip(*ranks)):
        sent, seconds = map(max, zip(*found))
        # The packets' headers and the ranks' messages count too.
        verdict = "met" if sent < (times * 1.05 + 0.02) * share else "**missed**"
        layout = "sharded" if shards > 1 else "the same on all hosts"
        figures = f"{share / 1e6:.0f} MB", f"{sent / 1e6:.2f} MB", duration(seconds)
        table.rows.append([layout, str(replicas), *figures, f"{times}x its share, {verdict}"])
    return table

"""Work that competes: with a Python loop for the GIL, and with slow readers for a snapshot."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from uuid import uuid4

import torch
import torch.distributed as dist

import spaces
from benchmarks.harness import Contenders, Row, State, Timings, race, race_reads
from benchmarks.reads import busy_turn, small_tensors
from spaces_client.routes.base import ReadAttempt
from spaces_core.faults import inject
from spaces_server.services.standby import IDLE_SECONDS

_IDLE, _TWO_TURNS = "no loop", "two such pulls, one after the other"
# The seconds between a loop's system calls.
_USUAL, _TIGHT = 0.002, 0.00025
# How many times a slow pull reports its progress.
_SLICES = 20
_WAYS = ("clear", "stream", False), ("encrypted", "stream", True), ("grpc", "grpc", False)


def _loop(period: float, goes_on: Callable[[], object]) -> None:
    """Run Python, and let go of the GIL for one short system call in each period."""
    while goes_on():
        until = time.perf_counter() + period
        while time.perf_counter() < until:
            pass
        os.stat("/")


def _beside_loop(work: Callable[[], object]) -> None:
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        _loop(_USUAL, lambda: not future.done())
        future.result()


def _let_idle(_: str) -> None:
    """Have each read find its holder on standby, with Python's own switch interval."""
    time.sleep(1.25 * IDLE_SECONDS)


def _access(space: spaces.Spaces | None) -> tuple[str, str]:
    """The address and the token of rank 1's space."""
    access = [space and space.address, space and space.token]
    dist.broadcast_object_list(access, 1)
    return str(access[0]), str(access[1])


def _publish(stack: ExitStack, sources: State, tls: bool = False) -> tuple[str, str]:
    if dist.get_rank() == 0:
        return _access(None)
    space = stack.enter_context(spaces.Spaces(uuid4().hex, world_size=1, tls=tls))
    space.register_state_dict(sources)
    return _access(space)


def _large_reads(mib: int, rounds: int) -> Timings:
    sources = {"x": torch.arange(mib << 18, dtype=torch.int32)}
    targets = {"x": torch.zeros_like(sources["x"])}
    reader, holder = Contenders(), Contenders()
    with ExitStack() as stack:
        beside_busy, spin = busy_turn(stack)
        for name, route, tls in _WAYS:
            connected = spaces.connect(*_publish(stack, sources, tls), routes=[route])
            reader[name] = partial(stack.enter_context(connected).pull, targets)
            reader[f"{name}, reader"] = partial(_beside_loop, reader[name])
        for name, period in ("clear", _TIGHT), *((name, _USUAL) for name, *_ in _WAYS):
            reader[f"{name}, {period}"] = partial(beside_busy, reader[name])
            holder[f"{name}, {period}"] = partial(spin, partial(_loop, period))
        return race_reads(reader, holder, rounds, sources, targets, _let_idle)


def _first_reads(rounds: int) -> Timings:
    """A new reader makes each kind of call: for the roster, the manifest, a pin and the bytes."""
    sources, targets = small_tensors(100)
    with ExitStack() as stack:
        access = _publish(stack, sources)
        beside_busy, spin = busy_turn(stack)

        def read() -> None:
            with spaces.connect(*access, routes=["stream"]) as reader:
                reader.pull(targets, version=0)

        reader: Contenders = {_IDLE: read, "loop": partial(beside_busy, read)}
        holder: Contenders = {"loop": partial(spin, partial(_loop, _USUAL))}
        return race_reads(reader, holder, rounds, sources, targets, _let_idle)


def _saves(count: int, rounds: int) -> Timings:
    sources, targets = small_tensors(count)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [scratch]
        dist.broadcast_object_list(folders)
        paths: list[Path] = []

        def save(beside_loop: bool) -> None:
            paths.append(Path(folders[0], str(len(paths))))
            future = spaces.save_async(sources, paths[-1])
            # With a loop on each of two cores, the save would lack a core rather than the GIL.
            if beside_loop and dist.get_rank() == 0:
                _loop(_USUAL, lambda: not future.done())
            future.result()

        timings = race({_IDLE: partial(save, False), "loop": partial(save, True)}, rounds)
        spaces.load(targets, paths[-1])
        dist.barrier()
    if not all(map(torch.equal, sources.values(), targets.values())):
        raise RuntimeError("a save wrote other bytes")
    return timings


def _beside_loops(mib: int, count: int, rounds: int) -> tuple[Timings, Timings, Timings]:
    return _large_reads(mib, rounds), _first_reads(rounds), _saves(count, rounds)


def beside_loops(smoke: bool) -> list[Row]:
    mib, count, rounds = (4, 10, 2) if smoke else (256, 1000, 5)
    large, first, saves = spaces.dist_run(_beside_loops, 2, (mib, count, rounds))[0]

    def read(work: str, way: str, busy: object, target: float | None = None) -> Row:
        timings = {"loop": large[f"{way}, {busy}"], _IDLE: large[way]}
        return Row.of(work, timings, "loop", _IDLE, target, mib << 20)

    return [
        read(f"{mib} MiB on `stream`, holder makes a system call every 2 ms", "clear", _USUAL, 0.5),
        read("The same, every 0.25 ms", "clear", _TIGHT, 0.5),
        read("The same, every 2 ms in the reader", "clear", "reader", 0.5),
        read("Encrypted, every 2 ms in the holder", "encrypted", _USUAL, 0.5),
        read("Encrypted, every 2 ms in the reader", "encrypted", "reader", 0.5),
        read("On `grpc`, every 2 ms in the holder", "grpc", _USUAL, 0.5),
        read("On `grpc`, every 2 ms in the reader", "grpc", "reader", 0.5),
        Row.of("Connect, pin and pull 100 tensors, holder in such a loop", first, "loop", _IDLE),
        Row.of(f"`save_async` of {count:,} tensors beside such a loop", saves, "loop", _IDLE),
    ]


def _slow_down(seconds: float, attempt: ReadAttempt) -> None:
    """Stand in for a link on which a whole attempt takes this long."""
    report, total = attempt.progress, sum(tensor.nbytes for tensor in attempt.tensors)

    def progress(nbytes: int, filled: int | None = None) -> None:
        for done in range(0, nbytes, total // _SLICES):
            part = min(total // _SLICES, nbytes - done)
            time.sleep(seconds * part / total)
            report(part)

    attempt.progress = progress  # type: ignore[method-assign]


def _slow_readers(count: int, seconds: float, rounds: int) -> Timings:
    """The readers start one after another and keep pulling, so newcomers compete with waiters."""
    weights = torch.zeros(1 << 18)
    if dist.get_rank() == 1:
        with spaces.Spaces(world_size=1) as space:
            _access(space)
            ended = dist.barrier(async_op=True)
            while not ended.is_completed():
                version = space.version + 1
                space.snapshot({"w": weights.fill_(version)}, version=version)
                time.sleep(seconds / 20)
        return {}
    access, is_over = _access(None), threading.Event()

    def timed_pull(reader: spaces.Reader) -> float:
        target = {"w": torch.empty_like(weights)}
        report = reader.pull(target)
        if not torch.all(target["w"] == report.version):
            raise RuntimeError("a pull delivered other bytes")
        return report.seconds

    def slowest_pull(index: int) -> float:
        time.sleep(seconds * index / count)
        slowest = timed_pull(readers[index])
        while not is_over.is_set():
            slowest = max(slowest, timed_pull(readers[index]))
        return slowest

    timings: Timings = {"slowest": [], _TWO_TURNS: []}
    with ExitStack() as stack:
        connect = partial(spaces.connect, *access, routes=["stream"])
        readers = [stack.enter_context(connect()) for _ in range(count)]
        pool = stack.enter_context(ThreadPoolExecutor(count))
        stack.enter_context(inject("read.attempt", partial(_slow_down, seconds)))
        for _ in range(rounds):
            timings[_TWO_TURNS].append(2 * timed_pull(readers[0]))
            is_over.clear()
            pulls = pool.map(slowest_pull, range(count))
            time.sleep(4 * seconds)
            is_over.set()
            timings["slowest"].append(max(pulls))
    dist.barrier()
    return timings


def slow_readers(smoke: bool) -> list[Row]:
    count, seconds, rounds = (3, 0.05, 2) if smoke else (20, 1.0, 2)
    timings = spaces.dist_run(_slow_readers, 2, (count, seconds, rounds))[0]
    work = f"The slowest pull of {count} slow readers of a snapshot"
    return [Row.of(work, timings, "slowest", _TWO_TURNS, 0.7)]

"""Reads by rank 0 from rank 1: one large tensor, one small one, and a batch of many."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import bare_grpc, rivals
from benchmarks.harness import Contenders, Row, State, Timings, extra_mib, race_reads
from spaces import Spaces, dist_run

_ROUTES = ("mapped", "direct", "stream", "grpc")
_SMALL_READS = 500
_LOOP_READS = 4
COPY_LOOP = "local loop of `copy_`"


def _open(stack: ExitStack, sources: State) -> dict[str, Spaces]:
    """A space for each route, in which rank 1 has published the sources or their snapshot."""
    spaces = {route: stack.enter_context(Spaces(route, routes=[route])) for route in _ROUTES}
    for route, space in spaces.items() if dist.get_rank() == 1 else ():
        (space.snapshot if route == "mapped" else space.register_state_dict)(sources)
    return spaces


def _plain_loop(goes_on: Callable[[], object]) -> None:
    while goes_on():
        pass


def busy_turn(
    stack: ExitStack,
) -> tuple[Callable[[Callable[[], object]], None], Callable[..., None]]:
    """The two halves of a turn during which the holder runs a loop until the reader is done."""
    path = [os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "flag")]
    dist.broadcast_object_list(path)
    flag = torch.from_file(path[0], shared=True, size=1, dtype=torch.uint8).numpy().data

    def read(work: Callable[[], object]) -> None:
        while not flag[0]:
            pass
        work()
        flag[0] = 0

    def spin(loop: Callable[[Callable[[], object]], None] = _plain_loop) -> None:
        flag[0] = 1
        loop(lambda: flag[0])

    return read, spin


def _large(mib: int, rounds: int) -> tuple[Timings, dict[str, float]]:
    source = torch.arange(mib << 18, dtype=torch.int32)
    out, reads = torch.zeros_like(source), dist.get_rank() == 0
    sources, targets = {"x": source}, {"x": out}
    with ExitStack() as stack:
        views = {route: space.get_tensor("x") for route, space in _open(stack, sources).items()}
        reader: Contenders = {route: partial(view.local_copy, out) for route, view in views.items()}
        extra = {route: extra_mib(reader[route] if reads else int) for route in _ROUTES}
        port = [0]
        if not reads:
            server, port[0] = bare_grpc.serve(source.numpy().data.cast("B"))
            stack.callback(lambda: server.stop(5).wait())
        dist.broadcast_object_list(port, src=1)
        channel = stack.enter_context(bare_grpc.dial(port[0]))
        beside_busy, spin = busy_turn(stack)
        reader |= {
            "new tensor": lambda: targets.update(x=views["direct"].local_copy()),
            "in a loop": lambda: targets.update(x=views["direct"].local_copy()),
            "`clone()`": lambda: targets.update(x=source.clone()),
            "busy direct": partial(beside_busy, reader["direct"]),
            "busy stream": partial(beside_busy, reader["stream"]),
            "memcpy": partial(ctypes.memmove, out.data_ptr(), source.data_ptr(), source.nbytes),
            "gloo": partial(dist.recv, out, 1),
            "bare gRPC": partial(bare_grpc.fetch, channel, out.numpy().data.cast("B")),
            **rivals.contenders(stack, sources, targets),
        }
        holder = {"gloo": partial(dist.send, source, 0), "busy direct": spin, "busy stream": spin}

        def prepare(name: str) -> None:
            # A hypervisor may take back pages that lie free, and be slow to supply them again.
            for _ in range(_LOOP_READS if name == "in a loop" else 0):
                views["direct"].local_copy()

        return race_reads(reader, holder, rounds, sources, targets, prepare), extra


def large(smoke: bool) -> list[Row]:
    mib, rounds = (4, 2) if smoke else (256, 31)
    (timings, reader), (_, holder) = dist_run(_large, 2, (mib, rounds))
    timings["idle holder"], timings["idle holder, `stream`"] = timings["direct"], timings["stream"]
    for route in _ROUTES:
        extra = f"reader {reader[route]:.0f}, holder {holder[route]:.0f}"
        print(f"Extra MiB on {route}: {extra}", file=sys.stderr)
    same_host = f"{mib} MiB, same host"
    lines = [
        (f"{mib} MiB snapshot, same host", "mapped", "memcpy", 1.3),
        (f"{mib} MiB snapshot, same host", "mapped", "Ray", None),
        (f"{same_host}, into `out=`", "direct", "memcpy", 0.8),
        *((f"{same_host}, into `out=`", "direct", b, None) for b in ("Ray", "gloo", "torch.rpc")),
        (f"{same_host}, into a new tensor", "new tensor", "memcpy", 0.4),
        (f"{same_host}, into a new tensor", "new tensor", "`clone()`", None),
        (f"{same_host}, into a new tensor, fifth read in a row", "in a loop", "memcpy", None),
        (f"{same_host}, holder busy in Python", "busy direct", "idle holder", 0.8),
        (f"{mib} MiB on `stream`", "stream", "gloo", 1.0),
        (
            f"{mib} MiB on `stream`, holder busy in Python",
            "busy stream",
            "idle holder, `stream`",
            0.5,
        ),
        (f"{mib} MiB on `grpc`", "grpc", "bare gRPC", 0.7),
    ]
    return [Row.of(w, timings, c, b, t, mib << 20) for w, c, b, t in lines if b in timings]


def _small(rounds: int, reads: int) -> Timings:
    source, out, ping = torch.arange(1024.0), torch.zeros(1024), torch.zeros(1)

    def repeat(*steps: Callable[[], object]) -> None:
        for _ in range(reads):
            for step in steps:
                step()

    with ExitStack() as stack:
        reader: Contenders = {
            route: partial(repeat, partial(space.get_tensor("x").local_copy, out))
            for route, space in _open(stack, {"x": source}).items()
            if route != "grpc"
        }
        gloo = "gloo round trip"
        reader[gloo] = partial(repeat, partial(dist.send, ping, 1), partial(dist.recv, out, 1))
        answer = partial(repeat, partial(dist.recv, ping, 0), partial(dist.send, source, 0))
        timings = race_reads(reader, {gloo: answer}, rounds, {"x": source}, {"x": out})
    return {name: [total / reads for total in totals] for name, totals in timings.items()}


def small(smoke: bool) -> list[Row]:
    timings = dist_run(_small, 2, (2, 5) if smoke else (15, _SMALL_READS))[0]
    return [
        Row.of("4 KiB warm read, same host", timings, "direct", "gloo round trip", 2.0),
        Row.of("4 KiB warm read on `stream`", timings, "stream", "gloo round trip", 0.7),
    ]


def small_tensors(count: int) -> tuple[State, State]:
    """Sources of 16 KiB each, and their targets."""
    sources = {f"w{index}": torch.arange(4096.0) + index for index in range(count)}
    return sources, {name: torch.zeros(4096) for name in sources}


def copy_loop(sources: State, targets: State) -> Callable[[], None]:
    pairs = [(targets[name], sources[name]) for name in sources]

    def loop() -> None:
        for target, source in pairs:
            target.copy_(source)

    return loop


def _many(count: int, rounds: int) -> Timings:
    sources, targets = small_tensors(count)
    module = torch.nn.Module()
    for name, target in targets.items():
        module.register_buffer(name, target)

    with ExitStack() as stack:
        spaces = _open(stack, sources)
        reader: Contenders = {
            **{route: partial(spaces[route].pull, targets) for route in _ROUTES if route != "grpc"},
            "module": partial(spaces["direct"].pull, module),
            COPY_LOOP: copy_loop(sources, targets),
            **rivals.contenders(stack, sources, targets),
        }
        return race_reads(reader, {}, rounds, sources, targets)


def many(smoke: bool) -> list[Row]:
    count, rounds = (20, 2) if smoke else (2000, 31)
    timings, work = dist_run(_many, 2, (count, rounds))[0], f"{count:,} x 16 KiB warm pull"
    lines = [
        (f"{work}, same host", "direct", COPY_LOOP, 0.7),
        (f"{work}, same host", "direct", "Ray", 3.0),
        (f"{work}, same host", "direct", "torch.rpc", None),
        (f"{work} of a snapshot, same host", "mapped", "Ray", None),
        (f"{work} into a module, same host", "module", COPY_LOOP, None),
        (f"{work} on `stream`", "stream", "torch.rpc", None),
    ]
    return [Row.of(w, timings, c, b, t) for w, c, b, t in lines if b in timings]

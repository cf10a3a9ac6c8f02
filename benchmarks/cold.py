"""What a job pays off the warm path: a first pull, a new snapshot, a wait, and an unread update."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import Row, Timings, race, race_reads
from benchmarks.reads import COPY_LOOP, copy_loop, small_tensors
from spaces import Spaces, dist_run

_WARM = "warm pull"
_WAIT_SECONDS = 2.0
_UPDATES = 10


def _first(count: int, rounds: int) -> Timings:
    """Each turn has a new space, so that neither side has anything cached."""
    sources, targets = small_tensors(count)
    with ExitStack() as stack:
        spaces: list[Spaces] = []

        def reopen(name: str) -> None:
            if name == "first":
                stack.close()
                spaces[:] = [stack.enter_context(Spaces())]
                if dist.get_rank() == 1:
                    spaces[0].register_state_dict(sources)

        reader = {"first": lambda: spaces[0].pull(targets), COPY_LOOP: copy_loop(sources, targets)}
        return race_reads(reader, {}, rounds, sources, targets, reopen, reopen)


def _snapshots(count: int, rounds: int, routes: list[str] | None) -> Timings:
    sources, targets = small_tensors(count)
    with Spaces(routes=routes) as space:

        def renew(name: str) -> None:
            """Each turn follows a pull and a snapshot, and a warm one the same in reverse."""
            steps = [partial(space.snapshot, sources), partial(space.pull, targets)]
            for rank in (1, 0) if name == _WARM else (0, 1):
                if dist.get_rank() == rank:
                    steps[1 - rank]()
                dist.barrier()
            if name == "known" and dist.get_rank() == 0:
                space.names()
            dist.barrier()
            for target in targets.values():
                target.zero_()

        renew(_WARM)
        reader = dict.fromkeys(("new", "known", _WARM), partial(space.pull, targets))
        return race_reads(reader, {}, rounds, sources, targets, renew, renew)


def _waits(count: int, rounds: int, seconds: float) -> Timings:
    """From the moment at which the version appears. Both processes read one clock."""
    sources, targets = small_tensors(count)
    timings: Timings = {"waited": [], _WARM: []}
    with Spaces() as space:
        if space.rank == 1:
            space.register_state_dict(sources)
        for version in range(1, rounds + 2):
            moment = torch.zeros(1, dtype=torch.float64)
            if space.rank == 1:
                time.sleep(seconds)
                with space.update():
                    sources["w0"].fill_(version)
                moment += time.perf_counter()
            else:
                space.pull(targets, min_version=version)
                ended = time.perf_counter()
                if targets["w0"][0] != version:
                    raise RuntimeError("a pull delivered other bytes")
            dist.broadcast(moment, 1)
            if space.rank == 0:
                # A tiny pull can end before the trainer gets to read the clock.
                timings["waited"].append(max(ended - moment.item(), 1e-6))
                timings[_WARM].append(space.pull(targets).seconds)
            dist.barrier()
    return {name: found[1:] for name, found in timings.items()}


def _updates(count: int, rounds: int) -> Timings:
    sources, _ = small_tensors(count)

    def update(space: Spaces) -> None:
        for _ in range(_UPDATES):
            with space.update():
                pass

    with Spaces("singly") as singly, Spaces("together") as together:
        together.register_state_dict(sources)
        for name, tensor in sources.items():
            singly.register(name, tensor)
        turns: dict[str, Callable[[], object]] = {
            "singly": partial(update, singly),
            "a state dict": partial(update, together),
        }
        return {name: [t / _UPDATES for t in times] for name, times in race(turns, rounds).items()}


def _pulls(count: int, rounds: int, seconds: float) -> list[Timings]:
    snapshots = (_snapshots(count, rounds, routes) for routes in (None, ["stream"]))
    return [_first(count, rounds), *snapshots, _waits(count, max(2, rounds // 2), seconds)]


def cold(smoke: bool) -> list[Row]:
    count, rounds, seconds = (20, 2, 0.1) if smoke else (2000, 21, _WAIT_SECONDS)
    first, snapshot, streamed, waits = dist_run(_pulls, 2, (count, rounds, seconds))[0]
    (updates,), work = dist_run(_updates, 1, (count, rounds)), f"{count:,} x 16 KiB"
    return [
        Row.of(f"{work} first pull, same host", first, "first", COPY_LOOP, 0.1),
        Row.of(f"{work} after a new snapshot, same host", snapshot, "new", _WARM, 0.9),
        Row.of(f"{work} after a new snapshot, on `stream`", streamed, "new", _WARM, 0.8),
        Row.of("The same, once the reader has heard of it", streamed, "known", _WARM),
        Row.of(f"{work} after a wait of {seconds:g} s, same host", waits, "waited", _WARM, 0.8),
        Row.of(
            f"Empty `update()`, {count:,} registered singly",
            updates,
            "singly",
            "a state dict",
            0.95,
        ),
    ]

"""`verify` beside a pull and a comparison, and `follow` beside a loop of pulls."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import Contenders, Row, State, Timings, race
from spaces import PullReport, Reader, Spaces, connect, dist_run

_ROUTES = {"on one host": None, "over a socket": ["stream"]}
_KINDS = "snapshot", "live"
_BY_PULL, _BY_HAND = "a pull and torch.equal", "a loop of pull(newer_than=)"


def _state(count: int, kib: int) -> State:
    torch.manual_seed(0)
    return {f"w{index}": torch.rand(kib, 512).bfloat16() for index in range(count)}


def _meet(space: Spaces | None) -> tuple[str, str]:
    access = [space and space.address, space and space.token]
    dist.broadcast_object_list(access, 1)
    return str(access[0]), str(access[1])


def _pull_and_compare(reader: Reader, prefix: str, scratch: State, target: State) -> None:
    reader.pull(scratch, prefix)
    if not all(map(torch.equal, scratch.values(), target.values())):
        raise RuntimeError("a pull delivered other bytes")


def _proofs(count: int, kib: int, rounds: int) -> Timings:
    state, contenders = _state(count, kib), Contenders()
    ways = [(kind, way) for kind in _KINDS for way in (*_ROUTES, "verify")]
    if dist.get_rank() == 1:
        with Spaces(world_size=1) as space:
            space.register_state_dict(state, "live.")
            space.snapshot(state, "snapshot.")
            _meet(space)
            return race({f"{kind} {way}": int for kind, way in ways}, rounds)
    access, scratch = _meet(None), {name: torch.zeros_like(one) for name, one in state.items()}
    for kind, way in ways:
        reader = connect(*access, routes=_ROUTES.get(way))
        work = partial(_pull_and_compare, reader, f"{kind}.", scratch, state)
        verify = partial(reader.verify, state, prefix=f"{kind}.")
        contenders[f"{kind} {way}"] = verify if way == "verify" else work
    return race(contenders, rounds)


def _by_hand(reader: Reader, target: State, prefix: str) -> Iterator[PullReport]:
    report = None
    while True:
        report = reader.pull(target, prefix, newer_than=report)
        yield report


def _lags(count: int, kib: int, rounds: int) -> Timings:
    """From the start of a snapshot until a reader that was waiting for it has it."""
    state, names = _state(count, kib), ("follow", _BY_HAND)

    def publish(name: str) -> None:
        # The reader is given time to start waiting, which both contenders pay alike.
        time.sleep(0.002)
        space.snapshot(state, name, version=space.version + 1)

    if dist.get_rank() == 1:
        with Spaces(world_size=1) as space:
            _meet(space)
            return race({name: partial(publish, name) for name in names}, rounds)
    with connect(*_meet(None)) as reader:
        loops = reader.follow(state, prefix="follow"), _by_hand(reader, state, _BY_HAND)
        return race({name: loop.__next__ for name, loop in zip(names, loops)}, rounds)


def proofs_and_lags(smoke: bool) -> list[Row]:
    rows, rounds = [], 2 if smoke else 7
    for count, kib in [(4, 16)] if smoke else [(32, 16 << 10), (2000, 16)]:
        model = f"{count:,} tensors of {kib:,} KiB"
        timings = dist_run(_proofs, 2, (count, kib, rounds))[0]
        for kind in _KINDS:
            for way in _ROUTES:
                pair = {"verify": timings[f"{kind} verify"], _BY_PULL: timings[f"{kind} {way}"]}
                rows.append(Row.of(f"Verify {model}, {kind}, {way}", pair, "verify", _BY_PULL))
        lags = dist_run(_lags, 2, (count, kib, 2 * rounds))[0]
        rows.append(Row.of(f"Snapshot and follow {model}", lags, "follow", _BY_HAND))
    return rows

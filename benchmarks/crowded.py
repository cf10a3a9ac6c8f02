"""Calls on four small tensors, in a space that holds many others and in one that holds none."""

from __future__ import annotations

import itertools
import tempfile
from contextlib import ExitStack
from functools import partial

import torch

import spaces
from benchmarks.harness import Contenders, Row, State, Timings, race

_PREFIX, _CROWDED, _ALONE = "small.", "crowded", "no other tensors"


def _calls(stack: ExitStack, name: str, others: int) -> Contenders:
    small = {f"w{index}": torch.rand(64, 64) for index in range(4)}
    space = stack.enter_context(spaces.Spaces(name))
    space.register_state_dict({f"other.{index}": torch.zeros(4) for index in range(others)})
    space.register_state_dict(small, _PREFIX)
    reader = stack.enter_context(spaces.connect(space.address, space.token))
    folder, numbers = stack.enter_context(tempfile.TemporaryDirectory()), itertools.count()

    def new_target() -> State:
        return {key: torch.empty_like(tensor) for key, tensor in small.items()}

    def checked(found: State) -> None:
        if not all(torch.equal(found[key], small[key]) for key in small):
            raise RuntimeError("a read delivered other bytes")

    def pull(target: State) -> None:
        reader.pull(target, _PREFIX)
        checked(target)

    def load() -> None:
        target = new_target()
        spaces.load(target, reader, prefix=_PREFIX)
        checked(target)

    def pin() -> None:
        with reader.pin(_PREFIX) as pinned:
            checked(dict(pinned.items()))

    def register_and_read() -> None:
        key = f"new.{next(numbers)}"
        space.register(key, small["w0"])
        reader.get_tensor(key).local_copy()

    def update() -> None:
        with space.update():
            pass

    return {
        "A warm `pull`": partial(pull, new_target()),
        "A `pull` into a new target": lambda: pull(new_target()),
        "`load` from a reader": load,
        "`verify`": partial(reader.verify, small, prefix=_PREFIX),
        "`wait`": partial(reader.wait, _PREFIX),
        "`pin` and `items`": pin,
        "`register`, and a read of that tensor": register_and_read,
        "`save` through the space": partial(spaces.save, small, folder, space),
        "`snapshot`": partial(space.snapshot, small, "frozen."),
        "An empty `update`": update,
    }


def _rank(others: int, rounds: int) -> dict[str, Timings]:
    with ExitStack() as stack:
        crowded, alone = _calls(stack, "crowded", others), _calls(stack, "alone", 0)
        return {
            work: race({_CROWDED: crowded[work], _ALONE: alone[work]}, rounds) for work in crowded
        }


def beside_other_tensors(smoke: bool) -> list[Row]:
    found = spaces.dist_run(_rank, 1, (10, 2) if smoke else (30_000, 15))[0]
    return [Row.of(work, timings, _CROWDED, _ALONE) for work, timings in found.items()]

"""Weight sync as an RL job does it: the ranks of a generator pull as a group."""

from __future__ import annotations

from functools import partial

import torch
import torch.distributed as dist

from benchmarks.harness import Contenders, Row, State, Timings, race, slowest
from spaces import Spaces, connect, dist_run

_MEMBERS = 4
_APART = "separate pulls"


def _model(count: int, mib: int) -> State:
    return {f"w{index}": torch.rand(mib << 10, 256) for index in range(count)}


def _groups(count: int, mib: int, rounds: int) -> Timings:
    """The last rank is the trainer. Each of the others pulls its rows of every tensor."""
    torch.manual_seed(0)
    state, rank = _model(count, mib), dist.get_rank()
    group, access = dist.new_group(range(_MEMBERS)), ["", ""]
    names = [f"{kind}{way}" for kind in ("live.", "frozen.") for way in ("group", _APART)]
    if rank == _MEMBERS:
        with Spaces(world_size=1) as space:
            space.register_state_dict(state, "live.")
            space.snapshot(state, "frozen.")
            dist.broadcast_object_list([space.address, space.token], _MEMBERS)
            return race(dict.fromkeys(names, int), rounds)
    dist.broadcast_object_list(access, _MEMBERS)
    expected = {name: tensor.chunk(_MEMBERS)[rank] for name, tensor in state.items()}
    target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}

    def check(name: str) -> None:
        if not all(torch.equal(target[key], expected[key]) for key in target):
            raise RuntimeError(f"{name} delivered other bytes")
        torch._foreach_zero_(list(target.values()))

    with connect(access[0], access[1]) as reader:
        contenders: Contenders = {}
        for kind in ("live.", "frozen."):
            mapping = {key: reader.get_tensor(kind + key).chunk(_MEMBERS)[rank] for key in target}
            pull = partial(reader.pull, target, mapping=mapping)
            contenders |= {f"{kind}group": partial(pull, group=group), kind + _APART: pull}
        return race(contenders, rounds, check=check)


def sync(smoke: bool) -> list[Row]:
    count, mib, rounds = (2, 1, 2) if smoke else (64, 16, 15)
    groups = slowest(dist_run(_groups, _MEMBERS + 1, (count, mib, rounds)))
    rows, size = [], count * mib
    for kind, what in ("live.", "live"), ("frozen.", "snapshot"):
        timings = {way: groups[kind + way] for way in ("group", _APART)}
        work = f"Group pull by {_MEMBERS} ranks, {size:,} MiB in all, {what}"
        rows.append(Row.of(work, timings, "group", _APART, 0.8))
    return rows

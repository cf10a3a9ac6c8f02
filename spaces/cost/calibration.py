"""Measures a cluster's figures by timing real pulls on a live space."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from spaces.cost.cluster import BYTES_PER_GBIT, Cluster
from spaces.cost.inputs import whole_number
from spaces_core.errors import LayoutError
from spaces_core.limits import INTERNAL_PREFIX

if TYPE_CHECKING:
    import torch

    from spaces.space import Spaces

_SMALL_TRANSFERS = 256
_SMALL_BYTES = 256


def calibrate(
    space: Spaces, nbytes: int = 256 << 20, rounds: int = 5, device: torch.device | str = "cpu"
) -> Cluster:
    """Measure the `Cluster` on which a space runs, by timing pulls over each kind of link.

    Every rank calls this, and all get the same result. The ranks pull at the same time, as in a
    weight sync, so the figures include their competition for cores, memory and the network. A kind
    of link that the space lacks keeps its default bandwidth. Nothing stays published afterwards.

    Args:
        space: This rank's space.
        nbytes: The size of each timed pull. A rank allocates twice as much.
        rounds: How often each pull is timed. The median counts.
        device: Where the tensors lie.
    """
    import torch

    from spaces.collectives import barrier
    from spaces.space import Spaces, rank_of

    if not isinstance(space, Spaces):
        raise LayoutError("calibrate publishes probes, so every rank must call it on its Spaces.")
    nbytes = whole_number(nbytes, "nbytes", least=1 << 20)
    rounds = whole_number(rounds, "rounds")
    by_host: dict[str, list[int]] = {}
    for member in rank_of(space).roster.members:
        by_host.setdefault(member.host, []).append(member.rank)
    hosts = list(by_host.values())
    # Use ordinary tensors, as weights are. Huge pages would make the links look faster.
    probe, out = (torch.ones(nbytes, dtype=torch.uint8, device=device) for _ in range(2))
    slowest = partial(_slowest, space, rounds)
    rates, overheads = {}, []
    space.register(_probe_name(space.rank), probe)
    try:
        for link, partner in _partners(hosts, space.rank).items():
            overhead = slowest(_pull(space, partner, out, _SMALL_TRANSFERS, _SMALL_BYTES))
            overheads.append(overhead / _SMALL_TRANSFERS)
            seconds = slowest(_pull(space, partner, out, 1, nbytes))
            rates[link] = nbytes / seconds / BYTES_PER_GBIT
        barrier(space)
    finally:
        space.unregister(_probe_name(space.rank))
    return Cluster(max(map(len, hosts)), transfer_seconds=statistics.mean(overheads), **rates)


def _probe_name(rank: int) -> str:
    return f"{INTERNAL_PREFIX}calibrate/{rank}"


def _partners(hosts: list[list[int]], rank: int) -> dict[str, int | None]:
    """For each kind of link in the space, the rank that this rank reads over it, or None."""
    at = next(at for at, ranks in enumerate(hosts) if rank in ranks)
    near, far, place = hosts[at], hosts[(at + 1) % len(hosts)], hosts[at].index(rank)
    partners: dict[str, int | None] = {"local_gbits": rank}
    if max(map(len, hosts)) > 1:
        partners["intra_host_gbits"] = near[(place + 1) % len(near)] if len(near) > 1 else None
    if len(hosts) > 1:
        # Where hosts differ in size, two readers of one rank would each see half its speed.
        partners["inter_host_gbits"] = far[place] if place < len(far) else None
    return partners


def _pull(
    space: Spaces, partner: int | None, out: torch.Tensor, count: int, size: int
) -> Callable[[], object]:
    """A function that pulls `count` ranges of `size` bytes from the partner's probe."""
    if partner is None:
        return lambda: None
    probe = space.get_tensor(_probe_name(partner))
    parts = {str(at): slice(at * size, (at + 1) * size) for at in range(count)}
    target = {name: out[part] for name, part in parts.items()}
    return partial(space.pull, target, mapping={name: probe[part] for name, part in parts.items()})


def _slowest(space: Spaces, rounds: int, work: Callable[[], object]) -> float:
    """The median over the rounds of the slowest rank's seconds. An extra first round plans."""
    import torch

    from spaces.collectives import all_gather, barrier

    seconds = []
    for _ in range(rounds + 1):
        barrier(space)
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    by_rank = all_gather(space, torch.tensor([seconds[1:]], dtype=torch.float64, device="cpu"))
    return float(by_rank.amax(dim=0).median())

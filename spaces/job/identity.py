"""Finds this process's rank, its world size and the store in which the ranks meet."""

from __future__ import annotations

import os
import socket
from datetime import timedelta
from numbers import Integral
from typing import NamedTuple

import torch.distributed as dist

from spaces.job.environment import LOOPBACK, Launch, find_launch
from spaces_core.arguments import expect
from spaces_core.errors import PeerUnavailableError, SettingError

# The stores stay for good, because slower ranks may need rank 0's after its space has closed.
_stores: dict[tuple[str | None, int, int], dist.Store] = {}


class JobIdentity(NamedTuple):
    """This process's place in its job, and the store in which the job's ranks meet."""

    rank: int
    world_size: int
    store: dist.Store

    def store_host(self) -> str | None:
        """The host of the rendezvous store, or else of the launcher's store, if either is known."""
        store = self.store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def find_job(
    group: dist.ProcessGroup | None,
    rank: int | None,
    world_size: int | None,
    store: dist.Store | None,
    timeout: float,
) -> JobIdentity:
    """Find the job from the arguments, or else the process group, or else the launcher."""
    expect(rank, Integral, "rank", optional=True)
    expect(world_size, Integral, "world_size", optional=True)
    if not hasattr(store, "compare_set"):
        expect(store, dist.Store, "store", optional=True)
    explicit = world_size == 1 or (store is not None and None not in (rank, world_size))
    if group is not None or (dist.is_initialized() and not explicit):
        return _from_group(group, rank, world_size, store)
    if world_size == 1:
        rank = rank or 0
    launch = Launch() if explicit else find_launch()
    rank = launch.rank if rank is None else rank
    world_size = launch.world_size if world_size is None else world_size
    if rank is None and world_size in (None, 1) and store is None:
        rank, world_size = 0, 1
    if rank is None or world_size is None or not 0 <= rank < world_size:
        raise SettingError(
            f"rank={rank} and world_size={world_size} do not describe a rank of a job. Start the "
            "program with torchrun, srun or mpirun, or set RANK and WORLD_SIZE, or pass both to "
            "Spaces, with 0 <= rank < world_size."
        )
    if store is None:
        store = dist.HashStore() if world_size == 1 else _launcher_store(launch, rank, timeout)
    return JobIdentity(int(rank), int(world_size), store)


def _from_group(
    group: dist.ProcessGroup | None,
    rank: int | None,
    world_size: int | None,
    store: dist.Store | None,
) -> JobIdentity:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise SettingError("This process is not in `group`. Only its members may open the space.")
    job = JobIdentity(
        group.rank(), group.size(), group.get_group_store() if store is None else store
    )
    if rank not in (None, job.rank) or world_size not in (None, job.world_size):
        raise SettingError(
            f"rank={rank} and world_size={world_size} contradict the process group, where this is "
            f"rank {job.rank} of {job.world_size}. Leave them out, or pass a store as well."
        )
    return job


def _launcher_store(launch: Launch, rank: int, timeout: float) -> dist.Store:
    """Connect to the store that the launcher's variables name.

    Rank 0 hosts it, unless torchrun does.
    """
    host, port, prefix = launch.meeting_point()
    if (host, port, rank) not in _stores:
        serves = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        try:
            # A job on one host gets a socket on loopback. TCPStore would listen on every interface.
            private = socket.create_server((LOOPBACK, port)) if serves and host is None else None
            # multi_tenant lets a later init_process_group use the same port.
            _stores[host, port, rank] = dist.TCPStore(
                host or LOOPBACK,
                port,
                is_master=serves,
                timeout=timedelta(seconds=max(timeout, 1.0)),
                wait_for_workers=False,
                multi_tenant=True,
                master_listen_fd=private.detach() if private else None,
            )
        except (RuntimeError, OSError) as error:
            raise PeerUnavailableError(
                f"Rank {rank} cannot use the rendezvous store at {host or LOOPBACK}:{port}: "
                f"{error}. Check MASTER_ADDR and MASTER_PORT, and that rank 0 has started."
            ) from None
    store = _stores[host, port, rank]
    return dist.PrefixStore(prefix, store) if prefix else store

"""Starts torch.distributed under any launcher, on the right backend and device."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from spaces.job.environment import Launch, find_launch
from spaces.job.identity import find_job
from spaces.job.rendezvous import Rendezvous
from spaces_core.arguments import expect
from spaces_core.errors import PeerUnavailableError, SettingError
from spaces_core.threads.operation import check_timeout


@dataclass(frozen=True)
class Placement:
    """Where this process stands in its job."""

    rank: int
    world_size: int
    local_rank: int
    device: torch.device
    backend: str


def init_distributed(backend: str | None = None, timeout: float = 600.0) -> Placement:
    """Make the default process group from the launcher's variables, unless one exists.

    Every rank calls this once, before it makes its model. Without a launcher, the group has one
    rank. If there is an accelerator, the local rank's device becomes the current device. The result
    gives the rank, the world size, the device and the backend.

    Args:
        backend: The name of a `torch.distributed` backend. By default it is torch's choice for the
            device. With "gloo", the device is the CPU.
        timeout: The most seconds for the ranks to meet, and for each of the group's collectives.
    """
    expect(backend, str, "backend", optional=True)
    timeout, launch = check_timeout(timeout), find_launch()
    backend = backend and backend.lower()
    if dist.is_initialized():
        existing = str(dist.get_backend())
        if backend not in (None, existing):
            raise SettingError(
                f"The process group already runs on {existing}, not {backend}. Leave backend out, "
                "or call init_distributed() before anything else makes a group."
            )
        backend = existing
    elif backend and not all(dist.is_backend_available(n) for n in _names_in(backend)):
        raise SettingError(f"This torch has no backend {backend!r}. Leave backend out.")
    job = find_job(None, None, None, None, timeout)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no collectives of their own.
    if backend == "gloo" or accelerator is None or accelerator.type == "mps":
        accelerator = None
    local_rank = _local_rank(launch, job.rank, job.world_size, needed=accelerator is not None)
    device = torch.device("cpu")
    if accelerator is not None:
        # A launcher that gives each rank its own device shows it as number 0.
        device = torch.device(accelerator.type, local_rank % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device)
    backend = backend or dist.get_default_backend_for_device(device)
    if not dist.is_initialized():
        # The store may still hold the keys of a destroyed group, or of the run before a restart, so
        # the ranks agree on a fresh prefix. torchrun's restart count cannot serve as one, because
        # each agent counts only its own restarts.
        rendezvous = Rendezvous(job, None, timeout)
        rendezvous.introduce({})
        try:
            dist.init_process_group(
                backend,
                store=dist.PrefixStore(f"group-{rendezvous.id}", job.store),
                rank=job.rank,
                world_size=job.world_size,
                timeout=timedelta(seconds=timeout),
            )
        except RuntimeError as error:
            raise PeerUnavailableError(
                f"Rank {job.rank} of {job.world_size} could not join the {backend} process group: "
                f"{error}. Check that every rank has started and calls init_distributed()."
            ) from error
    return Placement(job.rank, job.world_size, local_rank, device, backend)


def _names_in(backend: str) -> list[str]:
    """The backends in a text that may name one for each device, as in "cpu:gloo,cuda:nccl"."""
    return [part.rpartition(":")[2].strip() for part in backend.split(",")]


def _local_rank(launch: Launch, rank: int, world_size: int, needed: bool) -> int:
    """The rank among this host's ranks. If a device is `needed`, a doubtful guess raises."""
    if launch.local_rank is not None:
        return launch.local_rank
    if launch.one_host:
        return rank
    if needed and world_size > 1 and torch.accelerator.device_count() > 1:
        raise SettingError(
            f"The launcher does not say which of this host's devices is rank {rank}'s. Set "
            "LOCAL_RANK."
        )
    return 0

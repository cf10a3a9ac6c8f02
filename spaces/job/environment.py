"""What torchrun, Slurm and the MPI launchers tell a process about its job."""

from __future__ import annotations

import zlib
from typing import NamedTuple

from spaces_core.errors import SettingError
from spaces_core.settings import environ

LOOPBACK = "127.0.0.1"

_USUAL_PORT = 29500
# A job's id picks one of these ports. They lie below those of Linux's outgoing connections.
_JOB_PORTS = range(20000, 29000)
# Slurm's batch, extern and interactive steps have this number or a higher one.
_SPECIAL_STEPS = 0xFFFFFFF0


class MeetingPoint(NamedTuple):
    """Where the rendezvous store listens. A `host` of None means loopback."""

    host: str | None
    port: int
    # A prefix for the store's keys. It keeps two jobs apart if their ids give the same port.
    prefix: str = ""


class Launch(NamedTuple):
    """What a launcher says about this process. A field is None or empty if it does not say."""

    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    one_host: bool | None = None
    job_id: str = ""

    def meeting_point(self) -> MeetingPoint:
        host, port = environ("MASTER_ADDR") or None, _number("MASTER_PORT")
        if host is None and not self.one_host:
            spans = "This job spans several hosts, and its" if self.one_host is False else "The"
            raise SettingError(
                f"{spans} ranks have nowhere to meet. Set MASTER_ADDR and MASTER_PORT on every "
                "rank, to rank 0's host and a free port there, or give Spaces a group or a store."
            )
        if port is not None and not 0 <= port < 1 << 16:
            raise SettingError(f"MASTER_PORT is {port}. Set it to a free port, up to 65535.")
        if port is None and self.job_id:
            port = _JOB_PORTS[zlib.crc32(self.job_id.encode()) % len(_JOB_PORTS)]
            return MeetingPoint(host, port, self.job_id)
        return MeetingPoint(host, _USUAL_PORT if port is None else port)


# The variables for rank, world size, local rank and local size. A launcher comes before those
# that may have started it: torchrun or mpirun often runs inside a Slurm step.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    *(
        tuple(f"{mpi}_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        for mpi in ("OMPI", "MV2")
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def find_launch() -> Launch:
    """What the innermost launcher says. Others that give the same rank and size fill its gaps."""
    launches = [*(_read(*names) for names in _VARIABLES), _slurm()]
    complete = [launch for launch in launches if None not in (launch.rank, launch.world_size)]
    if not complete:
        # A rank other than 0 is never alone, even if the size is missing.
        return next((launch for launch in launches if launch.rank), launches[0])
    inner = complete[0]
    alike = [
        one for one in complete if (one.rank, one.world_size) == (inner.rank, inner.world_size)
    ]
    return inner._replace(
        local_rank=next((one.local_rank for one in alike if one.local_rank is not None), None),
        one_host=next((one.one_host for one in alike if one.one_host is not None), None),
        job_id=next((one.job_id for one in alike if one.job_id), ""),
    )


def _read(*names: str) -> Launch:
    """One launcher's account, from the names of its four variables."""
    rank, size, local_rank, local_size = map(_number, names)
    job_id = ""
    if names[0].startswith("OMPI"):
        job_id = environ("PMIX_NAMESPACE") or environ("OMPI_MCA_ess_base_jobid")
    one_host = None if local_size is None else local_size == size
    return Launch(rank, size, local_rank, one_host, job_id)


def _slurm() -> Launch:
    job, step = environ("SLURM_JOB_ID"), _number("SLURM_STEP_ID", "SLURM_STEPID")
    rank = _number("SLURM_PROCID")
    # A batch script or an salloc shell sees the allocation's task count, but runs only once.
    if (job and step is None and rank == 0) or not 0 <= (step or 0) < _SPECIAL_STEPS:
        return Launch()
    nodes = _number("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    one_host = None if nodes is None else nodes == 1
    return Launch(rank, size, _number("SLURM_LOCALID"), one_host, job and f"{job}.{step}")


def _number(*variables: str) -> int | None:
    """The value of the first variable that is set."""
    for variable in filter(environ, variables):
        try:
            return int(environ(variable))
        except ValueError:
            raise SettingError(
                f"{variable} is {environ(variable)!r}. Set it to a whole number."
            ) from None
    return None

import builtins
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces import Spaces, SpacesError
from spaces.collectives import all_gather, balanced_split, barrier, rank0_print
from spaces.job.environment import find_launch
from tests.ports import free_port
from tests.ranks import Job

ROOT = Path(__file__).parents[2]
NAMES = {
    "torchrun": "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
    "Open MPI": "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK "
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MVAPICH2": "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK "
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "Hydra": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "Slurm": "SLURM_PROCID SLURM_NTASKS SLURM_LOCALID SLURM_NNODES",
}


def variables(launcher, rank, size, hosts=1):
    per_host = size // hosts
    values = rank, size, rank % per_host, hosts if launcher == "Slurm" else per_host
    return dict(zip(NAMES[launcher].split(), map(str, values)))


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Sets variables, in an environment that no real launcher shows through."""
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "MV2_", "PMI", "MPI_", "LOCAL_", "MASTER_")):
            monkeypatch.delenv(name)
    return lambda values: [monkeypatch.setenv(*pair) for pair in values.items()]


def space_then_group(me):
    with Spaces(timeout=30) as space:
        ranks = all_gather(space, torch.tensor([space.rank])).tolist()
    place = spaces.init_distributed(timeout=30)
    assert spaces.init_distributed() == place
    barrier()
    dist.destroy_process_group()
    spaces.init_distributed(timeout=30)
    dist.all_reduce(total := torch.ones(1))
    return ranks, place.rank, place.world_size, place.local_rank, place.backend, place.device, total


@pytest.mark.parametrize("launcher", NAMES)
@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_meet_under_each_launcher(lab, launcher, hosts):
    rendezvous = {"MASTER_PORT": str(free_port())} | (
        {"MASTER_ADDR": "127.0.0.1"} if hosts > 1 else {}
    )
    job = Job(lab.process(**variables(launcher, r, 2, hosts), **rendezvous) for r in range(2))
    assert job.run(space_then_group) == [
        ([0, 1], rank, 2, rank // hosts, "gloo", torch.device("cpu"), 2) for rank in range(2)
    ]


def test_jobs_on_one_host_need_no_address_and_listen_on_loopback(lab):
    def run(me):
        with Spaces(timeout=30) as space:
            ids = all_gather(space, torch.tensor([int(os.environ["SLURM_JOB_ID"])]))
        # Another address of this host is free only if the store did not take them all.
        if space.rank == 0 and sys.platform == "linux":
            socket.create_server(("127.0.0.2", find_launch().meeting_point().port)).close()
        return ids.tolist()

    first = secrets.randbelow(1 << 30)
    job = Job(
        lab.process(**variables("Slurm", rank, 2), SLURM_JOB_ID=str(id), SLURM_STEP_ID="0")
        for id in (first, first + 1)
        for rank in range(2)
    )
    assert job.run(run) == [[first] * 2] * 2 + [[first + 1] * 2] * 2


@pytest.mark.parametrize("launcher", NAMES)
@pytest.mark.parametrize("start", [Spaces, spaces.init_distributed])
def test_several_hosts_without_master_addr_is_an_error(environment, launcher, start):
    environment(variables(launcher, 3, 4, hosts=2))
    with pytest.raises(SpacesError, match="spans several hosts.*MASTER_ADDR"):
        start()


ALLOCATION = variables("Slurm", 0, 8, 2) | {"SLURM_JOB_ID": "7"}
STEP = variables("Slurm", 5, 8, 2) | {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}


@pytest.mark.parametrize(
    ("values", "found"),
    [
        ({}, (None, None, None)),
        (ALLOCATION, (None, None, None)),
        (ALLOCATION | {"SLURM_STEP_ID": "4294967290"}, (None, None, None)),
        (STEP | {"SLURM_STEP_NUM_TASKS": "6"}, (5, 6, 1)),
        (STEP | variables("torchrun", 2, 3), (2, 3, 2)),
        (STEP | variables("Open MPI", 2, 3), (2, 3, 2)),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "8"}, (5, 8, 1)),
        (STEP | {"RANK": "1", "WORLD_SIZE": "2"}, (1, 2, None)),
    ],
)
def test_the_innermost_launcher_counts(environment, values, found):
    environment(values)
    assert find_launch()[:3] == found


def test_bad_variables_are_named(environment):
    environment({"PMI_RANK": "2", "PMI_SIZE": "2"})
    with pytest.raises(SpacesError, match="rank=2 and world_size=2"):
        Spaces()
    with pytest.raises(SpacesError, match="no process group"):
        barrier()
    environment({"PMI_SIZE": "two"})
    with pytest.raises(SpacesError, match="PMI_SIZE is 'two'"):
        spaces.init_distributed()


@pytest.mark.parametrize("launcher", NAMES)
def test_a_rank_with_no_world_size_does_not_train_alone(environment, launcher):
    environment({NAMES[launcher].split()[0]: "1"})
    with pytest.raises(SpacesError, match="rank=1 and world_size=None"):
        spaces.init_distributed()


def test_a_bad_backend_or_port_is_named(environment):
    with pytest.raises(SpacesError, match="no backend 'cpu:gloo,cuda:bogus'"):
        spaces.init_distributed("cpu:gloo,cuda:bogus")
    environment(variables("torchrun", 0, 2) | {"MASTER_PORT": "99999"})
    with pytest.raises(SpacesError, match="MASTER_PORT is 99999"):
        spaces.init_distributed()


def test_a_service_named_master_does_not_set_the_port(environment):
    environment(variables("torchrun", 0, 2) | {"MASTER_PORT": "tcp://10.0.0.1:80"})
    assert find_launch().meeting_point().port == 29500


def test_alone_is_a_group_of_one(lab):
    def run(me):
        barrier()
        place = spaces.init_distributed("GLOO")
        assert spaces.init_distributed("GLOO") == place
        with pytest.raises(SpacesError, match="already runs on gloo"):
            spaces.init_distributed("nccl")
        return place.rank, place.local_rank, dist.get_world_size()

    assert lab.process().run(run) == (0, 0, 1)


@pytest.mark.parametrize(("visible", "index"), [(4, 3), (1, 0)])
def test_the_local_rank_picks_the_accelerator(monkeypatch, environment, visible, index):
    """With stand-ins for the devices, as CI has none."""
    seen = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    monkeypatch.setattr(torch.accelerator, "set_device_index", seen.append)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: seen.append(backend))
    environment({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "3"})
    assert spaces.init_distributed().device == torch.device("cuda", index)
    assert spaces.init_distributed("gloo").device == torch.device("cpu")
    assert seen == [torch.device("cuda", index), "nccl", "gloo"]


def test_balanced_split():
    assert [balanced_split(n, 3) for n in (7, 2, 6, 0)] == [[3, 2, 2], [1, 1, 0], [2] * 3, [0] * 3]
    for n, size in ((-1, 2), (3, 0)):
        with pytest.raises(SpacesError, match="cannot be split"):
            balanced_split(n, size)


def test_only_rank_0_prints_and_the_builtin_stays(environment, capsys):
    original = builtins.print
    rank0_print("alone", 1, sep="-")
    for rank in range(2):
        environment(variables("Hydra", rank, 2))
        rank0_print("rank", rank)
    assert capsys.readouterr().out == "alone-1\nrank 0\n"
    assert builtins.print is original


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("orterun") and not shutil.which("prterun"),
    reason="needs Open MPI's mpirun (Debian: openmpi-bin)",
)
def test_the_tour_runs_under_mpirun():
    settings = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }
    command = ["mpirun", "--host", "localhost:2", "--bind-to", "none", "-n", "2", sys.executable]
    done = subprocess.run(
        [*command, ROOT / "examples/tour.py"],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 8
    for rank, share in enumerate((0.75, 0.25)):
        assert f"rank {rank}: linear = [[0.0, 1.0], [2.0, 3.0]], locality {share}" in done.stdout

"""The ranks of a restarted job meet again, in a store that holds the keys of the runs before."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces.collectives import all_gather
from tests.ports import free_port
from tests.ranks import Job

WORKER = """
import os, sys, time
from pathlib import Path
import torch, torch.distributed as dist
import spaces

failed = Path(sys.argv[1], "failed")
first_run = not failed.exists()
rank = spaces.init_distributed(timeout=100).rank
with spaces.Spaces() as space:
    dist.all_reduce(total := torch.ones(1))
    if first_run and rank == 0:
        failed.touch()
        os._exit(1)
    if first_run:
        time.sleep(600)
    print("restarts", os.environ["TORCHELASTIC_RESTART_COUNT"], "total", int(total))
"""


def meet(me):
    with spaces.Spaces(timeout=30) as space:
        ranks = all_gather(space, torch.tensor([space.rank])).tolist()
    spaces.init_distributed(timeout=30)
    dist.all_reduce(total := torch.ones(1))
    with spaces.Spaces(timeout=30) as space:
        return ranks, int(total), space.world_size


def test_ranks_meet_whatever_their_agents_have_counted(lab):
    agent = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(agent.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    # An agent does not count a restart that another agent caused, or a new node.
    for counts in ("00", "10", "10"):
        job = Job(
            lab.process(RANK=str(rank), TORCHELASTIC_RESTART_COUNT=count, **shared)
            for rank, count in enumerate(counts)
        )
        assert job.run(meet) == [([0, 1], 2, 2)] * 2
        for process in job:
            process.kill()


def test_a_missing_rank_is_named(lab):
    alone = lab.process(
        RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT=str(free_port())
    )
    with pytest.raises(spaces.PeerUnavailableError, match="rank 1 to join the process group"):
        alone.run(lambda me: spaces.init_distributed(timeout=0.2))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_two_torchrun_agents_rejoin_after_one_worker_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SPACES_HOST", "127.0.0.1")
    (script := tmp_path / "worker.py").write_text(WORKER)
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=1"),
        *("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"),
        *("--local-addr=127.0.0.1", script, tmp_path),
    ]
    with ExitStack() as stack:
        agents = []
        for _ in range(2):
            agent = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(agent.terminate)
            agents.append(agent)
        printed = sorted(agent.communicate(timeout=300)[0] for agent in agents)
    assert printed == ["restarts 0 total 2\n", "restarts 1 total 2\n"]

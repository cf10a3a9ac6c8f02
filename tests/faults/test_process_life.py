"""Exits, forks and restarts of the process that a space lives in, and what it leaves behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import pytest
import torch

import spaces
from spaces import Spaces, SpacesError
from spaces.job import discovery
from tests.client.routes import REMOTE_ROUTES, live
from tests.data import arange
from tests.ports import free_port

READS = int(os.environ.get("TEST_READS", 500))

PREAMBLE = """
import sys, time, torch, torch.distributed as dist, spaces
space = spaces.Spaces(store=dist.FileStore(sys.argv[1], -1), rank=0, world_size=2, timeout=600)
space.register("x", torch.ones(3))
"""


@pytest.fixture
def script(lab):
    """Starts a program that is rank 0, and gives it with rank 1."""
    started = []

    def start(body):
        path, other = lab.store_path(), lab.process()
        other.start(
            lambda me: setattr(
                me,
                "space",
                Spaces(store=torch.distributed.FileStore(path, -1), rank=1, world_size=2),
            )
        )
        command = [sys.executable, "-c", PREAMBLE + body, path]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        other.result()
        return started[-1], other

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_script_that_ends_serves_until_its_peers_are_done(script):
    program, other = script("print('done', flush=True)")
    assert program.stdout.readline() == "done\n"
    time.sleep(0.5)
    address = other.run(lambda me: me.space._client.directory.roster.members[0].address)
    for route in ("direct", "stream", "grpc"):
        with spaces.connect(address, routes=[route]) as reader:
            assert reader.get_tensor("x").local_copy().tolist() == [1, 1, 1]
    assert other.run(lambda me: me.space.get_tensor("x").local_copy().tolist()) == [1, 1, 1]
    other.run(lambda me: me.space.close())
    assert program.communicate() == ("", "") and program.returncode == 0


@pytest.mark.slow
def test_an_uncaught_exception_does_not_wait_for_peers_or_pending_reads(script):
    program, _ = script("space.get_tensor('never').to_local_async(); time.sleep(0.3); 1 / 0")
    _, errors = program.communicate()
    assert program.returncode == 1
    assert errors.splitlines()[-1] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("blocked_in", ["space.get_tensor('never').local_copy()", "space.close()"])
@pytest.mark.slow
def test_ctrl_c_ends_the_process(script, blocked_in):
    program, _ = script(f"print(flush=True); {blocked_in}")
    program.stdout.readline()
    time.sleep(0.5)
    program.send_signal(signal.SIGINT)
    assert program.communicate()[1].splitlines()[-1] == "KeyboardInterrupt"
    assert program.returncode == -signal.SIGINT


RESTARTED = """
import os, torch, spaces
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
with spaces.Spaces() as space:
    space.register_shard("x", 2, space.rank, 1, torch.tensor([attempt]))
    values = space.get_tensor("x").local_copy().tolist()
    if attempt == 0 and space.rank == 1:
        os._exit(1)
    if attempt == 1:
        print(f"{values}\\n", end="", flush=True)
"""


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_meets_only_itself(tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    options = [
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, tmp_path / "job.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[1, 1]\n" * 2), done.stderr


def test_forked_data_loader_workers_are_unaffected(lab):
    job = lab.job(2, routes=["stream", "grpc"])
    job[1].run(lambda me: me.space.register("x", arange(1000)))

    def train(me):
        view = me.space.get_tensor("x")
        pending = me.space.get_tensor("never").to_local_async()

        def in_worker(batch):
            for use in (
                view.local_copy,
                me.space.names,
                lambda: me.space.register("y", arange(1)),
                Spaces,
            ):
                with pytest.raises(SpacesError, match="fork"):
                    use()
            me.space.close()
            return batch[0]

        loader = torch.utils.data.DataLoader(
            range(6),
            num_workers=2,
            collate_fn=in_worker,
            multiprocessing_context="fork",
            timeout=60,
        )
        totals = [sum(item + view.local_copy().sum().item() for item in loader) for _ in range(3)]
        assert pending.cancel()
        me.space.register("y", arange(2))
        return totals

    assert job[0].run(train) == [15 + 6 * 499500] * 3
    assert job[1].run(lambda me: me.space.get_tensor("y").local_copy().tolist()) == [0, 1]


def test_a_forked_child_is_never_taken_for_its_dead_parent(lab):
    space, (owner,) = lab.space(2)
    owner.run(lambda me: me.space.register("x", arange(4)))
    view = space.get_tensor("x")
    view.local_copy()

    def fork(me):
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        return child

    child = owner.run(fork)
    try:
        route = space._client.router.routes(space._client.directory.peers[1])[0]
        owner.kill()
        route.pid = child
        with pytest.raises(spaces.PeerUnavailableError):
            view.local_copy(timeout=1)
    finally:
        os.kill(child, signal.SIGKILL)


def usage():
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": threading.active_count(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()) // 100,
        "files": len(discovery.listings()),
        "memory": tracemalloc.get_traced_memory()[0],
    }


def assert_no_growth(before, memory=200_000):
    deadline = time.monotonic() + 15
    slack = {"descriptors": 3, "threads": 2, "mappings": 1, "files": 0, "memory": memory}
    while grown := {k: (before[k], v) for k, v in usage().items() if v > before[k] + slack[k]}:
        assert time.monotonic() < deadline, grown
        time.sleep(0.2)


@pytest.mark.slow
def test_100_cycles_leak_nothing(lab, tmp_path):
    def cycle():
        with Spaces() as space:
            space.snapshot({"x": arange(1000)})
            for route in REMOTE_ROUTES:
                with spaces.connect(space.address, routes=[route]) as reader:
                    reader.get_tensor("x").to_local_async().result()
            # Never closed, and referred to only by its view.
            spaces.connect(space.address, routes=["stream"]).get_tensor("x").local_copy()

    def measure(me):
        tracemalloc.start()
        for _ in range(5):
            cycle()
        before = usage()
        for _ in range(100):
            cycle()
        assert_no_growth(before)

    lab.process(SPACES_RUNTIME_DIR=str(tmp_path)).run(measure)
    assert not list(tmp_path.iterdir())


@pytest.mark.timeout(120 + READS // 20)
@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
@pytest.mark.slow
def test_reads_leak_nothing_on_either_side(lab, route, device):
    job = lab.job(2, routes=[route])
    job[1].run(lambda me: me.space.register("x", arange(64, 16).to(device)))

    def read(me, count):
        view = me.space.get_tensor("x")
        assert all(view[n % 64].local_copy(device=device)[0] == n % 64 * 16 for n in range(count))

    job.run(lambda me: tracemalloc.start())
    job[0].run(read, 200)
    job.run(lambda me: setattr(me, "before", usage()))
    job[0].run(read, READS)
    job.run(lambda me: assert_no_growth(me.before, memory=min(130 * READS, 200_000)))

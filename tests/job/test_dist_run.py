import os
import signal
import subprocess
import sys
import time
from multiprocessing.context import SpawnProcess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from spaces import Spaces, SpacesError, dist_run


def leave_early(scale):
    space = Spaces()
    space.register(f"from {space.rank}", torch.full((2,), scale * (space.rank + 1)))
    if space.rank == 0:
        return None
    time.sleep(0.5)
    return space.get_tensor("from 0").local_copy()


def fail_on_rank_1(how):
    Spaces(timeout=600)
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exits":
            os._exit(0)
        raise LookupError("the cause")
    dist.barrier()


@pytest.mark.slow
def test_results_come_in_rank_order_and_a_finished_rank_still_serves():
    first, second = dist_run(leave_early, args=(7,))
    assert first is None and second.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"(?s)Rank 1 of 2 failed.*in fail_on_rank_1.*LookupError: the cause"),
        ("killed", "Rank 1 of 2 was killed by SIGKILL"),
        ("exits", "Rank 1 of 2 exited with code 0 before its function returned"),
    ],
)
@pytest.mark.slow
def test_the_rank_that_failed_first_is_reported(how, message):
    with pytest.raises(SpacesError, match=message):
        dist_run(fail_on_rank_1, args=(how,))


def kill_the_caller_and_hang(caller):
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(caller, signal.SIGKILL)
    dist.recv(torch.zeros(1), 1 - dist.get_rank())


@pytest.mark.slow
def test_blocked_ranks_end_with_the_process_that_started_them(tmp_path):
    code = (
        f"import os, spaces, {__name__} as test\n"
        "spaces.dist_run(test.kill_the_caller_and_hang, args=(os.getpid(),))"
    )
    # The ranks inherit the pipe of the output, so this returns only when they have ended.
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
    )
    assert done.returncode == -signal.SIGKILL, done.stderr


@pytest.mark.slow
def test_a_rank_ends_if_its_caller_dies_while_the_rank_is_importing(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        "import os, signal, time, spaces\n"
        "if __name__ == '__main__':\n"
        "    spaces.dist_run(time.sleep, 1, (600,))\n"
        "caller = os.getppid()\n"
        "os.kill(caller, signal.SIGKILL)\n"
        "while os.getppid() == caller:\n"
        "    time.sleep(0.01)\n"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True)
    assert done.returncode == -signal.SIGKILL, done.stderr


def test_a_timeout_ends_the_ranks():
    with pytest.raises(SpacesError, match="had not finished after 0.2 s"):
        dist_run(time.sleep, 1, (600,), timeout=0.2)


def test_a_function_that_cannot_be_imported_is_refused():
    with pytest.raises(TypeError, match="top level of a module"):
        dist_run(lambda: None)


def test_the_ranks_that_have_started_end_if_a_later_one_cannot_start(monkeypatch):
    started, start = [], SpawnProcess.start

    def start_only_one(process):
        if started:
            raise KeyboardInterrupt
        start(process)
        started.append(process)

    monkeypatch.setattr(SpawnProcess, "start", start_only_one)
    with pytest.raises(KeyboardInterrupt):
        dist_run(time.sleep, 2, (600,))
    was_alive = started[0].is_alive()
    started[0].kill()
    assert not was_alive

"""A save in the background is finished when its program ends, however that ends."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

import spaces
from spaces_core.faults import inject
from tests.checkpoint.stock import stock_load

SLOW_DISK = """
import os, sys, time, torch, spaces
fsync = os.fsync
os.fsync = lambda fd: time.sleep({seconds}) or fsync(fd)
rank, size, path = int(sys.argv[1]), int(sys.argv[2]), sys.argv[4]
store = torch.distributed.FileStore(sys.argv[3], -1)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
state = {{str(rank): torch.ones(2)}}
"""


@pytest.fixture
def programs(lab, tmp_path):
    started = []

    def start(size, body, seconds=0.1):
        code, store = SLOW_DISK.format(seconds=seconds) + body, lab.store_path()
        for rank in range(size):
            command = [sys.executable, "-c", code, str(rank), str(size), store, tmp_path]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
            started.append(
                subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
            )
        return started

    yield start
    for program in started:
        program.kill()
        program.wait()
        program.stderr.close()


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("", 0), ("sys.exit(3)", 3), ("1 / 0", 1)])
def test_a_program_that_ends_finishes_its_last_save(programs, tmp_path, ending, code):
    for program in programs(2, f"spaces.save_async(state, path)\n{ending}"):
        errors = program.communicate()[1]
        assert program.returncode == code and "lost" not in errors, errors
    assert stock_load(tmp_path).keys() == {"0", "1"}


@pytest.mark.slow
def test_a_save_in_an_exit_handler_works(programs, tmp_path):
    (program,) = programs(1, "import atexit; atexit.register(spaces.save, state, path)")
    assert program.communicate()[1] == ""
    assert stock_load(tmp_path).keys() == {"0"}


@pytest.mark.slow
def test_a_save_that_is_not_waited_for_is_reported_as_lost(programs, tmp_path):
    (program,) = programs(1, "spaces.save_async(state, path); 1 / 0", seconds=600)
    assert any(line.startswith("Waiting up to 30 s for the save") for line in program.stderr)
    program.send_signal(signal.SIGINT)
    assert f"The save to {tmp_path} is lost" in program.communicate()[1]


@pytest.mark.parametrize("fails", [False, True])
def test_a_space_that_closes_finishes_its_save(group, tmp_path, fails):
    def run(me):
        slow_disk = inject("save.write", lambda: time.sleep(0.3))
        with slow_disk, suppress(ZeroDivisionError), spaces.Spaces() as space:
            saving = spaces.save_async({str(me.rank): torch.ones(2)}, tmp_path, space)
            if fails:
                raise ZeroDivisionError
        saving.result()

    group(2).run(run)
    assert stock_load(tmp_path).keys() == {"0", "1"}

"""Each way in which a trainer's program can end, as its follower sees it."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import spaces
from spaces.job.identity import find_job
from spaces.job.join import Listening
from spaces.job.rank import Rank
from tests.ports import free_port

# One import of torch serves all cases. Each forked child goes through a real exit of Python.
_PROGRAM = """
import atexit, gc, json, os, signal, sys, time, torch, spaces
from contextlib import suppress
from spaces.space import rank_of

# The exit handlers run, but not the slow teardown of torch that follows them.
atexit.register(os._exit, 0)
gc.freeze()

def terminate(handler=signal.SIG_DFL):
    signal.signal(signal.SIGTERM, handler)
    signal.raise_signal(signal.SIGTERM)

def terminate_a_child():
    if not os.fork():
        terminate(lambda *_: os._exit(0))
    os.wait()

for port, ending in json.loads(sys.argv[1]):
    if not os.fork():
        space = spaces.Spaces(port=port, token="t")
        while not rank_of(space).server.followers.names():
            time.sleep(0.01)
        space.snapshot({"w": torch.zeros(1)}, version=7)
        exec(ending)
        break
else:
    with suppress(ChildProcessError):
        while True:
            os.wait()
"""
_FINISHES = [
    "with space: pass",
    "pass",
    "sys.exit(0)",
    "exit()",
    "with suppress(SystemExit): sys.exit(2)",
    "terminate_a_child()",
]
_CRASHES = [
    "with space: 1 / 0",
    "with space: raise KeyboardInterrupt",
    "try: 1 / 0\nfinally: space.close()",
    "1 / 0",
    "sys.exit(1)",
    "exit(1)",
    "with space, suppress(Exception), space.update(): 1 / 0",
    "with space: terminate()",
    "with space: terminate(lambda *_: sys.exit(0))",
    "terminate(lambda *_: None)",
    "signal.raise_signal(signal.SIGKILL)",
]


def _outcome(port):
    with spaces.connect(f"127.0.0.1:{port}", "t", timeout=200) as reader:
        try:
            return list(reader.versions(timeout=0.2))
        except spaces.PeerUnavailableError as error:
            return str(error).partition(" or")[0]


@pytest.mark.slow
def test_a_crash_is_told_apart_from_an_end():
    ports = {ending: free_port() for ending in _FINISHES + _CRASHES}
    cases = json.dumps([(port, ending) for ending, port in ports.items()])
    command = [sys.executable, "-c", _PROGRAM, cases]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL), ThreadPoolExecutor(20) as pool:
        outcomes = dict(zip(ports, pool.map(_outcome, ports.values())))
    crashes = dict.fromkeys(_CRASHES, "The trainer has crashed")
    assert outcomes == {ending: [7] for ending in _FINISHES} | crashes


def test_only_a_space_watches_the_exit_and_an_event_loop_still_gets_its_signals(lab):
    async def hears_a_signal():
        heard = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, heard.set)
        with spaces.Spaces():
            signal.raise_signal(signal.SIGUSR1)
            return await asyncio.wait_for(heard.wait(), 20)

    def run(me):
        exit_before = sys.exit
        # A save of several ranks opens such a rank.
        job = find_job(None, 0, 1, None, 20)
        Rank("spaces.save", job, Listening.for_second_space(), 20).close(wait=True)
        assert (sys.exit, signal.set_wakeup_fd(-1)) == (exit_before, -1)
        with spaces.Spaces():
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            return asyncio.run(hears_a_signal())

    assert lab.process().run(run)


def test_a_served_checkpoint_is_followed_on_when_another_takes_its_place(lab, tmp_path):
    def serve(me, path, port):
        from spaces.cli import main

        sys.argv = ["spaces", "serve", path, "--port", str(port), "--token", "t"]
        main()

    port, target, loop = free_port(), {"w": torch.zeros(2)}, None
    for value in (1.0, 2.0):
        spaces.save({"w": torch.full((2,), value)}, tmp_path / str(value))
        server = lab.process()
        server.start(serve, str(tmp_path / str(value)), port)
        loop = loop or lab.keep(spaces.connect(f"127.0.0.1:{port}", "t")).follow(target)
        assert next(loop).version == 0
        assert target["w"].tolist() == [value] * 2
        server._process.terminate()
        assert not server.busy(20)

"""Slow readers of a snapshot share the one extra copy that its holder keeps."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest
import torch

import spaces
from spaces_core.errors import RacedError
from spaces_core.faults import inject
from tests.events import reaching
from tests.ports import free_port


class SlowReader:
    """Each attempt at its read pins the snapshot, and makes no headway until it may `go_on`."""

    def __init__(self, pool, reader, call, stack):
        self.go_on, self.has_lost, self.may_retry = (threading.Event() for _ in range(3))
        self.may_retry.set()
        stack.callback(self.go_on.set)
        self.target = {"w": torch.empty(1000)}
        with reaching("pin.watched"):
            self.done = pool.submit(self._read, partial(call, reader, self.target))

    def _read(self, call):
        threading.current_thread().slow_reader = self
        return call().version

    def stall(self, attempt):
        try:
            while not self.go_on.is_set():
                attempt.progress(1, 0)
                time.sleep(0.01)
        except RacedError:
            self.has_lost.set()
            self.may_retry.wait(20)
            raise


def stall(attempt):
    if attempt.tensors:
        threading.current_thread().slow_reader.stall(attempt)


def pull(reader, target):
    return reader.pull(target)


def pin_and_pull(reader, target):
    """A function of the tensors makes a pull pin its version first."""
    return reader.pull(target, mapping={"w": spaces.apply(torch.clone, reader.get_tensor("w"))})


@pytest.mark.parametrize("call", [pull, pin_and_pull])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_reader_that_has_lost_twice_joins_the_readers_of_a_recent_snapshot(lab, call, restarts):
    """If the trainer then restarts at an earlier version, the reader takes that one."""
    options = {"port": free_port(), "token": "t"}
    space, expected = lab.keep(spaces.Spaces(**options)), 1 if restarts else 3

    def snapshot(version):
        space.snapshot({"w": torch.full((1000,), float(version))}, version=version)

    def start(call):
        reader = lab.keep(spaces.connect(space.address, space.token, routes=["stream"], timeout=20))
        return SlowReader(pool, reader, call, stack)

    with inject("read.attempt", stall), ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        snapshot(0)
        first = start(pull)
        snapshot(1)
        unlucky = start(call)
        with reaching("pin.watched"):
            snapshot(2)
        unlucky.has_lost.clear()
        unlucky.may_retry.clear()
        snapshot(3)
        assert unlucky.has_lost.wait(20)
        first.go_on.set()
        assert first.done.result() == 0

        newcomer = start(pull)
        snapshot(4)
        with reaching("pin.watched"):
            unlucky.may_retry.set()
        if restarts:
            space.close()
            space = lab.keep(spaces.Spaces(**options))
            snapshot(1)
        unlucky.go_on.set()
        assert unlucky.done.result(20) == expected
        newcomer.go_on.set()
        assert newcomer.done.result() == expected
    assert unlucky.target["w"].unique().tolist() == [expected]

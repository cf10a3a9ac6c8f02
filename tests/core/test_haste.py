"""The switch interval is short while the library has work, and Python's own while it has none."""

import os
import sys
import threading
import time

import pytest
import torch

import spaces
from spaces_core.faults import inject
from spaces_core.threads.haste import Haste, in_haste
from tests.data import arange
from tests.events import eventually
from tests.interrupts import everywhere


def is_short():
    return sys.getswitchinterval() < 0.001


def is_pythons():
    return sys.getswitchinterval() == pytest.approx(0.005)


def test_the_interval_is_short_until_the_last_haste_has_ended(lab):
    def run(me):
        with Haste():
            work = in_haste(lambda: None)
        assert is_short()
        work()
        assert is_pythons()

    lab.process().run(run)


def test_an_interval_that_the_program_chooses_stays(lab):
    def run(me):
        with Haste():
            sys.setswitchinterval(0.02)
        with Haste():
            assert sys.getswitchinterval() == pytest.approx(0.02)
        assert sys.getswitchinterval() == pytest.approx(0.02)

    lab.process().run(run)


def test_an_interrupt_anywhere_leaves_pythons_interval(lab):
    def call():
        with Haste():
            pass

    def run(me):
        for place in everywhere(call):
            assert is_pythons(), place

    lab.process().run(run)


def test_a_forked_child_has_pythons_interval(lab):
    def run(me):
        with Haste():
            child = os.fork()
            if not child:
                os._exit(0 if is_pythons() else 1)
        return os.waitpid(child, 0)[1]

    assert lab.process().run(run) == 0


def test_a_background_save_is_in_haste_until_it_ends(lab, tmp_path):
    def run(me, path):
        may_commit = threading.Event()
        with inject("save.commit", may_commit.wait):
            future = spaces.save_async({"w": arange(4)}, path)
            assert is_short()
            may_commit.set()
            future.result()
        assert eventually(is_pythons)

    lab.process().run(run, tmp_path / "saved")


def start_loop(me):
    def loop():
        while True:
            until = time.perf_counter() + 0.002
            while time.perf_counter() < until:
                me.was_short |= is_short()
            os.stat("/")

    assert eventually(is_pythons)
    me.was_short = False
    threading.Thread(target=loop, daemon=True).start()


@pytest.mark.parametrize("route", ["mapped", "stream", "grpc"])
def test_a_holder_in_a_loop_with_system_calls_is_in_haste_only_while_it_is_read(lab, route):
    def read(me, address, token):
        me.reader = spaces.connect(address, token, routes=[route])
        target = {"w": torch.zeros_like(arange(1000))}
        assert set(me.reader.pull(target).bytes_by_route) == {route}
        assert torch.equal(target["w"], arange(1000))
        assert eventually(is_pythons)

    (holder,) = lab.job(1)
    holder.run(lambda me: me.space.snapshot({"w": arange(1000)}))
    access = holder.run(lambda me: (me.space.address, me.space.token))
    holder.run(start_loop)
    lab.process().run(read, *access)
    assert holder.run(lambda me: me.was_short and eventually(is_pythons))

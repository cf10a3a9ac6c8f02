"""A signal at any point of opening or closing leaves no port, thread or file behind."""

import gc
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, suppress

import pytest
import torch

import spaces
from spaces import Spaces
from spaces.job import discovery
from spaces.job.rank import Rank
from spaces_core.geometry.boxes import Box
from tests import interrupts
from tests.ports import free_port

strides = pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _own_listings(tmp_path, monkeypatch):
    """Each listing that an earlier test has left would add a hundred points to a call."""
    monkeypatch.setenv("SPACES_RUNTIME_DIR", str(tmp_path / "runtime"))


def everywhere(call, stride):
    """These calls free objects, and Python only reports an interrupt in a finaliser."""

    def reraising():
        ignored = []
        sys.unraisablehook = ignored.append
        call()
        if ignored:
            raise ignored.pop().exc_value

    return interrupts.everywhere(reraising, stride)


def close_on_signal_in(function, space):
    """Have a signal's handler close the space when `function` is next called."""

    def profile(frame, event, _):
        if event == "call" and frame.f_code is function.__code__:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)
            handled.append(True)

    handled = []
    signal.signal(signal.SIGUSR1, lambda *_: space.close())
    sys.setprofile(profile)
    return handled


def usage():
    sockets = 0
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            sockets += os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:")
    return sockets, threading.active_count(), len(discovery.listings())


def assert_back_to(before, place):
    """gRPC closes its sockets a moment after it is told to."""
    deadline = time.monotonic() + 10
    while any(now > then for now, then in zip(usage(), before)):
        assert time.monotonic() < deadline, (place, before, usage(), str(threading.enumerate()))
        gc.collect()
        time.sleep(0.01)


def read(reader):
    assert reader.get_tensor("x").to_local_async().result().tolist() == [1, 1]


def used(port=0):
    space = Spaces(port=port)
    space.register("x", torch.ones(2))
    read(space)
    return space


@strides
def test_opening_a_space(lab, stride):
    def check(me):
        used(port := free_port()).close()
        before = usage()
        with ExitStack() as opened:
            for place in everywhere(lambda: opened.callback(Spaces(port=port).close), stride):
                opened.close()
                used(port).close()
                assert_back_to(before, place)

    lab.process().run(check)


@strides
def test_closing_a_space(lab, stride):
    def check(me):
        used(port := free_port()).close()
        before, me.space = usage(), used(port)
        for place in everywhere(lambda: me.space.close(), stride):
            try:
                read(me.space)
            except spaces.ClosedError:
                assert_back_to(before, place)
            me.space.close()
            assert_back_to(before, place)
            me.space = used(port)

    lab.process().run(check)


@strides
def test_connecting_and_closing_a_reader(lab, stride):
    def check(me, address):
        def visit():
            me.reader = spaces.connect(address, routes=["stream"])
            profile = sys.getprofile()
            sys.setprofile(None)
            read(me.reader)
            sys.setprofile(profile)
            me.reader.close()

        visit()
        before = usage()
        for place in everywhere(visit, stride):
            me.reader.close()
            assert_back_to(before, place)
            visit()

    (owner,) = lab.job(1)
    owner.run(lambda me: me.space.register("x", torch.ones(2)))
    lab.process().run(check, owner.run(lambda me: me.space.address))


def test_a_signal_handler_may_close_a_space_that_is_closing(lab):
    def check(me):
        used().close()
        before, space = usage(), used()
        handled = close_on_signal_in(Rank._await_peers, space)
        space.close()
        assert handled
        assert_back_to(before, None)

    lab.process().run(check)


@pytest.mark.slow
def test_a_signal_handler_may_close_a_space_whose_lock_its_thread_holds(lab):
    def check(me):
        used().close()
        before, space = usage(), used()
        space.register_shard("y", 2, 0, 1, torch.ones(1))
        handled = close_on_signal_in(Box.intersect, space)
        space.register_shard("y", 2, 1, 1, torch.ones(1))
        assert handled
        assert_back_to(before, None)
        with pytest.raises(spaces.ClosedError):
            read(space)

    lab.process().run(check)

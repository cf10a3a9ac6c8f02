"""A Ctrl-C at any point of a read comes out as itself, and leaves nothing behind."""

import gc
import itertools
import os
import random
import signal
import threading

import pytest
import torch

from spaces.space import rank_of
from spaces_client.tensor import fixed_view
from spaces_core.errors import RacedError
from spaces_core.faults import inject
from tests.client.routes import ROUTES, live
from tests.interrupts import everywhere
from tests.ranks import Here

HALF = 300_000
# At 1, every route is interrupted at every point.
STRIDE = int(os.environ.get("TEST_STRIDE", 2))

pytestmark = pytest.mark.parametrize(("route", "device"), live(ROUTES))


def publish(me):
    # One of them is strided, to go through the staging buffer.
    me.tensors = {
        "a": torch.zeros(HALF, device=me.device),
        "b": torch.zeros(8, device=me.device)[::2],
    }
    for name, tensor in me.tensors.items():
        me.space.register_shard(name, 2 * len(tensor), me.half * len(tensor), len(tensor), tensor)


def train(me):
    with me.space.update():
        for tensor in me.tensors.values():
            tensor.fill_(me.space.version + 1)


def train_unhindered(me, place):
    """The release of a pin may still be on its way, but an expiry would take a minute."""
    waits = itertools.count()

    def held():
        assert next(waits) < 10, f"A pin was left at {place}."

    with inject("update.held", held):
        train(me)


class Setup:
    def __init__(self, lab, route, device):
        self.device = device
        if route == "local":
            self.space, others = lab.space(2, timeout=20)
            self.holders = [Here(space=self.space), *others]
        else:
            self.space, self.holders = lab.space(3, routes=[route], timeout=20)
        for half, holder in enumerate(self.holders):
            holder.run(lambda me, half: vars(me).update(half=half, device=device), half)
            holder.run(publish)
        self.target = self.new_target()
        # Most points are the same on every route, so the routes share them out.
        self.first_point = ROUTES.index(route)

    def new_target(self):
        return {
            "a": torch.zeros(2 * HALF, device=self.device),
            "b": torch.zeros(8, device=self.device),
        }

    def train(self):
        for holder in self.holders:
            holder.run(train)

    def pull(self):
        self.space.pull(self.target)

    def check(self, place):
        for tensor in self.target.values():
            tensor.fill_(-1)
        for holder in self.holders:
            holder.run(train_unhindered, place)
        version = self.space.pull(fresh := self.new_target()).version
        assert all(tensor.eq(version).all() for tensor in fresh.values()), place
        assert all(tensor.eq(-1).all() for tensor in self.target.values()), place
        assert not torch.is_inference_mode_enabled(), place
        peers = rank_of(self.space).client.directory.peers
        assert [peer.last_error for peer in peers if peer.last_error] == [], place


@pytest.fixture
def on(lab, monkeypatch, route, device):
    monkeypatch.setenv("SPACES_LEASE", "60")
    return Setup(lab, route, device)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stride", [17, pytest.param(STRIDE, marks=pytest.mark.slow)])
def test_a_warm_read(on, stride):
    on.pull()
    for place in everywhere(on.pull, stride, on.first_point):
        on.check(place)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("stride", [211, pytest.param(11, marks=pytest.mark.slow)])
def test_a_read_that_plans_again_and_pins(on, stride):
    raced = []

    def race(attempt):
        if not raced:
            raced.append(True)
            raise RacedError

    def pull():
        with inject("read.attempt", race):
            on.pull()

    on.pull()
    for place in everywhere(pull, stride, on.first_point):
        on.check(place)
        raced.clear()
        on.holders[0].run(publish)
        on.train()


def test_a_read_that_was_being_started_in_the_background(on):
    view, out = on.space.get_tensor("a")[:], on.target["a"]
    client = rank_of(on.space).client

    def start():
        return client.start(lambda op: client.read([fixed_view(view)], [out], op), None)

    for place in everywhere(start):
        on.check(place)


@pytest.mark.slow
def test_real_signals(on):
    """These also land inside gRPC and the standard library."""
    seeded, armed = random.Random(0), []

    def interrupt(*_):
        if armed:
            raise armed.pop()

    # Collecting an earlier test's threads runs weak reference callbacks, which swallow interrupts.
    gc.collect()
    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        for number in range(60):
            timer = threading.Timer(seeded.uniform(0, 0.02), os.kill, [os.getpid(), signal.SIGUSR1])
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                armed.append(KeyboardInterrupt)
                while timer.is_alive():
                    on.pull()
                    on.space.names()
                os.kill(os.getpid(), signal.SIGUSR1)
            timer.join()
            on.check(number)
    finally:
        signal.signal(signal.SIGUSR1, previous)

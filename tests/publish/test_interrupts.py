"""A Ctrl-C at any point of a trainer's call comes out as itself, and the next call works."""

import itertools
import sys
from contextlib import ExitStack

import pytest
import torch

from spaces import VersionConflictError
from spaces_core.faults import inject
from tests.interrupts import Interrupt, everywhere

STRIDES = [7, pytest.param(1, marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _no_pin_is_left():
    with inject("update.held", lambda: pytest.fail("An update waits for a pin.")):
        yield


def read(space, name):
    return space.get_tensor(name).local_copy(timeout=5).tolist()


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("how", ["update", "step"])
def test_versions_go_on(space, how, stride):
    state, numbers = {"w": torch.zeros(2), "step": 0}, itertools.count(1)
    space.register_state_dict(state)
    space.track(optimizer := torch.optim.SGD([torch.zeros(1)]))

    def change():
        state["w"], state["step"] = torch.full((2,), number := next(numbers)).float(), number

    def train():
        if how == "step":
            optimizer.step(change)
        else:
            with space.update():
                change()

    for place in everywhere(train, stride):
        before = space.version
        train()
        assert space.version == before + 1, place
        space.pull(target := {"w": torch.empty(2), "step": None}, timeout=5)
        assert target["w"].tolist() == [target["step"]] * 2 == [state["step"]] * 2, place


def test_a_block_that_is_interrupted_on_the_way_into_its_exit_is_over(space):
    def interrupt(frame, event, _):
        if event == "call":
            raise Interrupt

    space.register("w", torch.ones(1))
    # As in a notebook, the traceback lives on, and the block with it.
    with pytest.raises(Interrupt) as kept, space.update():
        sys.setprofile(interrupt)
    with pytest.raises(VersionConflictError):
        space.get_tensor("w").local_copy(timeout=0.1)
    with space.update():
        pass
    assert (space.version, read(space, "w"), kept.type) == (1, [1], Interrupt)


def test_a_block_may_be_entered_by_hand(space):
    with ExitStack() as stack:
        stack.enter_context(space.update())
        with space.update():
            pass
        assert space.version == 0
    assert space.version == 1


@pytest.mark.parametrize("stride", STRIDES)
def test_a_snapshot_is_the_old_one_or_the_new_one(space, stride):
    numbers = itertools.count()

    def snapshot():
        number = next(numbers)
        space.snapshot({name: torch.tensor(number) for name in "ab"})
        return number

    def pull():
        space.pull(target := {name: torch.tensor(-1) for name in "ab"}, timeout=5)
        assert target["a"] == target["b"]
        return target["a"]

    snapshot()
    for place in everywhere(snapshot, stride):
        pull()
        assert snapshot() == pull(), place


@pytest.mark.parametrize("stride", STRIDES)
@pytest.mark.parametrize("kind", ["tensor", "state_dict", "module", "optimizer", "unregister"])
def test_a_name_is_published_and_followed_or_not_at_all(space, kind, stride):
    model = torch.nn.Linear(1, 1, bias=False)
    weight, name = model.weight, "weight"
    if kind == "optimizer":
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
        optimizer.state[weight]["momentum_buffer"] = weight = torch.zeros(1, 1)
        name = "optim.state.weight.momentum_buffer"
    state = {name: weight}

    def register():
        if kind == "state_dict":
            space.register_state_dict(state)
        elif kind == "module":
            space.register_module(model)
        elif kind == "optimizer":
            space.register_optimizer(model, optimizer)
        else:
            space.register(name, weight)

    def call():
        register()
        if kind == "unregister":
            space.unregister(name)

    def is_published(number):
        with space.update():
            weight.data = torch.full((1, 1), float(number))
        published = name in space.names()
        assert not published or read(space, name) == [[number]], place
        return published

    for number, place in enumerate(everywhere(call, stride)):
        is_published(-number)
        register()
        assert is_published(number), place
        if number % 2:
            space.unregister(name)
            assert not is_published(0), place

"""Listing the names under a prefix, and the versions that the ranks have of them."""

import sys

import pytest
import torch

import spaces
from tests.data import arange


def test_a_listing_follows_names_that_come_and_go(lab):
    space, (other,) = lab.space(2)
    directory, names = space._client.directory, ["b.2", "a", "b", "b.\U0010ffff", "b/", "b.1", "c"]
    for count, name in enumerate(names, 1):
        space.register(name, arange(1))
        assert space.names() == sorted(names[:count])
    assert directory.names("b.") == ["b.1", "b.2", "b.\U0010ffff"]
    assert directory.names("d") == []
    space.unregister("b.1")
    other.run(lambda me: me.space.register("b.0", arange(1)))
    space.names()
    assert directory.names("b.") == ["b.0", "b.2", "b.\U0010ffff"]
    other.kill()
    space.names()
    assert directory.names("b.") == ["b.2", "b.\U0010ffff"]
    assert directory.known_names("b.") == ["b.0", "b.2", "b.\U0010ffff"]


def _wait(reader):
    assert reader.wait("small.") is not None


def _pin(reader):
    with reader.pin("small.") as pinned:
        assert pinned.names() == ["w"]


def _pull_into_a_new_target(reader):
    assert reader.pull({"w": torch.empty(4)}, "small.").unused == []


def _pull_into_an_empty_dict(reader):
    target = {}
    reader.pull(target, "small.")
    assert list(target) == ["w"]


def _count_calls(work):
    """How many functions this thread calls, whether they are written in Python or in C."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("call", [_wait, _pin, _pull_into_a_new_target, _pull_into_an_empty_dict])
def test_a_call_does_no_work_for_names_outside_its_prefix(lab, call):
    space, _ = lab.space(1)
    others = {f"other.{number}": torch.zeros(1) for number in range(10_000)}
    space.register_state_dict(others | {"small.w": arange(4)})
    reader = lab.keep(spaces.connect(space.address, space.token))
    call(reader)
    assert _count_calls(lambda: call(reader)) < len(others)

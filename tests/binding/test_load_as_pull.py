"""A load of plain tensors from a space reuses a pull's binding, and still behaves as a load."""

import pytest
import torch
from torch import nn

import spaces
from spaces_core import faults
from tests.checkpoint.test_keys import Extra
from tests.data import arange


@pytest.fixture(params=["direct", "stream"])
def reader(lab, space, request):
    space.register_state_dict({"m.weight": arange(2, 2), "m.bias": arange(2), "other": arange(1)})
    return lab.keep(spaces.connect(space.address, space.token, routes=[request.param], timeout=20))


def test_a_repeated_load_matches_its_state_once(reader):
    state = {"m": nn.Linear(2, 2)}
    spaces.load(state, reader)
    state["m"].reset_parameters()
    with faults.inject("pull.bind", lambda: pytest.fail("The state was matched again.")):
        report = spaces.load(state, reader)
    assert (report.unused, report.missing, report.bytes_read) == (["other"], [], 24)
    assert torch.equal(state["m"].weight, arange(2, 2))


def test_a_repeated_load_notices_names_that_come_and_go(space, reader):
    spaces.load(state := {"m": nn.Linear(2, 2)}, reader)
    space.register("m.scale", arange(1))
    with pytest.raises(spaces.LayoutError, match="holds 'm.scale'"):
        spaces.load(state, reader)
    space.unregister("m.scale")
    spaces.load(state, reader)
    space.unregister("m.bias")
    nn.init.zeros_(state["m"].weight)
    with pytest.raises(spaces.TensorNotFoundError, match="was not changed.*'m.bias'"):
        spaces.load(state, reader)
    assert not state["m"].weight.any()


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_that_is_added_between_two_loads_runs(reader, when):
    spaces.load(state := {"m": nn.Linear(2, 2)}, reader)
    calls = []
    getattr(state["m"], f"register_load_state_dict_{when}_hook")(lambda *_: calls.append(when))
    spaces.load(state, reader)
    assert calls == [when]


def test_extra_state_is_loaded(space, reader):
    space.register_state_dict({"m._extra_state": 5})
    (module := Extra(2, 2)).extra = 0
    spaces.load({"m": module}, reader)
    assert module.extra == 5


def test_two_entries_with_one_key_are_refused(reader):
    with pytest.raises(spaces.LayoutError, match="both have the key 'm.bias'"):
        spaces.load({"m.bias": torch.zeros(2), "m": nn.Linear(2, 2)}, reader)


def _register(me, name):
    me.space.register(name, arange(2))


def test_a_repeated_load_lists_the_names_of_a_rank_that_it_does_not_read_from(lab):
    first, others = lab.space(2, timeout=20)
    first.register("m.weight", arange(2, 2))
    reader = lab.keep(spaces.connect(first.address, first.token, timeout=20))
    state = {"m": nn.Linear(2, 2, bias=False)}
    assert spaces.load(state, reader).unused == spaces.load(state, reader).unused == []
    others.run(_register, "other")
    assert spaces.load(state, reader).unused == ["other"]
    others.run(_register, "m.bias")
    with pytest.raises(spaces.LayoutError, match="holds 'm.bias'"):
        spaces.load(state, reader)

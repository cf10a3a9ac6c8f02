"""State dicts and optimizers are published whole, plain values included, and stay current."""

import copy
import enum
import logging
import threading
from collections import OrderedDict
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spaces import LayoutError, SpacesError, TensorNotFoundError
from spaces.adapters.leaves import flatten
from spaces.space import rank_of
from spaces_core.host.values import encode, unpack
from tests.adapters.models import Net, adam, train
from tests.data import arange

_keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
plain_values = st.recursive(
    _keys | st.floats(allow_nan=False) | st.complex_numbers(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(_keys | st.tuples(_keys, _keys), inner)
    ),
    max_leaves=8,
)


def value_of(space, name, **options):
    space.pull(target := {name: None}, **options)
    return target[name]


@pytest.mark.slow
@given(plain_values)
def test_a_plain_value_keeps_its_types(value):
    assert repr(unpack(encode(value, "v"), "v")) == repr(value)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float64(0.5), 0.5),
        (np.int32(3), 3),
        (np.complex64(1j), 1j),
        (torch.Size([2, 3]), (2, 3)),
        (torch.bfloat16, torch.bfloat16),
        ({"b", "a"}, {"a", "b"}),
        ([OrderedDict(a=1)], [{"a": 1}]),
        (-(2**127), -(2**127)),
    ],
)
def test_relatives_of_plain_values_travel_too(value, expected):
    found = unpack(encode(value, "v"), "v")
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize("value", [object(), [np.zeros(2)], enum.IntEnum("E", "a").a, Net()])
def test_other_objects_are_refused_and_nothing_is_published(space, value):
    with pytest.raises(SpacesError, match=r"'a.odd' is neither a tensor nor a plain value"):
        space.register_state_dict({"w": arange(2), "a": {"odd": value}})
    assert space.names() == []


@pytest.mark.parametrize("data", [b"\xc1", b"\x92\x01", b"\xd4\x7f\x00", b"\xd4\x01\x00"])
def test_bytes_that_are_no_value_are_an_error(data):
    with pytest.raises(SpacesError, match="'v' cannot be decoded"):
        unpack(data, "v")


def test_the_same_tree_comes_back_with_views(space):
    state = {7: {"größe": arange(2)}, "layers": [arange(3), (arange(1), "x")], "betas": (1, 2)}
    views = space.register_state_dict(state | {"none": {}}, "s.")
    assert space.names() == ["s.7.größe", "s.betas", "s.layers.0", "s.layers.1.0", "s.layers.1.1"]
    assert torch.equal(views[7]["größe"].local_copy(), arange(2))
    assert torch.equal(views["layers"][1][0].local_copy(), arange(1))
    assert (views["betas"], views["layers"][1][1], views["none"]) == ((1, 2), "x", {})


@pytest.mark.parametrize(
    "state", [{"a.b": arange(1), "a": {"b": arange(2)}}, {"a": {1: 0, "1": 0}}]
)
def test_colliding_keys_are_named(space, state):
    for use in (space.register_state_dict, space.snapshot, space.pull):
        with pytest.raises(LayoutError, match=r"the path 'a\.[b1]'"):
            use(state)


def test_a_state_dict_is_published_again_by_each_update(space):
    views = space.register_state_dict(state := {"w": arange(2), "step": 0, "old": 1})
    with space.update():
        state.update(w=arange(3), step="now a long text" * 9, new=arange(1))
        del state["old"]
    assert space.names() == ["new", "step", "w"]
    assert torch.equal(views["w"].local_copy(), arange(3))
    assert value_of(space, "step") == state["step"]


def test_a_changing_value_leaves_the_pieces_as_they_are(space):
    space.register_state_dict(state := {"step": 0})
    pieces = rank_of(space).store.table.pieces("step")
    for step in (1, 1000, 2**40, 0.5):
        with space.update():
            state["step"] = step
        assert value_of(space, "step") == step
    assert rank_of(space).store.table.pieces("step") == pieces


def test_the_last_registration_of_a_value_wins(space):
    space.register_state_dict(first := {"note": "a", "w": arange(1)})
    space.register_state_dict({"note": "b" * 100})
    with space.update():
        first["note"] = "c"
    assert value_of(space, "note") == "b" * 100
    space.unregister("note")
    with space.update():
        first["w"] = arange(2)
    assert space.names() == ["w"]


def test_a_state_dict_that_cannot_be_published_is_withdrawn_until_it_can(space, caplog):
    space.register_state_dict(state := {"w": arange(1), "step": 0})
    with caplog.at_level(logging.WARNING), space.update():
        state["w"] = arange(2).to_sparse()
    assert "to_dense" in caplog.text and space.names() == []
    with space.update():
        state["w"] = arange(1)
    assert space.names() == ["step", "w"]


def test_a_snapshot_copies_values(space):
    space.snapshot(state := {"w": arange(2), "ids": [1, 2]}, dtype=torch.bfloat16)
    with space.update():
        state["ids"].append(3)
    space.pull(target := {"w": torch.zeros(2, dtype=torch.bfloat16), "ids": []})
    assert target["ids"] == [1, 2] and target["w"].tolist() == [0, 1]


def test_values_and_tensors_do_not_stand_in_for_each_other(space):
    space.register_state_dict({"w": arange(2), "step": 1})
    with pytest.raises(LayoutError, match="'w' is a plain value, but its source is a tensor"):
        space.pull({"w": None})
    with pytest.raises(LayoutError, match="'step' is a tensor, but its source is a plain value"):
        space.pull({"step": torch.zeros(32, dtype=torch.uint8)}, cast=True)
    with pytest.raises(LayoutError, match="cannot be replaced"):
        space.pull(MappingProxyType({"step": 0}))
    with pytest.raises(LayoutError, match="'model' is a Net"):
        space.pull({"model": Net()})


@pytest.mark.parametrize("route", ["direct", "stream", "grpc"])
def test_values_have_the_version_of_the_tensors_beside_them(lab, route):
    def run(me):
        state, me.stop = {"step": 0, "log": [], "w": torch.zeros(5000)}, threading.Event()
        me.space.register_state_dict(state)

        def loop():
            while not me.stop.wait(0.001):
                with me.space.update():
                    state["step"] += 1
                    state["w"].fill_(state["step"])
                    state["log"].append(state["step"])

        threading.Thread(target=loop, daemon=True).start()

    space, (owner,) = lab.space(2, routes=[route], timeout=30)
    owner.run(run)
    target = {"step": 0, "log": [], "w": torch.zeros(5000)}
    for _ in range(25):
        version = space.pull(target, min_version=target["step"] + 1).version
        assert target["step"] == version == len(target["log"]) and target["w"].eq(version).all()


def test_ranks_whose_values_differ_each_read_their_own(lab):
    space, (other,) = lab.space(2, timeout=30)
    other.run(lambda me: bool(me.space.register_state_dict({"seed": 1, "rank1": {"seed": 1}})))
    space.register_state_dict({"seed": 0})
    assert (value_of(space, "seed"), value_of(space, "rank1.seed")) == (0, 1)


@pytest.mark.parametrize("tracked", [False, True])
def test_an_optimizer_stays_current(space, tracked):
    model = Net()
    live = space.register_optimizer(model, optimizer := adam(model))
    if tracked:
        space.track(optimizer)
    name = "optim.state.head.bias.exp_avg"
    with pytest.raises(TensorNotFoundError):
        space.get_tensor(name).local_copy(timeout=0)
    optimizer.param_groups[0]["lr"] = 0.5
    train(model, optimizer)
    saved = copy.deepcopy(optimizer.state_dict())
    first = space.get_tensor(name).local_copy()
    assert torch.equal(first, optimizer.state[model.head.bias]["exp_avg"])
    assert value_of(space, "optim.param_groups.0.lr") == 0.5
    train(model, optimizer)
    optimizer.load_state_dict(saved)
    assert torch.equal(space.get_tensor(name).local_copy(), first)
    assert live["state"]["head.bias"]["step"].local_copy() == 1
    assert sorted(flatten(live, "optim.")) == space.names()


def test_an_optimizer_may_hold_objects_and_outlives_its_space(space):
    model = Net()
    (optimizer := adam(model)).param_groups[0]["schedule"] = print
    for _ in range(2):
        live = space.register_optimizer(model, optimizer, "o.")
    assert live["param_groups"][0]["schedule"] is print
    assert "o.param_groups.0.schedule" not in space.names()
    space.close()
    assert not optimizer._optimizer_step_post_hooks
    train(model, optimizer)

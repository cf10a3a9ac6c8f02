"""A read overwrites and rounds nothing without saying so, and ends cleanly when it is told to."""

import warnings
from concurrent.futures import CancelledError

import pytest
import torch

import spaces
from spaces_client.tensor import client_of, view_of
from tests import interrupts
from tests.client.routes import REMOTE_ROUTES, live
from tests.data import arange


def connect(lab, address, token, route):
    # Targets that overlap are compared in host memory, which no GPU's mapping is copied into.
    routes = [route, "grpc"] if route in ("mapped", "direct") else [route]
    return lab.keep(spaces.connect(address, token, routes=routes, timeout=20))


@pytest.fixture
def owner(lab):
    """In a process of its own, as CUDA IPC does not work within one."""
    return lab.job(1)[0]


@pytest.fixture
def reader(lab, owner, route):
    return connect(lab, *owner.run(lambda me: (me.space.address, me.space.token)), route)


@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
@pytest.mark.parametrize(
    "views",
    [lambda m: (m, m), lambda m: (m, m.T), lambda m: (m[:3], m[2:]), lambda m: (m[:, 1], m)],
)
def test_targets_that_overlap_take_only_values_that_agree(owner, reader, device, views):
    def publish(me):
        one, me.other = arange(4, 4).to(device), arange(4, 4).to(device)
        me.space.register_state_dict(
            {"embed": views(one)[0], "step": 1, "head": views(me.other)[1]}
        )

    def diverge(me):
        with me.space.update():
            me.other += 1

    owner.run(publish)
    memory = torch.zeros(4, 4, device=device)
    target = dict(zip(("embed", "head"), views(memory)))
    reader.pull(target)
    assert torch.equal(memory.cpu(), arange(4, 4))
    owner.run(diverge)
    with pytest.raises(spaces.LayoutError, match="'embed' and 'head' share memory"):
        reader.pull(target)
    assert torch.equal(memory.cpu(), arange(4, 4))


@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
@pytest.mark.parametrize("name", ["embed", "head"])
def test_a_source_that_unties_its_weights_is_noticed_at_once(owner, reader, device, name):
    def publish(me):
        me.source = dict.fromkeys(("embed", "head"), arange(4).to(device))
        me.space.register_state_dict(me.source)

    def untie(me):
        with me.space.update():
            me.source[name] = -arange(4).to(device)

    owner.run(publish)
    target = dict.fromkeys(("embed", "head"), torch.zeros(4, device=device))
    assert sum(reader.pull(target).bytes_by_route.values()) == 16
    owner.run(untie)
    with pytest.raises(spaces.LayoutError, match="'embed' and 'head'"):
        reader.pull(target)


@pytest.mark.parametrize("route", REMOTE_ROUTES)
def test_a_tied_snapshot_and_the_columns_of_a_matrix_move_once(lab, space, route):
    reader = connect(lab, space.address, space.token, route)
    space.snapshot(dict.fromkeys(("embed", "head"), arange(4)) | {"q": arange(2), "k": -arange(2)})
    tied, matrix = torch.zeros(4), torch.zeros(2, 2)
    report = reader.pull({"embed": tied, "head": tied, "q": matrix[:, 0], "k": matrix[:, 1]})
    assert sum(report.bytes_by_route.values()) == 32
    assert (tied.tolist(), matrix.tolist()) == ([0, 1, 2, 3], [[0, 0], [1, -1]])


def test_tied_targets_are_compared_after_a_mapping_and_a_cast(space):
    space.register_state_dict({"w": arange(2, 2), "half": arange(2).half()})
    target, w = dict.fromkeys("ab", torch.zeros(2).double()), space.get_tensor("w")
    space.pull(target, mapping={"a": w[0], "b": "half"}, cast=True)
    assert target["a"].tolist() == [0, 1]
    with pytest.raises(spaces.LayoutError, match="'a' and 'b'"):
        space.pull(target, mapping={"a": w[0], "b": w[1]}, cast=True)


def test_a_cast_from_floats_into_integers_warns(space):
    space.register_state_dict({"w": torch.tensor([0.02, 1.5]), "n": torch.tensor([3, 4])})
    target = {"w": torch.ones(2, dtype=torch.int8)}
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"'w' \(torch.float32 into torch.int8\)") as caught:
            space.pull(target, cast=True)
        assert (target["w"].tolist(), caught[0].filename) == ([0, 1], __file__)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        space.pull({"w": torch.ones(2).half(), "n": torch.ones(2)}, cast=True)


def test_a_plain_value_comes_back_as_itself(space):
    space.register_state_dict(state := {"note": (1, "a")})
    view = space.get_tensor("note")
    assert view.local_copy() == (1, "a")
    with space.update():
        state["note"] = "longer" * 20
    assert view.to_local_async().result() == "longer" * 20
    for use in (lambda: view[:2], lambda: view.local_copy(dtype=torch.uint8)):
        with pytest.raises(spaces.DtypeError, match="'note' is a plain value"):
            use()


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda space, w: space.pull({}, mapping=3), TypeError),
        (lambda space, w: space.pull({"w": arange(2)}, mapping=["w"]), TypeError),
        (lambda space, w: space.pull({}, min_version=1.5), TypeError),
        (lambda space, w: w.narrow(0, 0.5, 1), TypeError),
        (lambda space, w: w.chunk("2"), TypeError),
        (lambda space, w: w.permute(None), TypeError),
        (lambda space, w: w.locality("0"), TypeError),
        (lambda space, w: len(w[0]), TypeError),
        (lambda space, w: w.local_copy(dtype="float32"), TypeError),
        (lambda space, w: w.local_copy(device="gpu"), RuntimeError),
        (lambda space, w: w.local_copy(device=1.5), TypeError),
        (lambda space, w: spaces.cat(3), TypeError),
        (lambda space, w: spaces.stack([w], dim=None), TypeError),
        (lambda space, w: spaces.compare(w, 3), TypeError),
        (lambda space, w: spaces.RemoteTensorPlanner([]), TypeError),
    ],
)
def test_a_bad_argument_is_our_error_and_the_built_in_one(space, call, kind):
    space.register("w", arange(2))
    with pytest.raises(kind) as caught:
        call(space, space.get_tensor("w"))
    assert isinstance(caught.value, spaces.SpacesError)


def test_a_pull_that_is_out_of_time_stops_planning_unless_it_is_small(space):
    space.register("w", arange(4000))
    parts = spaces.cat(space.get_tensor("w").chunk(4000))
    for target, mapping in [
        ({"w": torch.zeros(4000)}, {"w": parts}),
        ({str(n): torch.zeros(n) for n in range(4000)}, lambda name: "w"),
    ]:
        with pytest.raises(spaces.PeerUnavailableError, match="still being planned after 0 s"):
            space.pull(target, mapping=mapping, timeout=0)
    space.pull(target := {"w": torch.zeros(4000)}, timeout=0)
    assert torch.equal(target["w"], arange(4000))


def test_a_cancelled_call_stops_locating_though_it_has_nothing_to_wait_for(space):
    space.register("w", arange(2))
    client = client_of(tensor := space.get_tensor("w"))
    view = view_of(tensor, op := client.begin())
    op.cancel()
    with pytest.raises(CancelledError):
        client.locator.cover([view], op)
    with pytest.raises(CancelledError):
        client.locator.describe("w", op)


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("call", ["pull", "compare"])
def test_the_next_call_works_after_an_interrupt_at_any_point(space, call, stride):
    space.register_state_dict(source := {"a": arange(2), "b": arange(2), "n": 0})

    def pull():
        space.pull(target := dict.fromkeys("ab", torch.zeros(2)) | {"n": None}, timeout=5)
        assert repr(target) == repr(source)

    def compare():
        assert spaces.compare(space.get_tensor("a"), source["b"], timeout=5)

    run = {"pull": pull, "compare": compare}[call]
    for place in interrupts.everywhere(run, stride):
        assert not torch.is_inference_mode_enabled(), place
        with space.update():
            source["n"] += 1
        run()

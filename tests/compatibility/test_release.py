"""The last release and this tree read each other's spaces, and this tree loads its checkpoints.

The functions that run in the ranks may use only what both have: the public API.
"""

import multiprocessing
import subprocess
import tempfile
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import spaces
from tests.data import arange, same_bits
from tests.ranks import Job

RELEASE = "98d65ca"
ROOT = Path(__file__).parents[2]
ROUTES = ["direct", "stream", "grpc"]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def released(module_lab, tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", RELEASE, "spaces", "protos", "server", "client"]
    try:
        archive = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history reaches back to {RELEASE}")
    tree = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", tree], input=archive, check=True)
    # A spawned process imports everything afresh, from the path that its parent has at the start.
    with pytest.MonkeyPatch.context() as patch:
        for folder in (tree, tree / "protos", tree / "server", tree / "client"):
            patch.syspath_prepend(folder)
        job = Job(module_lab.process(multiprocessing.get_context("spawn")) for _ in range(2))
    module_lab.open(job)
    assert all(file.is_relative_to(tree) for file in job[0].run(_sources))
    job.run(_publish)
    return job


@pytest.fixture(scope="module")
def current(module_lab):
    job = module_lab.job(2)
    job.run(_publish)
    return job


@pytest.fixture(params=["released to current", "current to released"])
def sides(request, released, current):
    """The job that has the data, and the job that takes it."""
    return (released, current) if request.param == "released to current" else (current, released)


def _sources(me):
    import spaces_client
    import spaces_protos
    import spaces_server

    return [Path(m.__file__) for m in (spaces, spaces_client, spaces_protos, spaces_server)]


def _tensors():
    return {
        "columns": arange(6, 4),
        "flat": arange(3, 5, dtype=torch.bfloat16),
        "transposed": arange(3, 2).T,
    }


def _publish(me):
    whole, rank = _tensors(), me.rank
    part = whole["columns"][:, 2 * rank : 2 * rank + 2]
    me.space.register_shard("m.columns", (6, 4), (0, 2 * rank), (6, 2), part)
    start, length = [(0, 7), (7, 8)][rank]
    me.space.register_linear(
        "m.flat", (3, 5), start, length, whole["flat"].flatten().narrow(0, start, length)
    )
    me.space.register("m.transposed", whole["transposed"])
    me.space.register_state_dict({"lr": 0.25}, prefix="m.")
    with me.space.update():
        pass


def _read(me, address, token, route):
    whole = _tensors()
    with spaces.connect(address, token, routes=[route]) as reader:
        target = {name: torch.full_like(tensor, -1) for name, tensor in whole.items()} | {"lr": 0.0}
        assert reader.pull(target, prefix="m.", min_version=1).version == 1
        assert target["lr"] == 0.25
        for name, tensor in whole.items():
            assert same_bits(target[name], tensor)
            assert same_bits(reader.get_tensor(f"m.{name}")[1:, ::2].local_copy(), tensor[1:, ::2])
        assert reader.get_tensor("m.columns").localities() == {0: 0.5, 1: 0.5}
        return list(reader.stats())


@pytest.mark.parametrize("route", ROUTES)
def test_every_layout_is_read(sides, route):
    owners, readers = sides
    access = owners[0].run(lambda me: (me.space.address, me.space.token))
    assert readers[0].run(_read, *access, route) == [route]


def _renew(me, route, value):
    """The last snapshot also has another shape."""
    state = {"same": torch.full((4,), value), "grows": torch.full((1 + value // 3,), value)}
    me.space.snapshot(state, f"renewed.{route}.")


def _pull_renewed(me, access, route, value):
    if value == 1:
        me.reader = spaces.connect(*access, routes=[route])
    target = {"same": torch.full((4,), 0), "grows": torch.full((1 + value // 3,), 0)}
    me.reader.pull(target, prefix=f"renewed.{route}.")
    if value == 3:
        me.reader.close()
    return torch.cat(list(target.values())).unique().tolist()


@pytest.mark.parametrize("route", ROUTES)
def test_a_reader_follows_snapshots_that_replace_each_other(sides, route):
    owners, readers = sides
    access = owners[0].run(lambda me: (me.space.address, me.space.token))
    for value in (1, 2, 3):
        owners.run(_renew, route, value)
        assert readers[0].run(_pull_renewed, access, route, value) == [value]


def test_with_no_choice_of_routes_a_snapshot_takes_one_that_both_sides_know(sides):
    def pull(me, access):
        with spaces.connect(*access) as reader:
            report = reader.pull(target := {"w": torch.zeros(2)}, prefix="any.")
        return target["w"].tolist(), report.bytes_by_route

    owners, readers = sides
    owners.run(lambda me: me.space.snapshot({"w": torch.ones(2)}, "any."))
    access = owners[0].run(lambda me: (me.space.address, me.space.token))
    assert readers[0].run(pull, access) == ([1, 1], {"direct": 8})


def test_a_group_a_cast_and_a_long_read_need_nothing_new_of_the_trainer(released, current):
    def pull(me, access):
        from tests.events import slow_link

        slow_link(me, 200)
        with spaces.connect(*access, routes=["stream"]) as reader:
            target = {"m.columns": torch.zeros(6, 4).bfloat16()}
            group = dist.FileStore(path, -1), me.rank, 2
            reports = [reader.pull(target, cast=True, group=one) for one in (group, None)]
            me.slow_link.__exit__(None, None, None)
            assert torch.equal(target["m.columns"], arange(6, 4).bfloat16())
            return [report.version for report in reports], reader.wait("m.")

    with tempfile.NamedTemporaryFile() as file:
        path, access = file.name, released[0].run(lambda me: (me.space.address, me.space.token))
        found = current.run(pull, access)
    assert found[0] == found[1] and len({*found[0][0], found[0][1]}) == 1


def test_a_relay_and_deltas_meet_a_side_that_knows_neither(released, current):
    def follow(me, access, **options):
        with spaces.connect(*access, routes=["stream"], **options) as reader:
            report = reader.pull(target := {"w": torch.zeros(1 << 16)}, prefix="fleet.")
        return target["w"].unique().tolist(), list(report.bytes_by_route)

    for owners, readers, new in (released, current, "relay"), (current, released, "delta"):
        options = {"delta": True} if new == "delta" else {}
        owners.run(
            lambda me, o: me.space.snapshot({"w": torch.ones(1 << 16)}, "fleet.", **o), options
        )
        access = owners[0].run(lambda me: (me.space.address, me.space.token))
        options = {"relay": True} if new == "relay" else {}
        assert readers[0].run(partial(follow, **options), access) == ([1], ["stream"])


def _keep_updating(me):
    space, tensor, stop = (
        spaces.Spaces("busy", world_size=1),
        torch.zeros(1 << 21),
        threading.Event(),
    )
    space.register("x", tensor)

    def train():
        while not stop.is_set():
            with space.update():
                tensor.add_(1)

    thread = threading.Thread(target=train)
    thread.start()
    me.stop = lambda: (stop.set(), thread.join(), space.close())
    return space.address, space.token


def _follow(me, address, token, route):
    target, version = {"x": torch.empty(1 << 21)}, 0
    with spaces.connect(address, token, routes=[route]) as reader:
        for _ in range(5):
            version = reader.pull(target, min_version=version + 1).version
            assert target["x"].min() == target["x"].max() == version


@pytest.mark.parametrize("route", ROUTES)
def test_an_owner_that_keeps_updating_gives_one_version(sides, route):
    owners, readers = sides
    access = owners[0].run(_keep_updating)
    try:
        readers[0].run(_follow, *access, route)
    finally:
        owners[0].run(lambda me: me.stop())


def _training(steps):
    torch.manual_seed(steps)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01 * (steps + 1))
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    return {"model": model, "optim": optimizer, "step": steps}


def _save(me, folder, steps, policy):
    views = {name: me.space.get_tensor(f"m.{name}") for name in _tensors()}
    state = _training(steps) | views | {"own": {me.rank: f"rank {me.rank}"}}
    spaces.save(state, folder, space=me.space, policy=policy)


def _load(me, folder, steps):
    whole, wanted = _tensors(), _training(steps)
    state = _training(0) | {name: torch.full_like(tensor, -1) for name, tensor in whole.items()}
    state["own"] = {0: "", 1: ""}
    spaces.load(state, folder)
    assert (state["step"], state["own"]) == (steps, {0: "rank 0", 1: "rank 1"})
    assert all(same_bits(state[name], tensor) for name, tensor in whole.items())
    model, optimizer = state["model"].state_dict(), state["optim"].state_dict()
    torch.testing.assert_close(model, wanted["model"].state_dict(), rtol=0, atol=0)
    moments, groups = (wanted["optim"].state_dict()[key] for key in ("state", "param_groups"))
    torch.testing.assert_close(optimizer["state"], moments, rtol=0, atol=0)
    assert optimizer["param_groups"] == groups


@pytest.mark.parametrize("policy", ["majority", "in_place"])
def test_a_checkpoint_is_loaded_and_replaced(released, current, tmp_path, policy):
    def refusal(me):
        with pytest.raises(spaces.SpacesError) as caught:
            _load(me, tmp_path, 2)
        return str(caught.value)

    released.run(_save, tmp_path, 1, policy)
    current.run(_load, tmp_path, 1)
    current.run(_save, tmp_path, 2, policy)
    assert all("format 2" in message for message in released.run(refusal))
    current.run(_load, tmp_path, 2)

"""One read sees one version, on every route, and training goes on."""

import concurrent.futures
import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces import Spaces, VersionConflictError
from spaces.sources.space import SpaceSource
from spaces_client.tensor import client_of, fixed_view
from spaces_core.faults import inject
from tests.client.routes import REMOTE_ROUTES, ROUTES, live
from tests.data import arange
from tests.events import after_each_step, reaching
from tests.ports import free_port
from tests.ranks import Job

PULLS = int(os.environ.get("TEST_PULLS", 50))
HALF = 20_000


def publish_halves(me, device="cpu"):
    me.tensors = {name: torch.zeros(HALF, device=device) for name in "ab"}
    for name, tensor in me.tensors.items():
        me.space.register_shard(name, 2 * HALF, HALF * (me.rank % 2), HALF, tensor)


def refill(me):
    with me.space.update():
        for tensor in me.tensors.values():
            tensor.fill_(me.space.version + 1)


def train_in_background(me, step=refill):
    def loop():
        while True:
            step(me)

    threading.Thread(target=loop, daemon=True).start()


def pull_whole(reader, device="cpu", **options):
    target = {name: torch.full((2 * HALF,), -1.0, device=device) for name in "ab"}
    report = reader.pull(target, **options)
    assert torch.cat(list(target.values())).unique().tolist() == [report.version]
    return report.version


def connect(lab, job, **options):
    return lab.keep(spaces.connect(job[0].run(lambda me: me.space.address), **options))


@pytest.mark.slow
@pytest.mark.timeout(120 + PULLS)
@pytest.mark.parametrize(("route", "device"), live(ROUTES))
def test_pulls_are_never_torn_and_both_sides_progress(lab, route, device):
    job = lab.job(2)
    job.run(publish_halves, device)
    job.run(train_in_background)
    if route == "local":
        versions = job[0].run(lambda me: [pull_whole(me.space) for _ in range(PULLS)])
    else:
        reader = connect(lab, job, routes=[route])
        versions = [pull_whole(reader, device) for _ in range(PULLS)]
    assert versions == sorted(versions)
    assert len(set(versions)) > PULLS // 4


@pytest.mark.slow
@pytest.mark.parametrize("where", ["between", "inside"])
def test_readers_do_not_deadlock_ranks_that_meet_in_a_collective(lab, monkeypatch, where):
    # With leases this long, one deadlock that only a lease would end fails the test.
    monkeypatch.setenv("SPACES_LEASE", "60")

    def step(me):
        if where == "between":
            refill(me)
        with me.space.update() if where == "inside" else torch.no_grad():
            dist.barrier()
            if where == "inside":
                refill(me)

    job = lab.group(2)
    job.run(lambda me: setattr(me, "space", Spaces()))
    job.run(publish_halves)
    job.run(train_in_background, step)
    address = job[0].run(lambda me: me.space.address)
    readers = Job(lab.process() for _ in range(2))
    readers.run(lambda me: setattr(me, "reader", spaces.connect(address, timeout=40)))
    for versions in readers.run(lambda me: [pull_whole(me.reader) for _ in range(40)]):
        assert versions[-1] > versions[0]


@pytest.mark.slow
@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_memory_may_move_and_be_freed_inside_update(lab, route, device):
    def step(me):
        with me.space.update():
            me.tensors["a"].untyped_storage().resize_(0)
            me.tensors["b"].data = torch.empty(HALF, device=device)
            me.tensors["a"].untyped_storage().resize_(4 * HALF)
            refill(me)

    job = lab.job(2)
    job.run(publish_halves, device)
    job.run(train_in_background, step)
    reader = connect(lab, job, routes=[route])
    assert len({pull_whole(reader, device) for _ in range(20)}) > 1


def test_ranks_replace_a_name_atomically_inside_update(lab):
    def step(me):
        with me.space.update():
            version = me.space.version + 1
            size = 1 + version % 3
            if version > 1:
                me.space.unregister("x")
            me.space.register_shard(
                "x", 2 * size, size * me.rank, size, torch.full((size,), version)
            )
            dist.barrier()
        time.sleep(0.15)  # The rest of the step, in which a read fits.

    job = lab.group(2)
    job.run(lambda me: setattr(me, "space", Spaces()))
    job.run(train_in_background, step)
    reader, seen = connect(lab, job), set()
    while len(seen) < 8:
        values = reader.get_tensor("x").local_copy().tolist()
        assert values == [values[0]] * 2 * (1 + values[0] % 3)
        seen.add(values[0])


@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_an_update_that_raises_publishes_nothing(lab, route, device):
    job = lab.job(2)
    job.run(publish_halves, device)
    reader = connect(lab, job, routes=[route])
    assert pull_whole(reader, device) == 0

    def fail(me):
        with pytest.raises(ZeroDivisionError), me.space.update():
            me.tensors["a"].fill_(1)
            raise ZeroDivisionError
        return me.space.version

    assert job[1].run(fail) == 0
    with pytest.raises(VersionConflictError, match="rank 1: version 0, inside an update"):
        pull_whole(reader, device, timeout=1.5)
    job.run(refill)
    with pytest.raises(VersionConflictError, match="An update has raised on only some"):
        pull_whole(reader, device)


def test_min_version_waits_and_a_rank_that_never_gets_there_is_named(lab):
    job = lab.job(2)
    job.run(publish_halves)
    reader = connect(lab, job)
    target = {"a": torch.zeros(2 * HALF)}
    transfer = reader.pull_async(target, min_version=2)
    job.run(refill)
    with reaching("read.behind"):
        job[0].run(refill)
    assert not transfer.done() and not target["a"].any()
    with pytest.raises(VersionConflictError, match="rank 0: version 2; rank 1: version 1"):
        pull_whole(reader, timeout=1)
    job[1].run(refill)
    assert transfer.result().version == 2 and target["a"].unique().tolist() == [2]


def test_only_replicas_at_the_version_count(lab):
    space, others = lab.space(3)
    space.register_shard("a", 2 * HALF, 0, HALF, torch.zeros(HALF))
    others.run(publish_halves)
    others.run(refill)
    assert space.get_tensor("a").local_copy().unique().tolist() == [1]


@pytest.mark.slow
def test_a_dead_reader_holds_training_for_one_lease_only(lab):
    (holder,) = job = lab.job(1)
    holder.run(publish_halves)
    address = holder.run(lambda me: me.space.address)
    reader = lab.process(SPACES_LEASE="2")

    def pin(me):
        view = spaces.connect(address).get_tensor("a")[:9]
        me.pin = SpaceSource(client_of(view)).pin([fixed_view(view)])
        return me.pin.__enter__().version

    assert reader.run(pin) == 0
    reader.kill()
    job.run(refill)
    assert holder.run(lambda me: me.space.version) == 1


@pytest.mark.slow
def test_a_hold_keeps_one_version_for_longer_than_a_lease_while_reads_go_on(lab, monkeypatch):
    monkeypatch.setenv("SPACES_LEASE", "1.5")
    job = lab.job(2)
    job.run(publish_halves)
    job.run(train_in_background)
    reader = connect(lab, job)
    views = [fixed_view(view := reader.get_tensor("a")[:])]
    with SpaceSource(client_of(view)).pin(views) as pinned:
        two_leases = time.monotonic() + 3
        while time.monotonic() < two_leases:
            assert pinned.read(views)[0].unique().tolist() == [pinned.version]
        pull_whole(reader, min_version=pinned.version + 1)
        with pytest.raises(VersionConflictError, match="moved on"):
            pinned.read(views)


def test_versions_can_be_given_and_nested_updates_make_one(space):
    space.register("x", arange(2))
    with space.update(10), space.update():
        assert space.version == 0
        with pytest.raises(VersionConflictError, match="from inside update"):
            space.get_tensor("x").local_copy()
    assert space.pull({"x": torch.empty(2)}).version == space.version == 10
    with pytest.raises(VersionConflictError, match="only rise"), space.update(10):
        pass
    assert torch.equal(space.get_tensor("x").local_copy(), arange(2))


class Delegating(torch.optim.SGD):
    def step(self, closure=None):
        torch.optim.SGD([torch.zeros(1)])  # has the base class's step fire the hooks too
        super().step(closure)
        self.param_groups[0]["params"][0].data.add_(0.5)


@pytest.mark.parametrize("kind", [torch.optim.SGD, Delegating])
def test_track_makes_each_step_one_update(lab, kind):
    space, weight = lab.space(1)[0], torch.nn.Parameter(torch.zeros(3))
    weight.grad = -torch.ones(3)
    optimizer = kind([weight], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)
    space.register("w", weight)
    space.track(optimizer)
    space.track(optimizer)
    optimizer.step()
    scheduler.step()
    with space.update():
        optimizer.step()
    assert space.version == 2
    for recover in (optimizer.step, space.update()(lambda: None)):
        before = space.version
        with mock.patch.dict(optimizer.param_groups[0], lr=None), pytest.raises(TypeError):
            optimizer.step()
        with pytest.raises(VersionConflictError):
            space.get_tensor("w").local_copy(timeout=0.2)
        recover()
        assert space.version == before + 1
        assert torch.equal(space.get_tensor("w").local_copy(), weight)
    space.close()
    optimizer.step()
    assert space.version == 4


def test_a_snapshot_keeps_its_values_and_its_version(space):
    state = {"w": arange(4), "steps": torch.tensor(1000001)}
    with space.update(7):
        pass
    space.snapshot(state, "frozen.", dtype=torch.bfloat16)
    target = {"w": torch.empty(4, dtype=torch.bfloat16), "steps": torch.tensor(0)}
    with space.update():
        state["w"].add_(1)
        assert space.pull(target, "frozen.").version == 7
        with pytest.raises(VersionConflictError, match="inside an update"):
            space.snapshot(state)
    assert (target["w"].tolist(), target["steps"].item()) == ([0, 1, 2, 3], 1000001)
    space.register("live", arange(1))
    with pytest.raises(VersionConflictError, match="a snapshot of version 7"):
        space.pull({"live": torch.empty(1), "frozen.steps": torch.tensor(0)}, timeout=0.3)


@pytest.mark.parametrize("route", [None, "stream", "grpc"])
def test_snapshots_without_updates_are_never_mixed(lab, route):
    def step(me):
        from torch.distributed.tensor import DTensor, Shard

        local = torch.full((HALF,), float(me.count))
        tensor = DTensor.from_local(local, me.mesh, [Shard(0)])
        me.space.snapshot({"a": tensor, "b": tensor})
        me.count += 1
        dist.barrier()
        time.sleep(0.05)

    def start(me):
        me.space, me.count = Spaces(), 0
        me.mesh = dist.init_device_mesh("cpu", (2,))
        step(me)

    job = lab.group(2)
    job.run(start)
    job.run(train_in_background, step)
    reader, version = connect(lab, job, routes=route and [route]), 0
    for _ in range(8):
        version = pull_whole(reader, min_version=version + 1)
    assert version >= 8


@pytest.mark.parametrize(("ranks", "routes", "used"), [(1, None, "mapped"), (5, ["grpc"], "grpc")])
def test_a_slow_reader_gets_a_whole_snapshot(lab, ranks, routes, used):
    def snapshot(me):
        me.count = getattr(me, "count", -1) + 1
        me.space.snapshot({str(me.rank): torch.full((HALF,), me.count)})

    job, turn = lab.job(ranks), threading.Lock()
    job.run(snapshot)
    reader = connect(lab, job, routes=routes)

    def overtake(attempt):
        time.sleep(0.3)  # A slow reader.
        with turn:
            job.run(snapshot)

    target = {str(rank): torch.zeros(HALF, dtype=torch.int64) for rank in range(ranks)}
    with after_each_step(overtake):
        report = reader.pull(target)
    assert torch.cat(list(target.values())).unique().tolist() == [report.version]
    assert set(report.bytes_by_route) == {used}


def test_a_snapshot_keeps_another_threads_update_out(space):
    state = {"a": torch.zeros(2), "b": torch.zeros(2)}
    trainer = threading.Thread(target=space.update()(lambda: [t.add_(1) for t in state.values()]))

    def start_training():
        with reaching("update.held"):
            trainer.start()

    with inject("snapshot.copying", start_training):
        space.snapshot(state)
    trainer.join()
    report = space.pull(target := {"a": torch.ones(2), "b": torch.ones(2)})
    assert (report.version, space.version) == (0, 1)
    assert not target["a"].any() and not target["b"].any()


@pytest.mark.slow
def test_updates_that_outlast_a_lease_do_not_starve_readers(lab, monkeypatch):
    def step(me):
        with me.space.update():
            time.sleep(1.2)
            refill(me)

    monkeypatch.setenv("SPACES_LEASE", "0.8")
    job = lab.job(1)
    job.run(lambda me: setattr(me, "tensors", {name: torch.zeros(2 * HALF) for name in "ab"}))
    job.run(lambda me: list(me.space.register_state_dict(me.tensors)))
    job.run(train_in_background, step)
    assert pull_whole(connect(lab, job), timeout=20) > 0


def test_a_holder_that_dies_inside_an_update_leaves_its_replica_readable(lab):
    job = lab.job(2)
    job.run(lambda me: me.space.register("x", arange(2)))
    reader = connect(lab, job)
    reader.names()
    reader.get_tensor("x").local_copy()
    (first,) = reader.stats()["direct"]
    job[first].run(lambda me: setattr(me, "open", me.space.update()) or me.open.__enter__())
    with reaching("read.behind"):
        transfer = reader.get_tensor("x").to_local_async(timeout=20)
    job[first].kill()
    assert transfer.result().tolist() == [0, 1]


def test_a_job_that_comes_back_at_an_older_version_is_read(lab):
    def start(me, port, version):
        me.space = Spaces(port=port)
        with me.space.update(version):
            me.space.register("live", arange(1))
        me.space.snapshot({"x": torch.tensor(version)})

    port, target = free_port(), {"x": torch.tensor(0)}
    (old := lab.process()).run(start, port, 50)
    reader = lab.keep(spaces.connect(f"127.0.0.1:{port}", timeout=20))
    assert reader.pull(target).version == 50
    old.kill()
    lab.process().run(start, port, 40)
    assert reader.pull(target).version == target["x"] == 40
    with pytest.raises(VersionConflictError, match="did not reach version 41 .* version 40"):
        reader.pull(target, min_version=41, timeout=0.5)


@pytest.mark.parametrize("then", ["nothing", "register", "unregister"])
def test_memory_that_is_freed_in_one_update_and_back_in_the_next(space, then):
    offloaded = torch.ones(2)
    space.register("x", offloaded)
    with space.update():
        offloaded.untyped_storage().resize_(0)
    assert space.names() == []
    if then == "register":
        space.register("x", torch.full((2,), 2.0))
    elif then == "unregister":
        space.unregister("x")
    with space.update():
        offloaded.untyped_storage().resize_(8)
        offloaded.fill_(-1)
    found = [space.get_tensor(name).local_copy()[0] for name in space.names()]
    assert found == {"nothing": [-1], "register": [2], "unregister": []}[then]


def test_a_read_between_two_ranks_snapshots_of_a_new_length_waits_for_the_second(lab):
    def step(me):
        with me.space.update():
            pass

    space, [other] = lab.space(2)
    space.snapshot({"log": "a"})
    other.run(lambda me: me.space.snapshot({"log": "a"}))
    other.run(step)
    space.snapshot({"log": 100 * "a"})
    assert space.names() == ["log"]
    target = {"log": ""}
    pull = space.pull_async(target)
    with pytest.raises(concurrent.futures.TimeoutError):
        pull.result(0.5)
    other.run(lambda me: me.space.snapshot({"log": 100 * "a"}))
    assert pull.result().version == 1 and target == {"log": 100 * "a"}

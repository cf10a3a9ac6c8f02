"""What a plan survives. Each test counts the plans that are built, and checks the bytes."""

import threading
from contextlib import contextmanager

import pytest
import torch

import spaces
from spaces_client.read import plan_cache
from spaces_core.faults import inject

NAMES = [f"w{index}" for index in range(20)]
ROUTES = ["direct", "stream", "grpc"]


@contextmanager
def builds():
    found = []
    with inject("plan.build", lambda: found.append(1)):
        yield found


def filled(value):
    return {name: torch.full((4, 600), float(value + n)) for n, name in enumerate(NAMES)}


def holds(target, value):
    return all(torch.equal(target[k].float(), v) for k, v in filled(value).items())


def publish(me, value):
    me.state = filled(value)
    me.space.register_state_dict(me.state)


def step(me, value, *, in_place=True):
    with me.space.update():
        for name, new in filled(value).items():
            if in_place:
                me.state[name].copy_(new)
            else:
                me.state[name].data = new


def connect(job, route="direct"):
    address, token = job[0].run(lambda me: (me.space.address, me.space.token))
    return spaces.connect(address, token, routes=[route], timeout=30)


@pytest.fixture(scope="module")
def owner(module_lab):
    return module_lab.job(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("route", ["mapped", *ROUTES])
def test_new_snapshots_keep_the_plan_however_many_are_missed(owner, route, dtype):
    target = {name: tensor.to(dtype) for name, tensor in filled(0).items()}
    with connect(owner, route) as reader, builds() as built:
        for count in (1, 1, 1, 3, 9, 1):
            for value in range(count):
                owner.run(lambda me, v: me.space.snapshot(filled(v)), 10 * count + value)
            report = reader.pull(target, cast=True)
            assert holds(target, 11 * count - 1)
            assert report.version == owner[0].run(lambda me: me.space.version)
    assert len(built) == 1


def test_a_direct_reader_finds_a_new_snapshot_with_no_call(owner):
    target = filled(0)
    owner.run(lambda me: me.space.snapshot(filled(1)))
    with connect(owner) as reader:
        reader.pull(target)
        for value in (2, 3):
            owner.run(lambda me, v: me.space.snapshot(filled(v)), value)
            with inject("channel.call", lambda method: pytest.fail(f"{method} was called")):
                reader.pull(target)
            assert holds(target, value)


@pytest.mark.parametrize("route", ROUTES)
def test_moved_storage_and_other_names_keep_the_plan(owner, route):
    target = filled(0)
    owner.run(publish, 1)
    with connect(owner, route) as reader, builds() as built:
        reader.pull(target)
        owner.run(lambda me: step(me, 2, in_place=False))
        owner.run(lambda me: me.space.register(f"other {route}", torch.ones(1)))
        assert f"other {route}" in reader.pull(target).unused and holds(target, 2)
        reader.pull(target := filled(0))
        assert holds(target, 2)
    assert len(built) == 1


@pytest.mark.parametrize("change", ["strides", "freeze"])
def test_a_new_geometry_is_planned_again(owner, change):
    def alter(me):
        if change == "freeze":
            me.space.snapshot(filled(2))
        else:
            me.space.register_state_dict({k: v.T.contiguous().T for k, v in filled(2).items()})

    target = filled(0)
    owner.run(publish, 1)
    with connect(owner) as reader, builds() as built:
        reader.pull(target)
        owner.run(alter)
        reader.pull(target)
    assert holds(target, 2) and len(built) == 2


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_wait_keeps_the_plan(lab, replicas, frozen):
    def advance(me, value):
        me.space.snapshot(filled(value)) if frozen else step(me, value)

    job, target, waits = lab.job(replicas), filled(0), threading.Semaphore(0)
    job.run(publish, 0)
    job.run(advance, 1)
    with connect(job) as reader:
        version = reader.pull(target).version
        with builds() as built, inject("read.behind", waits.release):
            future = reader.pull_async(target, min_version=version + 1)
            assert all(waits.acquire(timeout=20) for _ in range(3))
            assert not built
            job.run(advance, 2)
            assert future.result().version == version + 1 and holds(target, 2)
            # A replica that gets there first may be worth a plan, which is not kept.
            assert replicas > 1 or not built
        with builds() as built:
            reader.pull(target)
    assert not built


def test_a_wait_turns_to_the_replica_whose_snapshot_is_new_enough(lab):
    job, target = lab.job(2), filled(0)
    job.run(lambda me: me.space.snapshot(filled(1)))
    with connect(job) as reader:
        reader.pull(target)
        job[1].run(lambda me: me.space.snapshot(filled(2)))
        assert reader.pull(target, min_version=1).version == 1 and holds(target, 2)


def test_each_name_comes_from_the_replica_whose_snapshot_of_it_is_new_enough(lab):
    def offer(me):
        me.space.snapshot(filled(1))
        me.space.snapshot({name: filled(2)[name] for name in NAMES[10 * me.rank :][:10]})

    job, target = lab.job(2), filled(0)
    job.run(offer)
    with connect(job) as reader:
        assert reader.pull(target, min_version=1, timeout=5).version == 1 and holds(target, 2)


def test_no_number_of_small_reads_evicts_a_large_plan(owner, monkeypatch):
    monkeypatch.setattr(plan_cache, "_SMALL_BYTES", 100_000)
    names = [f"many.{index}" for index in range(2000)]
    owner.run(lambda me: me.space.snapshot({name: torch.ones(50) for name in names}))
    target = {name: torch.zeros(50) for name in names}
    with connect(owner) as reader:
        reader.pull(target)
        for index in range(50):
            assert reader.get_tensor("many.0")[index].local_copy() == 1
        assert len(reader._client.engine.plans) < 10
        with builds() as built:
            reader.pull(target)
    assert not built


def test_a_snapshot_keeps_its_version_beside_a_live_replica_that_is_passed_over(lab):
    def offer(me):
        state = {"w": torch.full((4,), float(me.rank))}
        me.space.register_state_dict(state) if me.rank else me.space.snapshot(state)
        with me.space.update():
            pass

    job, versions = lab.job(2), set()
    job.run(offer)
    # Each reader has a preference of its own.
    while len(versions) < 2:
        with connect(job) as reader:
            reader.names()
            versions.add(version := reader.pull(target := {"w": torch.empty(4)}, timeout=5).version)
            assert target["w"].tolist() == [version] * 4

"""`follow` and `versions`: which versions a loop gets, and how it ends."""

import gc
import threading
from contextlib import closing
from itertools import islice

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import spaces
from spaces.job import lifecycle
from spaces.space import rank_of
from spaces_core.faults import inject
from spaces_server.services.grpc import followers
from tests.events import eventually, reaching
from tests.interrupts import everywhere
from tests.ports import free_port
from tests.ranks import Job
from tests.sync.jobs import KINDS, readers, step, trainer


def close(me):
    me.space.close()


def start_closing(job):
    for rank in job:
        rank.start(close)


def closed(job):
    return not any(rank.busy(8) or rank.result() for rank in job)


def listed(job):
    return job[0].run(lambda me: len(rank_of(me.space).server.followers.names()))


def follow(lab, job, **options):
    """A loop that checks the weights and gives their versions."""
    reader, target = lab.keep(spaces.connect(job.address, "t")), {"w": torch.empty(job.size)}

    def version_of(report):
        assert target["w"].min() == target["w"].max() == report.version
        return report.version

    return map(version_of, reader.follow(target, **options))


def begin(me, **options):
    me.loop = me.reader.follow(me.target, **options)
    return next(me.loop).version


def rest(me):
    return [report.version for report in me.loop]


def while_waiting(action):
    """Do something once, as soon as a loop of this process has found nothing to take."""
    pending = [action]
    return inject("follow.waiting", lambda _: pending and pending.pop()())


@pytest.mark.parametrize("kind", KINDS)
def test_a_slow_follower_gets_every_nth_version_and_the_last(lab, kind):
    job = trainer(lab, kind, ranks=2, version=3)
    loop = follow(lab, job, every=10)
    assert next(loop) == 3
    job.run(step, 9)
    with while_waiting(lambda: job.run(step, 10)):
        assert next(loop) == 10
    job.run(step, 31)
    assert next(loop) == 31
    job.run(step, 34)
    start_closing(job)
    assert next(loop) == 34
    assert all(rank.busy() for rank in job)
    assert list(loop) == []
    assert closed(job)


@pytest.mark.parametrize("kind", KINDS)
def test_a_restarted_trainer_is_followed_at_lower_numbers(lab, kind):
    port = free_port()
    job = trainer(lab, kind, port=port, version=50)
    loop = follow(lab, job, every=5, min_version=40)
    assert next(loop) == 50
    job[0].kill()
    job = trainer(lab, kind, port=port, version=20)
    # The new run hears of the follower while the loop's body runs.
    assert eventually(lambda: listed(job))
    job.run(step)
    start_closing(job)
    assert list(loop) == [21]
    assert closed(job)


def test_a_trainer_that_dies_during_a_pull_may_take_its_time_once_it_is_back(lab):
    port = free_port()
    job, again = trainer(lab, "live", port=port), Job([lab.process()])

    def restart(_):
        if not again[0].run(hasattr, "space"):
            job[0].kill()
            lab.open(again, token="t", port=port)

    def publish(me, size):
        me.space.snapshot({"w": torch.full([size], 3.0)}, version=3)

    loop = follow(lab, job, timeout=2)
    with inject("read.attempt", restart), while_waiting(lambda: again.run(publish, job.size)):
        assert next(loop) == 3


@pytest.mark.parametrize("second_rank", ["finishes", "dies"])
def test_the_loop_ends_only_when_all_ranks_have_finished(lab, second_rank):
    job = trainer(lab, "snapshot", ranks=2)
    loop = follow(lab, job, every=10, timeout=0.5)
    assert next(loop) == 0
    job.run(step)
    job[0].start(close)
    # No later version can be whole, so this one is the last.
    assert next(loop) == 1
    if second_rank == "finishes":
        with while_waiting(lambda: job[1].start(close)):
            assert list(loop) == []
    else:
        with while_waiting(job[1].kill), pytest.raises(ConnectionError, match="crashed.*rank 1"):
            next(loop)
    assert closed(job[:1])


def test_a_replica_that_has_finished_early_holds_no_version_back(lab):
    job = lab.job(2, token="t")
    job.run(lambda me: me.space.snapshot({"w": torch.zeros(4)}, version=0))
    job.address, job.size = job[0].run(lambda me: me.space.address), 4
    loop = follow(lab, job)
    assert next(loop) == 0
    job[0].start(close)
    job[1].run(lambda me: me.space.snapshot({"w": torch.full((4,), 7.0)}, version=7))
    assert next(loop) == 7
    job[1].start(close)
    assert list(loop) == []


def test_followers_that_have_left_died_or_frozen_do_not_keep_the_trainer(lab):
    job = trainer(lab, "snapshot", timeout=600)
    job.run(lambda me: setattr(followers, "_LEASE_SECONDS", 0.3))
    dead, frozen = others = readers(lab, job, 2)
    others.run(begin)
    reader = lab.keep(spaces.connect(job.address, "t"))
    for _ in reader.versions():
        assert listed(job) == 3
        break
    for _ in reader.follow({}):
        break
    reader.follow({})

    def interrupt():
        raise KeyboardInterrupt

    for loop in (reader.versions(), reader.follow({})):
        with while_waiting(interrupt), pytest.raises(KeyboardInterrupt):
            list(loop)
    with spaces.connect(job.address, "t") as second:
        left_open = second.versions()
    with pytest.raises(spaces.ClosedError):
        next(left_open)
    dead.kill()
    assert eventually(lambda: listed(job) == 1)
    frozen.freeze()
    job.run(step)
    start_closing(job)
    assert closed(job)


def test_an_interrupt_at_any_point_leaves_no_follower_and_no_pin(lab, space):
    space.register("w", torch.ones(2))
    reader, target = lab.keep(spaces.connect(space.address)), {"w": torch.zeros(2)}

    def follow_and_verify():
        with closing(reader.follow(target)) as loop:
            next(loop)
            reader.verify(target)

    follow_and_verify()
    for place in everywhere(follow_and_verify, stride=97):
        gc.collect()
        assert eventually(lambda: not rank_of(space).server.followers.names(), 5), place
        assert eventually(lambda: not space.metrics()["pins"], 5), place


def test_a_follower_that_is_too_slow_hears_what_it_has_missed(lab):
    job = trainer(lab, "snapshot")
    job.run(lambda me: setattr(rank_of(me.space).client, "timeout", 0.3))
    behind, level = follow(lab, job), follow(lab, job)
    assert next(behind) == 0
    job.run(step)
    assert next(level) == 1
    with reaching("follow.finished"):
        job.run(close)
    assert list(level) == []
    with pytest.raises(spaces.VersionGoneError, match=r"finished at version 1.*Spaces\(timeout="):
        next(behind)


@pytest.mark.parametrize("end", ["finishes", "dies"])
def test_the_ranks_of_a_sharded_target_agree_on_each_version_and_on_the_end(lab, group, end):
    job, members = trainer(lab, "live"), group(2)

    def connect(me, address, size):
        me.reader = spaces.connect(address, "t")
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        me.target = {"w": zeros(size, device_mesh=mesh, placements=[Shard(0)])}
        first = me.reader.pull(me.target)
        me.loop = me.reader.follow(me.target, newer_than=first, timeout=1 if end == "dies" else 60)
        return first.version

    assert members.run(connect, job.address, job.size) == [0, 0]
    job.run(step)
    members[0].start(rest)
    job.run(step)
    if end == "finishes":
        start_closing(job)
    else:
        job[0].kill()
    members[1].start(rest)
    for member in members:
        if end == "finishes":
            assert member.result() == [2]
            assert member.run(lambda me: me.target["w"].to_local().unique().tolist()) == [2]
        else:
            with pytest.raises(spaces.PeerUnavailableError):
                member.result()
    members.run(lambda me: me.reader.close())


def test_relays_all_get_the_last_version(lab):
    job = trainer(lab, "snapshot", mib=2)
    fleet = readers(lab, job, 3, route="stream", relay=True)
    assert fleet.run(begin) == [0] * 3
    job.run(step)
    start_closing(job)
    assert fleet.run(lambda me: (rest(me), me.reader.close())[0]) == [[1]] * 3
    assert closed(job)


def test_ranks_follow_the_holders_of_their_own_names_in_their_own_space(lab):
    job = lab.job(3)
    learner, actors = job[0], Job(job[1:])
    learner.run(lambda me: me.space.snapshot({"policy": torch.zeros(2)}, version=0))

    def join(me):
        me.space.register(f"rewards.{me.rank}", torch.zeros(2))
        me.reader, me.target = me.space, {"w": torch.empty(2)}
        return begin(me, mapping={"w": "policy"})

    assert actors.run(join) == [0, 0]
    learner.run(lambda me: me.space.snapshot({"policy": torch.ones(2)}, version=1))
    learner.start(close)
    assert actors.run(rest) == [[1], [1]]
    actors.run(close)
    assert closed([learner])


@pytest.mark.parametrize("start", ["newer_than", "min_version"])
def test_other_tensors_of_the_space_do_not_hold_the_first_version_back(lab, start):
    job = lab.job(2, token="t")
    job[0].run(lambda me: me.space.snapshot({"w": torch.zeros(2)}, version=0))
    job[1].run(lambda me: me.space.register("rewards", torch.zeros(2)))
    reader = lab.keep(spaces.connect(job[0].run(lambda me: me.space.address), "t"))
    target = {"w": torch.empty(2)}
    loop = reader.follow(target, **{start: reader.pull(target) if start == "newer_than" else 1})
    job[0].run(lambda me: me.space.snapshot({"w": torch.ones(2)}, version=1))
    start_closing(job)
    assert [report.version for report in loop] == [1]


def test_an_exit_does_not_wait_for_a_loop_that_its_own_thread_has_left_open(lab):
    def run(me):
        space = spaces.Spaces(timeout=600)
        space.register("w", torch.zeros(2))
        loop = spaces.connect(space.address).follow({})
        next(loop)
        lifecycle.close_all(wait=True)

    process = lab.process()
    process.start(run)
    assert not process.busy(8)
    process.result()


def test_a_tracked_model_is_followed_to_its_last_step(lab, space):
    model, copy = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    space.register_module(model)
    loop = lab.keep(spaces.connect(space.address)).follow(copy, every=100)
    assert next(loop).version == 0
    for _ in range(3):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    closer = threading.Thread(target=space.close)
    closer.start()
    assert [report.version for report in loop] == [3]
    closer.join()
    assert torch.equal(copy.weight, model.weight)


def test_versions_moves_nothing_and_goes_on_from_what_was_taken(lab, space):
    reader = lab.keep(spaces.connect(space.address))

    def publish(version):
        space.snapshot({"w": torch.zeros(2)}, version=version)

    with reader.versions(timeout=0) as versions:
        with while_waiting(lambda: publish(1)):
            assert (next(versions), versions.run_id) == (1, space.run_id)
        publish(2)
        versions.took(2, space.run_id)
        with while_waiting(lambda: publish(3)):
            assert next(versions) == 3
        with while_waiting(threading.Thread(target=versions.close).start):
            assert list(versions) == []
    assert reader.stats() == {}


def test_a_target_that_takes_no_bytes_gets_each_version_once(lab):
    job = trainer(lab, "live", version=5)
    reader = lab.keep(spaces.connect(job.address, "t"))
    loop = reader.follow({"w": torch.empty(1)}, mapping={"w": None})
    start_closing(job)
    assert [report.version for report in islice(loop, 3)] == [5]


def test_mistakes_are_refused_and_never_waited_on_for_ever(lab, space):
    space.register("policy.w", torch.zeros(2))
    space.register_shard("half.w", 4, 0, 2, torch.zeros(2))
    reader = lab.keep(spaces.connect(space.address))
    for call, error in [
        (lambda: reader.versions(every=0), spaces.SettingError),
        (lambda: reader.versions(every=1.5), spaces.ArgumentError),
        (lambda: reader.versions(timeout=-1), spaces.SettingError),
        (lambda: reader.follow({}, prefix=1), spaces.ArgumentError),
        (lambda: reader.follow({}, newer_than=3), spaces.ArgumentError),
        (lambda: reader.follow(3), spaces.LayoutError),
        (lambda: next(reader.versions("polcy.", timeout=0)), spaces.TensorNotFoundError),
        (lambda: next(reader.versions("half.", timeout=0)), spaces.IncompleteTensorError),
    ]:
        with pytest.raises(error):
            call()

"""Ranks that agree on versions by counting stay in step, or their readers raise."""

import pytest
import torch
import torch.distributed as dist

import spaces
from spaces import Spaces, SpacesError
from spaces.adapters.shards import BoxShard
from spaces_core.geometry.boxes import Box
from tests.client.routes import REMOTE_ROUTES, live

CURE = r"update\(version=\) or track\(optimizer, version=\)"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def parted():
    return pytest.raises(spaces.VersionConflictError, match=CURE)


def publish(me, device="cpu"):
    me.shard = torch.nn.Parameter(torch.zeros(1, device=device), requires_grad=False)
    me.space.register_shard("w", 2, me.rank, 1, me.shard)


def step(me, number, version=None):
    with me.space.update(version):
        me.shard.fill_(number)


def fail(me):
    with pytest.raises(ZeroDivisionError), me.space.update():
        raise ZeroDivisionError


@pytest.fixture
def job(lab):
    job = lab.job(2)
    job.run(publish)
    return job


def puller(lab, job, device="cpu", **options):
    reader = lab.keep(spaces.connect(job[0].run(lambda me: me.space.address), **options))

    def pull():
        reader.pull(target := {"w": torch.empty(2, device=device)})
        return target["w"].tolist()

    assert pull() == [0, 0]
    return pull


def test_a_repeated_extra_versions_the_version_of_a_rank_that_has_nothing_in_it(lab, job):
    pull = puller(lab, job)
    job.run(step, 4)
    for _ in range(2):
        job.run(lambda me: me.space.snapshot({"x": me.shard} if me.rank else {}, "eval."))
    job.run(step, 5)
    assert job.run(lambda me: me.space.version) == [3, 3]
    assert pull() == [5, 5]


def test_snapshots_of_different_names_share_a_version(space):
    for state in ({"a": torch.ones(1)}, {}, {}, {"b": torch.ones(1)}):
        space.snapshot(state)
    assert space.pull({"a": torch.empty(1), "b": torch.empty(1)}).version == space.version == 0


def test_a_snapshot_that_shares_no_name_with_the_last_one_raises_the_version_too(lab, job):
    pull = puller(lab, job)
    for name in "ab":
        job.run(lambda me, name: me.space.snapshot({"c" if me.rank else name: me.shard}), name)
    job.run(step, 1)
    assert job.run(lambda me: me.space.version) == [2, 2] and pull() == [1, 1]


def test_a_reader_raises_if_snapshots_have_raised_only_one_ranks_version(lab, job):
    pull = puller(lab, job)
    job[1].run(lambda me: [me.space.snapshot({"c": me.shard}) for _ in range(2)])
    job[0].run(step, 1)
    with parted():
        pull()
    job.run(step, 2, 10)
    assert pull() == [2, 2]


def test_a_reader_raises_if_only_one_rank_has_loaded_published_state(lab, job):
    def load(me):
        (model := torch.nn.ParameterList([me.shard])).load_state_dict(model.state_dict())

    pull = puller(lab, job)
    job[0].run(load)
    job[1].run(step, 1)
    with pytest.raises(spaces.VersionConflictError, match="Load before you publish"):
        pull()


@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_after_an_update_that_raised_readers_raise_until_one_is_numbered(lab, route, device):
    (job := lab.job(2)).run(publish, device)
    pull = puller(lab, job, device, routes=[route])
    job[0].run(fail)
    job[1].run(step, 1)
    job[0].run(step, 2)
    with parted():
        pull()
    job.run(step, 3, 3)
    assert pull() == [3, 3]


def test_a_retry_works_if_it_is_numbered_or_if_all_ranks_make_it(lab, job):
    pull = puller(lab, job)
    job[0].run(fail)
    job.run(step, 1, 1)
    assert pull() == [1, 1]
    job.run(fail)
    job.run(step, 2)
    assert pull() == [2, 2]


def test_a_snapshot_that_raised_on_one_rank_shows_in_the_next(lab, job):
    def snapshot(me, value):
        me.space.snapshot({"w": BoxShard((2,), Box((me.rank,), (1,)), torch.full((1,), value))})

    job.run(snapshot, 0.0)
    pull = puller(lab, job)
    with pytest.raises(SpacesError):
        job[0].run(lambda me: me.space.snapshot({"w": object()}))
    job[0].run(snapshot, 2.0)
    job[1].run(snapshot, 1.0)
    with parted():
        pull()


def open_with_group(job):
    job.run(lambda me: setattr(me, "space", Spaces()))
    job.run(publish)
    return job


@pytest.mark.parametrize("route", ["direct", "stream"])
@pytest.mark.parametrize("skipped", [2, 5, 7])
def test_an_update_that_one_rank_skips_shows_in_the_jobs_collectives(lab, route, skipped):
    def train(me):
        for number in range(1, 9):
            dist.all_reduce(torch.ones(1))
            # Rank 0 has not got to the update of step 8 yet.
            if number != (skipped if me.rank else 8):
                step(me, number)

    job = open_with_group(lab.group(2))
    pull = puller(lab, job, routes=[route])
    job.run(train)
    assert job.run(lambda me: me.space.version) == [7, 7]
    with parted():
        pull()
    job.run(step, 9, 9)
    assert pull() == [9, 9]


def test_the_collectives_vouch_for_a_retry_and_for_ranks_that_send_messages(lab):
    def train(me, number):
        for _ in range(number % 3 + 1):
            dist.all_reduce(torch.ones(1))
        if number % 2 and me.rank < 2:
            (dist.recv if me.rank else dist.send)(torch.ones(1), 1 - me.rank)
        if (me.rank, number) == (0, 3):
            fail(me)
        step(me, number)

    job = lab.group(3)
    job.run(lambda me: setattr(me, "space", Spaces()))
    job.run(lambda me: setattr(me, "shard", torch.zeros(1)))
    job.run(lambda me: me.space.register_shard("w", 3, me.rank, 1, me.shard))
    reader = lab.keep(spaces.connect(job[0].run(lambda me: me.space.address)))
    for number in range(1, 8):
        job.run(train, number)
        assert reader.get_tensor("w").local_copy().tolist() == [number] * 3


def test_stages_may_update_on_either_side_of_a_collective(lab):
    def train(me, number):
        calls = [lambda: step(me, number), lambda: dist.all_reduce(torch.ones(1))]
        for call in reversed(calls) if me.rank else calls:
            call()

    job = open_with_group(lab.group(2))
    pull = puller(lab, job)
    for number in range(1, 5):
        job.run(train, number)
        assert pull() == [number] * 2


def test_numbered_steps_stay_together_when_a_rank_skips_one(lab, job):
    def train(me):
        me.shard.grad = -torch.ones(1)
        optimizer = torch.optim.SGD([me.shard], lr=1)
        me.space.track(optimizer, version=lambda: number)
        for number in (1, 2, 3):
            me.shard.fill_(number - 1)
            if (me.rank, number) == (0, 2):
                with pytest.raises(ZeroDivisionError):
                    optimizer.step(lambda: 1 / 0)
                continue
            optimizer.step()
        return me.space.version

    pull = puller(lab, job)
    assert job.run(train) == [3, 3]
    assert pull() == [3, 3]

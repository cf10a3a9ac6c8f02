"""Ranks that agree on versions by counting stay in step, or everybody is told."""

import warnings
from contextlib import contextmanager

import pytest
import torch

import spaces
from spaces import Spaces, SpacesError
from tests.client.routes import REMOTE_ROUTES, live

CURE = r"update\(version=\) or track\(optimizer, version=\)"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@contextmanager
def warning(expected):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.warns(UserWarning, match=CURE) if expected else torch.no_grad():
            yield


def publish(me, device="cpu"):
    me.shard = torch.nn.Parameter(torch.zeros(1, device=device), requires_grad=False)
    me.space.register_shard("w", 2, me.rank, 1, me.shard)


def step(me, number, version=None, warns=False):
    with warning(warns), me.space.update(version):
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


def test_a_repeated_snapshot_raises_the_version_of_a_rank_that_has_nothing_in_it(lab, job):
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


def test_a_reader_warns_if_snapshots_have_raised_only_one_ranks_version(lab, job):
    pull = puller(lab, job)
    for name in "ab":
        job.run(lambda me, name: me.space.snapshot({"c" if me.rank else name: me.shard}), name)
    job[0].run(step, 1)
    with warning(True):
        pull()
    job.run(step, 2, 10)
    assert pull() == [2, 2]


@pytest.mark.parametrize(("route", "device"), live(REMOTE_ROUTES))
def test_after_an_update_that_raised_both_sides_warn_until_one_is_numbered(lab, route, device):
    (job := lab.job(2)).run(publish, device)
    pull = puller(lab, job, device, routes=[route])
    job[0].run(fail)
    job[1].run(step, 1)
    job[0].run(step, 2, None, True)
    with warning(True):
        assert pull() == [2, 1]
    job.run(step, 3, 3)
    assert pull() == [3, 3]


@pytest.mark.parametrize("version", [None, 1])
def test_a_retry_works_and_is_quiet_if_it_is_numbered(lab, job, version):
    pull = puller(lab, job)
    job[0].run(fail)
    job[0].run(step, 1, version, version is None)
    job[1].run(step, 1, version)
    with warning(version is None):
        assert pull() == [1, 1]


def test_a_trainer_that_only_takes_snapshots_is_warned_of_one_that_raised(job):
    def snapshots(me):
        me.space.snapshot({"x": me.shard})
        with pytest.raises(SpacesError):
            me.space.snapshot({"x": object()})
        with warning(True):
            me.space.snapshot({"x": me.shard})

    job[0].run(snapshots)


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
            with warning(False):
                optimizer.step()
        return me.space.version

    pull = puller(lab, job)
    assert job.run(train) == [3, 3]
    assert pull() == [3, 3]


def tracked(space, *modules):
    optimizers = [torch.optim.SGD(module.parameters(), lr=1) for module in modules]
    for optimizer in optimizers:
        space.track(optimizer)
    return lambda: [optimizer.step() for optimizer in optimizers]


@pytest.mark.parametrize("register", [Spaces.register_module, lambda space, model: None])
def test_two_optimizers_of_one_model_are_pointed_to_update(space, register):
    register(space, model := torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)))
    step_both = tracked(space, *model)
    with space.update():
        step_both()
    assert space.version == 1
    with pytest.warns(UserWarning, match=r"inside one `with space.update\(\):`"):
        step_both()


def test_optimizers_of_two_models_and_an_optimizers_successor_are_quiet(space):
    one, other = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    space.register_module(one, "one.")
    space.register_module(other, "other.")
    tracked(space, one, other, one)()
    assert space.version == 3

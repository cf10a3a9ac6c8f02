"""A collective that one rank misses, or is interrupted in, costs that call and no other."""

import itertools

import pytest
import torch

import spaces
from spaces.collectives import all_gather, all_reduce, all_to_all, barrier
from tests.collectives.test_calls import held_once_settled, outcome
from tests.interrupts import interrupt_at
from tests.ranks import Job

CALLS = {
    "all_gather": lambda space, x, **options: all_gather(space, x[None], **options).sum(),
    "all_to_all": lambda space, x, **options: sum(
        all_to_all(space, [x.expand(3, len(x))], None, **options).wait()
    ).sum(),
}


def train(me, step):
    with me.space.update(version=step):
        pass


def look_at_the_contributions(me):
    """Waits until the others are in their third call."""
    client = me.space._client
    others = client.directory.peers[:2]

    def seen():
        return all(any("/3/" in name for name in client.directory.names_of(p)) for p in others)

    assert client.directory.wait_for(seen, client.begin(30), watching=others)


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("found_by", ["timeout", "shape", "timeout, with their data still cached"])
def test_a_rank_that_skips_a_call_rejoins_at_the_next(lab, kind, found_by):
    def run(me, step, timeout=None):
        train(me, step + 1)
        x = torch.zeros(step if found_by == "shape" else 1)
        x[0] = step
        return outcome(me, lambda space, _: CALLS[kind](space, x, timeout=timeout))

    job = lab.job(3)
    job.run(lambda me: (train(me, 1), barrier(me.space)))
    assert job.run(run, 1) == [3, 3, 3]
    if found_by == "shape":
        job[2].start(run, 3)
    for rank in job[:2]:
        rank.start(run, 2, {"shape": None, "timeout": 0.3}.get(found_by, 1.0))
    if "cached" in found_by:
        job[2].run(look_at_the_contributions)
    assert all(isinstance(rank.result(), Exception) for rank in job[:2])
    if found_by != "shape":
        job[2].start(run, 3)
    assert [*Job(job[:2]).run(run, 3), job[2].result()] == [9, 9, 9]
    assert job.run(run, 4) == [12, 12, 12]
    assert job.run(held_once_settled) == [[], [], []]


@pytest.mark.parametrize("skipped", [2, 3])
def test_a_rank_that_skips_a_call_and_makes_the_next_at_once_is_not_paired_with_it(lab, skipped):
    def run(me):
        sums = []
        for step in range(1, 5):
            train(me, step)
            if (me.rank, step) != (1, skipped):
                try:
                    sums.append(all_reduce(me.space, torch.tensor(step)).item())
                except spaces.VersionConflictError as error:
                    assert step == skipped and "mix two steps" in str(error)
        return sums

    assert lab.job(2).run(run) == [[2 * step for step in range(1, 5) if step != skipped]] * 2


def test_an_interrupt_at_the_very_start_of_the_second_call_fails_only_that_call(lab):
    def run(me, point):
        def call(*_):
            return all_reduce(me.space, torch.tensor(1), timeout=1)

        with spaces.Spaces(f"point {point}") as me.space:
            barrier(me.space)
            outcome(me, call) if me.rank else interrupt_at(point, call)
            return all_reduce(me.space, torch.tensor(5), timeout=20).item()

    job = lab.group(2)
    # At the first two points, only the test's own function and the entry of the call have begun.
    for point in range(2, 12, 2):
        assert job.run(run, point) == [10, 10], point


@pytest.mark.slow
@pytest.mark.parametrize("kind", CALLS)
def test_an_interrupt_at_any_point_costs_one_call(lab, kind):
    def run(me, point):
        def call(*_):
            return CALLS[kind](me.space, torch.ones(1), timeout=2)

        train(me, 2 * point + 3)
        place = outcome(me, call) if me.rank else interrupt_at(point, call)
        train(me, 2 * point + 4)
        assert all_reduce(me.space, torch.tensor(point)) == 3 * point, place
        barrier(me.space)
        return place

    job = lab.job(3)
    for step in (1, 2):
        job.run(lambda me, step: (train(me, step), barrier(me.space)), step)
    for point in itertools.count(0, 7):
        if job.run(run, point)[0] is None:
            break
    assert job.run(held_once_settled) == [[], [], []]

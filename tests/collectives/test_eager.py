"""Small calls on one host, which go through the ranks' boards and must act as all others do."""

import gc
import os
import random
import time

import pytest
import torch

from spaces import LayoutError, PeerUnavailableError
from spaces.collectives import all_gather, all_reduce, all_to_all, barrier, eager
from spaces.collectives.state import state_of
from spaces.space import rank_of
from spaces_core.board import READ_SLOT, offset_of
from tests.collectives.test_calls import held_once_settled, outcome
from tests.ranks import Job

LARGE = eager.EAGER_BYTES // 4 + 1


@pytest.fixture
def met(three):
    """Ranks that know each other's manifests, which a first call brings about."""
    three.run(lambda me: barrier(me.space))
    return three


def test_ranks_that_come_in_time_publish_nothing(lab):
    def run(me):
        eager._PATIENCE_SECONDS = 60
        barrier(me.space)
        before = rank_of(me.space).store.state()
        for step in range(40):
            own = torch.full((2, 3), step + me.rank).T
            assert all_gather(me.space, own, 1).tolist() == [[step] * 2 + [step + 1] * 2] * 3
            assert all_reduce(me.space, own).unique().tolist() == [2 * step + 1]
            parts = all_to_all(me.space, [own], None).wait()
            assert [part.unique().item() for part in parts] == [step, step + 1]
        return rank_of(me.space).store.state() == before

    assert lab.job(2, timeout=60).run(run) == [True, True]


def test_a_rank_that_is_writing_its_read_mark_still_counts_as_having_read(lab):
    def begin_to_post(me):
        rank_of(me.space).store.seqlock.board._words[offset_of(READ_SLOT) // 8] = 0

    def has_read(me):
        client = rank_of(me.space).client
        return eager._has_read(client.router.board(client.directory.peers[1]), 2)

    job = lab.job(2)
    for _ in range(3):
        job.run(lambda me: barrier(me.space))
    job[1].run(begin_to_post)
    assert job[0].run(has_read)


def test_ranks_that_are_out_of_step_and_of_mixed_sizes_get_each_calls_own_data(met):
    def run(me):
        together, alone = random.Random(0), random.Random(me.rank)
        for step in range(80):
            sizes = [together.choice([0, 1, 5, 5, 5, 5, 5, LARGE]) for _ in range(3)]
            # Around the moment at which a rank that waits turns to the mailbox.
            time.sleep(alone.choice([0, 0, 0, 1]) * alone.uniform(0.5, 2) * eager._PATIENCE_SECONDS)
            found = all_gather(me.space, torch.full((sizes[me.rank],), 3.0 * step + me.rank))
            expected = torch.cat([torch.full((n,), 3.0 * step + r) for r, n in enumerate(sizes)])
            assert torch.equal(found, expected)

    met.run(run)
    assert met.run(held_once_settled) == [[], [], []]


def test_more_requests_in_flight_than_the_board_has_slots(met):
    def start(me):
        tables = (torch.full((3, 1), 3.0 * n + me.rank) for n in range(50))
        me.requests = [all_to_all(me.space, [table], None) for table in tables]

    def finish(me):
        return [[part.item() for part in one.wait()] for one in reversed(me.requests)][::-1]

    for process in met:
        process.run(start)
    assert met.run(finish) == [[[3 * n, 3 * n + 1, 3 * n + 2] for n in range(50)]] * 3


def test_a_contribution_that_was_given_up_is_not_taken(met):
    for error in Job(met[:2]).run(outcome, lambda s, _: all_reduce(s, torch.ones(2), timeout=0.1)):
        assert isinstance(error, PeerUnavailableError)
    assert "gave up" in str(met[2].run(outcome, lambda s, _: all_reduce(s, torch.ones(2))))
    assert met.run(lambda me: all_reduce(me.space, torch.tensor(me.rank))) == [3, 3, 3]


def test_contributions_that_do_not_fit_together_raise_at_the_wait(met):
    def run(me):
        time.sleep(0.01 * me.rank)
        request = all_to_all(me.space, [torch.ones(3 + me.rank, 1)], None)
        with pytest.raises(LayoutError, match="disagree"):
            request.wait()

    met.run(run)


def test_a_rank_may_exit_the_moment_that_its_call_returns(lab):
    def run(me):
        barrier(me.space)
        time.sleep(0.2 * (me.rank == 2))
        total = all_reduce(me.space, torch.tensor(me.rank))
        return os._exit(0) if me.rank == 2 else total

    job = lab.job(3, timeout=30)
    job[2].start(run)
    assert Job(job[:2]).run(run) == [3, 3]


def test_a_rank_that_cannot_read_the_boards_takes_part_all_the_same(lab):
    def run(me):
        barrier(me.space)
        if me.rank == 1:
            client = rank_of(me.space).client
            client.router.routes(client.directory.peers[0])[0].closed = "not allowed"
        return [all_reduce(me.space, torch.tensor(step + me.rank)) for step in range(20)]

    assert lab.job(2, timeout=30).run(run) == [[2 * step + 1 for step in range(20)]] * 2


def test_a_large_contributions_buffer_comes_back_without_the_collector(lab):
    def run(me):
        gc.disable()
        all_to_all(me.space, [torch.ones(2048, 1024)], None).wait()
        pool, deadline = state_of(me.space).pool, time.monotonic() + 20
        while len(pool.idle) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        return len(pool.idle)

    # The contribution, and the two parts of the result.
    assert lab.job(2, timeout=30).run(run) == [3, 3]

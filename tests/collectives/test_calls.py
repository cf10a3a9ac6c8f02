"""What all collectives share: failures, cleaning up, and living beside the rest of a space."""

import os
import threading
import time

import numpy as np
import pytest
import torch

import spaces
from spaces import LayoutError, PeerUnavailableError, SpacesError
from spaces.collectives import all_gather, all_reduce, all_to_all, barrier, reduce_scatter
from spaces.collectives.eager import EAGER_BYTES
from spaces.collectives.state import state_of
from spaces.space import rank_of
from spaces_core.faults import inject
from tests.ranks import Job, inject_for_good

CALLS = int(os.environ.get("COLLECTIVE_CALLS", 400))
ones = torch.ones


def outcome(me, call):
    try:
        return call(me.space, me.rank)
    except SpacesError as error:
        return error


def held(me):
    """The names that this rank has published, hidden ones included."""
    return sorted(rank_of(me.space).store.manifest(0).names)


def held_once_settled(me):
    """An all_to_all lets go of its buffers in the background."""
    deadline = time.monotonic() + 20
    while held(me) and time.monotonic() < deadline:
        time.sleep(0.01)
    return held(me)


def exchange(space, tables, counts=None):
    return all_to_all(space, tables, counts).wait()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, r: all_reduce(s, ones(4 + (r == 1))), "[5]"),
        (lambda s, r: all_reduce(s, ones(2, 3) if r else ones(3, 2)), "[3, 2]"),
        (lambda s, r: reduce_scatter(s, ones(4).half() if r == 2 else ones(4)), "float16"),
        (lambda s, r: all_gather(s, ones(2, 3 + (r == 2))), "[*, 4]"),
        (lambda s, r: all_gather(s, ones(2, 2), dim=r % 2), "[2, *]"),
        (lambda s, r: all_gather(s, ones(2), hierarchical=r > 0), "flat"),
        (lambda s, r: (all_reduce if r else reduce_scatter)(s, ones(3)), "reduce_scatter("),
        (lambda s, r: all_gather(s, ones(3)) if r else barrier(s), "barrier()"),
        (lambda s, r: exchange(s, [ones(6 + (r == 1), 2)]), "[7, 2]"),
        (lambda s, r: exchange(s, [ones(6, 2 + (r == 1))]), "[6, 3]"),
        (lambda s, r: exchange(s, [ones(6, 2)], [1, 1, 1 + (r == 0)]), "[1, 1, 2]"),
        # One rank's arguments are wrong in themselves.
        (lambda s, r: exchange(s, [ones(6, 2)] * (1 + r // 2), [1] * 3), "Rank 2 brought 2 tables"),
        (lambda s, r: exchange(s, [ones(6, 2), ones(6, 2 + r // 2)]), "must be [batch, dim]"),
        (lambda s, r: exchange(s, [ones(6, 2)], [1] * (3 - r // 2)), "each of the 3 ranks"),
        (lambda s, r: all_gather(s, ones(2), dim=r // 2), "dim=1"),
        (lambda s, r: all_reduce(s, ones(2) if r else ones(2).to_sparse()), "to_dense"),
        (lambda s, r: all_reduce(s, ones(2) if r else None), "not NoneType"),
        (lambda s, r: reduce_scatter(s, ones(3) if r else ones(())), "0-d"),
        (lambda s, r: all_reduce(s, ones(4).byte().view(torch.float4_e2m1fn_x2)), "cannot add"),
    ],
)
def test_every_rank_hears_of_a_mistake_and_the_space_goes_on(three, call, message):
    for error in three.run(outcome, call):
        assert isinstance(error, LayoutError) and message in str(error)
    assert three.run(lambda me: all_reduce(me.space, ones(()))) == [3, 3, 3]
    assert three.run(held_once_settled) == [[], [], []]


def test_a_call_with_a_bad_timeout_still_counts(three):
    def run(me):
        with pytest.raises(PeerUnavailableError if me.rank else ValueError, match="not -1"):
            all_reduce(me.space, ones(()), timeout=np.int64(20) if me.rank else -1)
        return all_reduce(me.space, ones(()) * 10)

    assert three.run(run) == [30, 30, 30]


def test_a_closed_space_keeps_no_buffer(space):
    kept, _ = (exchange(space, [ones(1 << 10, 1 << 10)]) for _ in range(2))
    pool = state_of(space).pool
    del _
    space.close()
    assert kept.pop().all() and not pool.idle


def test_a_late_rank_is_named_and_later_learns_that_the_call_is_over(three):
    for error in Job(three[:2]).run(outcome, lambda s, _: all_gather(s, ones(2), timeout=0.5)):
        assert isinstance(error, PeerUnavailableError) and "rank 2 to join collective" in str(error)
    assert "gave up collective" in str(three[2].run(outcome, lambda s, _: all_gather(s, ones(2))))
    three.run(lambda me: barrier(me.space))
    assert three.run(held_once_settled) == [[], [], []]


def test_a_barrier_holds_until_the_last_rank_comes(three):
    for process in three[:2]:
        process.start(lambda me: barrier(me.space))
    assert three[0].busy(0.4) and three[1].busy()
    three[2].run(lambda me: barrier(me.space))
    assert [process.result() for process in three[:2]] == [None, None]


@pytest.mark.parametrize(
    "fate", ["dies before", "dies after contributing", "dies in backward", "ends"]
)
def test_a_rank_that_is_gone_gives_an_error_long_before_the_timeout(lab, fate):
    def large_sum(space, _):
        return all_reduce(space, ones(1 << 20))

    def backward(space, rank):
        loss = sum(exchange(space, [ones(3, 1, requires_grad=True)])).sum()
        barrier(space)
        return os._exit(1) if rank == 2 else loss.backward()

    job = lab.job(3, timeout=1000)
    call = backward if fate == "dies in backward" else large_sum
    if fate == "dies before":
        job[2].kill()
    elif fate == "ends":
        job[2].start(lambda me: me.space.close())
    else:
        if call is large_sum:
            job[2].run(inject_for_good, "collective.read", lambda: os._exit(1))
        job[2].start(outcome, call)
    for error in Job(job[:2]).run(outcome, call):
        assert isinstance(error, PeerUnavailableError) and "Rank 2" in str(error)


@pytest.mark.parametrize("route", ["direct", "stream", "grpc"])
def test_bytes_from_a_rank_that_gave_up_are_never_returned(lab, route, tmp_path):
    # An eager contribution is a copy, which no change to the tensor can spoil.
    size = EAGER_BYTES if route == "direct" else 1000

    def impatient(me):
        own = ones(size)
        with pytest.raises(PeerUnavailableError, match="to finish reading"):
            all_gather(me.space, own, timeout=2)
        own.zero_()
        (tmp_path / "gave up").touch()

    def wait():
        while not (tmp_path / "gave up").exists():
            time.sleep(0.01)

    def ignore_news(me):
        rank_of(me.space).client.directory.observe = lambda *_: None

    job = lab.job(2, routes=[route], timeout=60)
    job.run(lambda me: barrier(me.space))
    if route == "stream":
        # Past the owner's first check, as a read of a large tensor would be.
        job[0].run(inject_for_good, "request.checked", lambda before: before or wait())
        # The news that a read picks up on the way may come at any time, and here never does.
        job[1].run(ignore_news)
    else:
        job[1].run(inject_for_good, "collective.read", wait)
    job[1].start(outcome, lambda space, _: all_gather(space, ones(size)))
    job[0].run(impatient)
    assert "Rank 0 gave up" in str(job[1].result())


def test_an_input_that_is_moved_during_the_call_is_not_read(lab, tmp_path):
    def run(me):
        own = ones(EAGER_BYTES)

        def move():
            own.untyped_storage().resize_(2 * own.nbytes)
            (tmp_path / "moved").touch()

        with inject("collective.read", wait if me.rank else move):
            return outcome(me, lambda space, _: all_gather(space, own))

    def wait():
        while not (tmp_path / "moved").exists():
            time.sleep(0.01)

    assert isinstance(lab.job(2, timeout=30).run(run)[1], LayoutError)


def test_works_inside_update_at_different_versions_and_beside_pulls(lab):
    def run(me):
        space, stop, pulls = me.space, threading.Event(), []
        space.snapshot({f"w{me.rank}": torch.full((1 << 16,), 1.0 + me.rank)})

        def pull():
            while not stop.is_set():
                out = torch.zeros(1 << 16)
                space.pull({f"w{1 - me.rank}": out})
                pulls.append(out.unique().tolist())

        (thread := threading.Thread(target=pull)).start()
        for step in range(1, 11):
            with space.update(version=step * (1 + 9 * me.rank)):
                assert all_gather(space, torch.tensor([step + me.rank])).tolist() == [
                    step,
                    step + 1,
                ]
                assert sum(exchange(space, [ones(2, 1) * step])) == 2 * step
        stop.set()
        thread.join()
        assert pulls and all(values == [2 - me.rank] for values in pulls)
        return space.version

    assert lab.job(2).run(run) == [10, 100]


def test_buffers_show_in_no_listing(lab):
    space, [other] = lab.space(2)
    space.register("x", ones(1))
    request = all_to_all(space, [ones(2, 1)], None)
    assert space.names() == other.run(lambda me: me.space.names()) == ["x"]
    assert space.pull({"x": ones(1)}).unused == []
    other.run(lambda me: exchange(me.space, [ones(2, 1)]))
    assert request.wait() == [1, 1]


def test_only_an_open_rank_takes_part(lab, space):
    with pytest.raises(SpacesError, match="not a Reader"):
        barrier(lab.keep(spaces.connect(space.address, space.token)))
    space.close()
    with pytest.raises(SpacesError, match="closed"):
        all_reduce(space, ones(1))


@pytest.mark.timeout(120 + CALLS / 10)
def test_many_calls_leave_nothing_behind(lab):
    def run(me):
        space, table = me.space, ones(2, 1, requires_grad=True)
        for step in range(CALLS // 5):
            sum(exchange(space, [table])).backward()
            assert all_gather(space, ones(1) * step).tolist() == [step, step]
            assert all_reduce(space, ones(1) * step) == 2 * step
            assert reduce_scatter(space, ones(2) * step) == 2 * step
            barrier(space)
        assert table.grad.tolist() == [[CALLS // 5]] * 2
        return held_once_settled(me)

    def cached(me):
        client = me.space._client
        return me.space.names(), client.directory._index._by_name, len(client.engine.plans)

    job = lab.job(2)
    assert job.run(run) == [[], []]
    assert job.run(cached) == [([], {}, 0)] * 2

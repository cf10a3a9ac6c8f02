import threading
from itertools import chain

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from examples import dlrm
from spaces.collectives import all_to_all, balanced_split, barrier
from tests.data import arange, same_bits


def tables_of(rank, count, batch=7, dim=2, dtype=torch.float32):
    return [(arange(batch, dim) + 100 * index + 1000 * rank).to(dtype) for index in range(count)]


def exchanged(tables, rank, batch, dim):
    """What a rank should get, given all ranks' tables."""
    joined = [torch.cat(some, 1) if some else torch.empty(batch, 0) for some in tables]
    return [whole.split(balanced_split(batch, len(tables)))[rank] for whole in joined]


def loss_of(outputs, rank):
    return sum((out**2).sum() * (rank + 2 * source + 1) for source, out in enumerate(outputs))


def check_both_ways(me, counts, batch, dim, frozen=()):
    tables = [tables_of(rank, count, batch, dim) for rank, count in enumerate(counts)]
    own = [table.clone().requires_grad_(me.rank not in frozen) for table in tables[me.rank]]
    for table in chain(*tables):
        table.requires_grad_()
    sum(loss_of(exchanged(tables, r, batch, dim), r) for r in range(len(counts))).backward()
    outputs = all_to_all(me.space, own, counts).wait()
    assert len(outputs) == len(counts)
    assert all(map(same_bits, outputs, exchanged(tables, me.rank, batch, dim)))
    loss_of(outputs, me.rank).backward()
    for table, reference in zip(own, tables[me.rank]):
        assert table.grad is None if me.rank in frozen else torch.equal(table.grad, reference.grad)


@pytest.mark.parametrize(
    ("counts", "batch", "dim", "frozen"),
    [
        ([2, 1, 1], 7, 3, ()),
        ([0, 3, 1], 7, 2, ()),
        ([1, 1, 2], 2, 2, ()),
        ([1, 1, 1], 0, 2, ()),
        ([1, 2, 1], 6, 1, (0, 2)),
        ([2, 1, 3], 4001, 256, ()),
    ],
)
def test_outputs_and_gradients_match_one_process(three, counts, batch, dim, frozen):
    three.run(check_both_ways, counts, batch, dim, frozen)


@pytest.mark.parametrize("route", ["stream", "grpc"])
def test_on_the_network_routes(on_hosts, route):
    job = on_hosts("ab", routes=[route])
    job.run(check_both_ways, [2, 1], 5, 3)
    assert job.run(lambda me: list(me.space.stats())) == [[route]] * 2


def test_in_a_space_of_one(space):
    table = arange(3, 2).requires_grad_()
    [out] = all_to_all(space, [table, table], None).wait()
    out.sum().backward()
    assert torch.equal(out, arange(3, 2).repeat(1, 2))
    assert torch.equal(table.grad, torch.full((3, 2), 2.0))


def test_returns_before_the_others_call_and_has_its_own_copy(three):
    def start(me):
        tables = tables_of(me.rank, 1, dtype=torch.bfloat16)
        with torch.inference_mode():
            me.request = all_to_all(me.space, tables, None)
        tables[0].zero_()
        return me.request.done()

    assert [three[0].run(start), three[1].run(start)] == [False, False]
    three[2].run(start)
    tables = [tables_of(rank, 1, dtype=torch.bfloat16) for rank in range(3)]
    for rank, outputs in enumerate(three.run(lambda me: me.request.wait())):
        assert all(map(same_bits, outputs, exchanged(tables, rank, 7, 2)))
        assert not any(out.requires_grad for out in outputs)


def test_many_in_flight_end_in_any_order_both_ways(three):
    def run(me):
        tables = [torch.full((3, 1), float(i), requires_grad=True) for i in range(40)]
        requests = [all_to_all(me.space, [table], [1, 1, 1]) for table in tables]
        order = torch.randperm(40, generator=torch.Generator().manual_seed(me.rank)).tolist()
        outputs = {i: torch.cat(requests[i].wait()) for i in order}
        assert all(out.flatten().tolist() == [i] * 3 for i, out in outputs.items())
        sum(i * out.sum() for i, out in outputs.items()).backward()
        assert all(torch.equal(table.grad, table) for table in tables)

    three.run(run)


def test_backward_overlaps_the_work_between_call_and_wait(three):
    def forward(me):
        me.overlapped = threading.Event()
        table, weight = (torch.ones(3, 1, requires_grad=True) for _ in range(2))
        request = all_to_all(me.space, [table], None)
        between = weight * 2
        between.register_hook(lambda _: me.overlapped.set())
        me.table, me.loss = table, sum(request.wait()).sum() + between.sum()

    def begin_backward(me):
        me.thread = threading.Thread(target=me.loss.backward)
        me.thread.start()
        return me.overlapped.wait(20), me.table.grad

    three.run(forward)
    assert three[0].run(begin_backward) == (True, None)
    for process in three[1:]:
        process.run(begin_backward)
    assert three.run(lambda me: me.thread.join() or me.table.grad.sum()) == [3, 3, 3]


def test_backward_twice_with_outputs_unused_or_changed_in_place(three):
    def run(me):
        table = torch.ones(3 << 10, 256, requires_grad=True)
        request = all_to_all(me.space, [table], None)
        assert request.wait()[1] is request.wait()[1]
        loss = request.wait()[1].mul_(3).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return table.grad.unique().tolist()

    assert three.run(run) == [[0], [6], [0]]


def test_memory_is_reused_only_once_nothing_refers_to_it(three):
    def run(me):
        def exchange(value):
            outputs = all_to_all(me.space, [torch.full((3 << 10, 300), value)], None).wait()
            barrier(me.space)
            return outputs

        kept = [out[5:] for out in exchange(-1.0)]
        addresses = {out.data_ptr() for i in range(12) for out in exchange(float(i))}
        assert all((part == -1).all() for part in kept)
        return len(addresses)

    assert max(three.run(run)) < 20


def test_the_dlrm_example_learns_as_one_process_does(three):
    first, *others = three.run(lambda me: dlrm.train(me.space))
    assert others == [first, first]
    assert first[-1] < first[0]


@pytest.mark.parametrize("use", ["no_grad", "inference_mode", "checkpoint", "sparse"])
def test_gradients_arrive_however_the_outputs_are_first_used(three, use):
    def run(me):
        table = torch.ones(3, 2, requires_grad=True)
        request = all_to_all(me.space, [table], None)
        if use == "checkpoint":
            one = torch.ones((), requires_grad=True)
            loss = checkpoint(lambda x: x * sum(request.wait()), one, use_reentrant=True)
        elif use == "sparse":
            loss = sum(torch.embedding(o, torch.tensor([0]), sparse=True) for o in request.wait())
        else:
            with getattr(torch, use)():
                request.wait()
            loss = sum(request.wait())
        loss.sum().backward()
        return table.grad.tolist()

    assert three.run(run) == [[[1, 1]] * 3] * 3


def test_hundreds_of_requests_in_flight_share_a_few_threads(lab):
    def start(me):
        before = threading.active_count()
        me.requests = [all_to_all(me.space, [torch.full((2, 1), i)], None) for i in range(300)]
        return threading.active_count() - before

    def finish(me):
        order = range(300)[:: 1 - 2 * me.rank]
        return all(me.requests[i].wait() == [i, i] for i in order)

    job = lab.job(2)
    # How many spare workers start depends on the scheduler. A thread for each request would be 300.
    assert job[0].run(start) < 30
    job[1].run(start)
    assert job.run(finish) == [True, True]

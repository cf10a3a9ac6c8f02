from collections import Counter
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spaces.collectives import all_gather
from spaces.collectives.gather import divide_remote
from spaces.collectives.inputs import ranges
from tests.data import arange, same_bits


def gather_parts(me, lengths, dim, hierarchical=True):
    """Gives the bytes that this rank read on each route."""

    def totals():
        return Counter({route: sum(by.values()) for route, by in me.space.stats().items()})

    whole, before = arange(sum(lengths), 3, 4).movedim(0, dim).contiguous(), totals()
    own = whole.split(lengths, dim)[me.rank].detach().requires_grad_()
    out = all_gather(me.space, own, dim, hierarchical=hierarchical)
    assert same_bits(out, whole)
    out.backward(whole * (me.rank + 2))
    assert torch.equal(own.grad, own * (me.rank + 2))
    return totals() - before


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("lengths", [[3, 1, 2], [0, 4, 0], [0, 0, 0]])
def test_uneven_lengths_and_their_gradients(three, lengths, dim):
    three.run(gather_parts, lengths, dim)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.int64, torch.complex64])
def test_dtypes_and_lazy_views(three, dtype):
    whole = arange(2, 6, dtype=dtype) * (1j if dtype.is_complex else True)
    outs = three.run(lambda me: all_gather(me.space, whole.conj().T.chunk(3)[me.rank]))
    assert all(same_bits(out, whole.conj().T) for out in outs)


def test_the_result_is_new_even_in_a_space_of_one(space):
    all_gather(space, own := arange(3)).zero_()
    assert torch.equal(own, arange(3))


def test_two_hosts_of_two_move_half_the_bytes_of_the_flat_gather(on_hosts):
    job, row = on_hosts("aabb"), 3 * 4 * 4
    for lengths in ([50, 50, 50, 50], [7, 0, 1, 90]):
        flat, tiered = (sum(job.run(gather_parts, lengths, 0, h), Counter()) for h in (False, True))
        assert flat["stream"] == 2 * tiered["stream"] == 2 * sum(lengths) * row
        assert flat.total() == tiered.total()


def test_each_byte_enters_a_host_once_whatever_the_hosts(on_hosts):
    job, hosts = on_hosts("abaca"), "abaca"
    for lengths, dim in (([2, 5, 0, 3, 1], 1), ([1, 1, 1, 0, 1], 0)):
        moved = job.run(gather_parts, lengths, dim)
        for host in "abc":
            entered = sum(read["stream"] for read, at in zip(moved, hosts) if at == host)
            assert entered == 48 * sum(n for n, at in zip(lengths, hosts) if at != host)


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=6))
def test_remote_rows_are_divided_evenly_and_once(others):
    ranks = [(3, True), *others]
    places = ranges(length for length, _ in ranks)
    near = [rank for rank, (_, is_near) in enumerate(ranks) if is_near]
    shares = divide_remote(places, near)
    taken = [[(r, row) for r, span in shares[rank] for row in span] for rank in near]
    assert list(chain(*taken)) == [
        (r, row) for r, p in enumerate(places) if r not in near for row in p
    ]
    assert max(map(len, taken)) - min(map(len, taken)) <= 1

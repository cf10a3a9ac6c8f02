import math

import pytest
import torch

from examples import fidelity
from spaces.collectives import all_reduce, reduce_scatter
from tests.data import same_bits


def check(job, terms, expected):
    """Functions make the tensors in the ranks, as pickle cannot carry every dtype."""

    def run(me):
        own, total = terms(me.rank), expected()
        assert same_bits(all_reduce(me.space, own), total)
        chunks = [*total.chunk(me.world_size), *[total[:0]] * me.world_size]
        assert same_bits(reduce_scatter(me.space, own), chunks[me.rank])
        assert same_bits(own, terms(me.rank))

    job.run(run)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(7, 33), (4,), (1, 5), (0, 2), (3, 0), (1001, 811)])
def test_both_give_the_float32_sum_in_rank_order(three, dtype, shape):
    def terms(rank):
        noise = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(rank))
        return (noise * 10**rank).to(dtype).permute(*range(len(shape))[::-1])

    check(three, terms, lambda: (terms(0).float() + terms(1).float() + terms(2).float()).to(dtype))


@pytest.mark.parametrize(
    ("dtype", "values", "total"),
    [
        (torch.bfloat16, [256, 1, 1], 258),
        (torch.float16, [60000, 60000, -60000], 60000),
        (torch.float32, [1, 1e8, -1e8], 0),
        (torch.float32, [-0.0, -0.0, -0.0], -0.0),
        (torch.float64, [1, 2**-40, 0], 1 + 2**-40),
        (torch.float8_e4m3fn, [16, 1, 1], 18),
        (torch.float8_e5m2, [math.nan, 1, 1], math.nan),
        (torch.int64, [2**62, 1, 1], 2**62 + 2),
        (torch.uint16, [65535, 1, 1], 1),
        (torch.bool, [False, True, True], True),
        (torch.complex64, [1j, complex(math.inf, 1), 2], complex(math.inf, 2)),
    ],
)
def test_width_and_order_show_in_the_result(three, dtype, values, total):
    def terms(rank):
        return torch.tensor([values[rank]] * 4, dtype=dtype)

    check(three, terms, lambda: torch.tensor([total] * 4, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_nans_have_the_same_bits_wherever_the_cut_falls(three, dtype):
    def terms(rank):
        return torch.full((100,), [math.inf, -math.inf, 1][rank], dtype=dtype)

    check(three, terms, lambda: torch.full((100,), math.nan, dtype=dtype))


def test_results_are_new_and_have_no_history(space):
    own = torch.tensor(2.0, requires_grad=True)
    total, [part] = all_reduce(space, own), reduce_scatter(space, own[None])
    assert (total.shape, total.add_(1), part.add_(2), own) == ((), 3, 4, 2)
    assert not total.requires_grad and not part.requires_grad


def test_the_fidelity_example_on_two_hosts(lab):
    lines = lab.group(4).run(lambda me: fidelity.report())[0]
    assert sum(line.startswith("torch") for line in lines) == 3
    ours = [line for line in lines if line.startswith(("spaces", "hierarchical"))]
    assert len(ours) == 4 and all(line.endswith(": identical") for line in ours)
    assert lines[-1] == f"bytes across hosts: {406 << 10} hierarchical, {812 << 10} flat"

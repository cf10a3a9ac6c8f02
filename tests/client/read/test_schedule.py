"""A read of very many parts ends between two of them, also once they have all been located."""

from concurrent.futures import CancelledError

import pytest
import torch

import spaces
from spaces_core.faults import inject
from spaces_core.threads.operation import Operation


def run_out(op):
    op.deadline = 0.0


@pytest.mark.parametrize(
    ("end", "error", "parts"),
    [
        (Operation.cancel, CancelledError, 10),
        pytest.param(run_out, spaces.PeerUnavailableError, 9000, marks=pytest.mark.slow),
    ],
)
def test_it_ends_before_any_byte_moves(space, end, error, parts):
    space.register("x", torch.ones(2))
    view, out = spaces.cat([space.get_tensor("x")] * parts), torch.zeros(2 * parts)
    with (
        inject("plan.located", end),
        inject("read.attempt", lambda _: pytest.fail("The read went on.")),
        pytest.raises(error),
    ):
        view.local_copy(out)
    assert view.local_copy(out).all()

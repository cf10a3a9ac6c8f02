"""Publishing many tensors must not bring on Python's full garbage collection."""

import gc

import pytest
import torch


def collections():
    return sum(generation["collections"] for generation in gc.get_stats())


@pytest.mark.parametrize("call", ["snapshot", "register_state_dict"])
def test_the_collector_sits_out_the_work_on_each_tensor(space, call):
    state = {f"w{index}": torch.full((2,), float(index)) for index in range(5000)}
    before = collections()
    getattr(space, call)(state)
    # Without the pause, there are about a hundred.
    assert collections() - before < 10 and gc.isenabled()
    assert space.get_tensor("w4999").local_copy().tolist() == [4999, 4999]

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from spaces import Spaces, SpacesError, dist_run


def leave_early(scale):
    space = Spaces()
    space.register(f"from {space.rank}", torch.full((2,), scale * (space.rank + 1)))
    if space.rank == 0:
        return None
    time.sleep(0.5)
    return space.get_tensor("from 0").local_copy()


def fail_on_rank_1(how):
    Spaces(timeout=600)
    if dist.get_rank() == 1:
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise LookupError("the cause")
    dist.barrier()


@pytest.mark.slow
def test_results_come_in_rank_order_and_a_finished_rank_still_serves():
    first, second = dist_run(leave_early, args=(7,))
    assert first is None and second.tolist() == [7, 7]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", r"(?s)Rank 1 of 2 failed.*in fail_on_rank_1.*LookupError: the cause"),
        ("killed", "Rank 1 of 2 was killed by SIGKILL"),
    ],
)
@pytest.mark.slow
def test_the_rank_that_failed_first_is_reported(how, message):
    with pytest.raises(SpacesError, match=message):
        dist_run(fail_on_rank_1, args=(how,))


def test_a_timeout_ends_the_ranks():
    with pytest.raises(SpacesError, match="had not finished after 0.2 s"):
        dist_run(time.sleep, 1, (600,), timeout=0.2)


def test_a_function_that_cannot_be_imported_is_refused():
    with pytest.raises(TypeError, match="top level of a module"):
        dist_run(lambda: None)

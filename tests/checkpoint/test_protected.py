"""`Checkpoints.protected`: steps that outlast `keep`."""

import pytest
import torch

import spaces
from spaces_core.faults import inject

STATE = {"w": torch.zeros(2)}


@pytest.mark.parametrize(("keep", "left"), [(1, [2, 5]), (2, [2, 5]), (3, [2, 4, 5])])
def test_a_protected_step_stays_and_counts_towards_keep(tmp_path, keep, left):
    with spaces.Checkpoints(tmp_path / "run", keep, memory=tmp_path / "memory") as checkpoints:
        for step in range(1, 6):
            checkpoints.protected = {min(step, 2)}
            checkpoints.save_async(STATE, step, persist=step < 5)
        checkpoints.persist()
        assert checkpoints.steps() == left


def test_a_step_is_deleted_only_when_the_save_that_released_it_is_committed(tmp_path):
    def fail():
        raise OSError("The disk is full.")

    first = spaces.Checkpoints(tmp_path, keep=1)
    first.protected = {1}
    first.save(STATE, 1)
    first.save(STATE, 2)
    second = spaces.Checkpoints(tmp_path, keep=1)
    assert second.restore(STATE) == 2
    second.protected = {3}
    with inject("save.commit", fail), pytest.raises(spaces.CheckpointError):
        second.save(STATE, 3)
    assert second.steps() == [1, 2]
    second.save(STATE, 3)
    assert second.steps() == [3]

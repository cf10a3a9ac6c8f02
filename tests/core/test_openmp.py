"""torch's threads during the library's casts."""

import os

import pytest
import torch

from spaces_core.host.openmp import without_team


def _team_sizes(me):
    torch.set_num_threads(3)
    before = len(os.listdir("/proc/self/task"))
    inside = without_team(lambda: (torch.ones(1 << 20).bfloat16(), torch.get_num_threads())[1])
    started = len(os.listdir("/proc/self/task")) - before
    with pytest.raises(ZeroDivisionError):
        without_team(lambda: 1 / 0)
    return inside, started > 0, torch.get_num_threads()


def test_a_cast_starts_no_threads_and_leaves_the_setting_as_it_was(lab):
    (rank,) = lab.job(1)
    assert rank.run(_team_sizes) == (1, False, 3)

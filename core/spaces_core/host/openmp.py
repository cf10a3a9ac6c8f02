"""Keeps torch's work on the calling thread.

A transfer already has a thread for each core that it should use. If torch gave each of those a team
of its own, the teams would spend longer waiting for each other than working, on the job's cores.
`torch.set_num_threads` does not fit, as it changes the whole process.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from spaces_core.threads.interrupts import with_cleanup

Result = TypeVar("Result")

# torch has loaded its OpenMP runtime, if it was built with one. Each thread has its own setting.
_set_team_size = getattr(ctypes.PyDLL(None), "omp_set_num_threads", None)


def without_team(work: Callable[[], Result]) -> Result:
    """Call `work`, in which torch's CPU kernels use no other thread."""
    # A thread's first call of this also applies torch's setting, which must not happen later.
    team_size = torch.get_num_threads()
    if _set_team_size is None or team_size == 1:
        return work()

    def alone() -> Result:
        _set_team_size(1)
        return work()

    return with_cleanup(alone, partial(_set_team_size, team_size))

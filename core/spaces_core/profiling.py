"""Ranges for torch.profiler that cost next to nothing while it is off."""

from contextlib import AbstractContextManager, nullcontext

import torch

_OFF = nullcontext()


def profiled(name: str) -> AbstractContextManager[object]:
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _OFF

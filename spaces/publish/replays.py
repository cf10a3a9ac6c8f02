"""Makes an update of each replay of a CUDA graph that changes published memory.

A capture runs no kernel, so a step or an `update()` block inside it publishes nothing. It only
marks its graph.

A graph that was captured before an optimizer was tracked may hold that optimizer's step, and
nothing says so. Its replay therefore keeps readers out, and publishes a version only if the
optimizer's tensors have changed. That comparison waits for the GPU, so it is made only for an
optimizer that can be captured, and only at a graph's first few replays.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from spaces.adapters.fingerprint import TensorPointers
from spaces_core.dtypes import CARRIERS
from spaces_core.system import devices, graphs
from spaces_core.system.graphs import Capture
from spaces_core.system.tensors import has_memory, torch_dtype

# Runs a replay as an update. The replay gives the optimizers that it has stepped, or None if it
# has changed nothing.
AsUpdate = Callable[[Callable[[], Collection[Optimizer] | None]], None]

# One replay proves little. GradScaler skips steps until it has halved its scale often enough.
COMPARED_REPLAYS = 32
# torch widens integers before it sums them, so this bounds a temporary.
_SUMMED_AT_ONCE = 1 << 22


class Replays:
    """Used by the threads that train."""

    def __init__(self, as_update: AsUpdate, updating: Callable[[], bool]) -> None:
        self._as_update, self._updating = as_update, updating
        self._tracked_at: dict[Optimizer, float] = {}
        # The graphs that hold an update, each with the optimizers that it steps.
        self._steps: WeakKeyDictionary[Capture, set[Optimizer]] = WeakKeyDictionary()
        # How often each graph's replay has been found to change nothing.
        self._compared: WeakKeyDictionary[Capture, int] = WeakKeyDictionary()
        graphs.replay_hooks.append(self._replay)

    def track(self, optimizer: Optimizer) -> None:
        self._tracked_at.setdefault(optimizer, time.monotonic())
        for gpu in devices.gpus_in_use():
            graphs.watch(gpu)

    def mark_captured(self, *stepping: Optimizer) -> None:
        """The graph that this thread is capturing holds an update, or these optimizers' steps."""
        if (capture := graphs.current_capture()) is not None:
            self._steps.setdefault(capture, set()).update(stepping)

    def close(self) -> None:
        if self._replay in graphs.replay_hooks:
            graphs.replay_hooks.remove(self._replay)
        for kept in (self._tracked_at, self._steps, self._compared):
            kept.clear()

    def _replay(self, capture: Capture, replay: Callable[[], object]) -> None:
        suspects = self._suspects(capture)

        def replay_and_compare() -> set[Optimizer] | None:
            before = list(map(_checksums, suspects))
            replay()
            for optimizer, checksums in zip(suspects, before):
                if _checksums(optimizer) != checksums:
                    self._steps.setdefault(capture, set()).add(optimizer)
            self._compared[capture] = self._compared.get(capture, 0) + 1
            return self._steps.get(capture)

        if (suspects or capture in self._steps) and not self._updating():
            self._as_update(replay_and_compare)
        else:
            replay()

    def _suspects(self, capture: Capture) -> list[Optimizer]:
        """The tracked optimizers whose step the graph may hold, though its capture showed none."""
        if capture in self._steps or self._compared.get(capture, 0) >= COMPARED_REPLAYS:
            return []
        return [
            optimizer
            for optimizer, tracked_at in list(self._tracked_at.items())
            if capture.began < tracked_at and _can_be_captured(optimizer)
        ]


def _can_be_captured(optimizer: Optimizer) -> bool:
    """torch refuses to capture an optimizer that has this setting, unless it is on."""
    return all(group.get("capturable", True) for group in optimizer.param_groups)


def _checksums(optimizer: Optimizer) -> list[int]:
    """Of the bits of an optimizer's parameters and state, as far as those are on a GPU."""
    leaves = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for state in optimizer.state.values():
        leaves += filter(torch.is_tensor, state.values())
    sums: list[torch.Tensor] = []
    for tensor in TensorPointers(leaves).tensors:
        if tensor.is_cuda and has_memory(tensor):
            bits = tensor.detach().reshape(-1).view(torch_dtype(CARRIERS[min(tensor.itemsize, 4)]))
            for part in bits.split(_SUMMED_AT_ONCE):
                # Changes that cancel in the first sum show in the second.
                sums += part.sum(), part.long().square().sum()
    return list(map(int, sums))

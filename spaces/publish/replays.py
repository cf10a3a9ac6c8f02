"""Makes an update of each replay of a CUDA graph that changes published memory.

A capture runs no kernel, so a step or an `update()` block inside it publishes nothing. It only
marks its graph.

A graph that was captured before an optimizer was tracked may hold that optimizer's step, and
nothing says so. Its replay therefore keeps readers out, and publishes a version only if the
optimizer's tensors have changed. That comparison waits for the GPU. It is made at the graph's first
replay, and then for as long as the optimizer has not been seen to step.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator
from weakref import WeakKeyDictionary

import torch
from torch.cuda import CUDAGraph
from torch.optim import Optimizer

from spaces.adapters.fingerprint import TensorPointers
from spaces_core.dtypes import CARRIERS
from spaces_core.system import devices, graphs
from spaces_core.system.tensors import torch_dtype

# Runs a replay as an update. The replay gives the optimizers that it has stepped, or None if it
# has changed nothing.
AsUpdate = Callable[[Callable[[], Collection[Optimizer] | None]], None]

# torch widens integers before it sums them, so this bounds a temporary.
_SUMMED_AT_ONCE = 1 << 22


class Replays:
    """Used by the threads that train."""

    def __init__(self, as_update: AsUpdate, updating: Callable[[], bool]) -> None:
        self._as_update, self._updating = as_update, updating
        self._tracked_at: dict[Optimizer, float] = {}
        # The tracked optimizers that have been seen to step, in a graph or outside.
        self._stepped: set[Optimizer] = set()
        # The graphs that hold an update, each with the optimizers that it steps.
        self._steps: WeakKeyDictionary[CUDAGraph, set[Optimizer]] = WeakKeyDictionary()
        # For each graph, the optimizers that one of its replays has left unchanged.
        self._unchanged: WeakKeyDictionary[CUDAGraph, set[Optimizer]] = WeakKeyDictionary()
        graphs.replay_hooks.append(self._replay)

    def track(self, optimizer: Optimizer) -> None:
        self._tracked_at.setdefault(optimizer, time.monotonic())
        for gpu in devices.gpus_in_use():
            graphs.watch(gpu)

    def stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)

    def mark_captured(self, *stepping: Optimizer) -> None:
        """The graph that this thread is capturing holds an update, or these optimizers' steps."""
        if (graph := graphs.being_captured()) is not None:
            self._steps.setdefault(graph, set()).update(stepping)
            self._stepped.update(stepping)

    def close(self) -> None:
        if self._replay in graphs.replay_hooks:
            graphs.replay_hooks.remove(self._replay)
        for kept in (self._tracked_at, self._stepped, self._steps, self._unchanged):
            kept.clear()

    def _replay(self, graph: CUDAGraph, replay: Callable[[], object]) -> None:
        suspects = [] if graph in self._steps else list(self._suspects(graph))

        def replay_and_compare() -> set[Optimizer] | None:
            before = list(map(_checksums, suspects))
            replay()
            for optimizer, checksums in zip(suspects, before):
                if _checksums(optimizer) == checksums:
                    self._unchanged.setdefault(graph, set()).add(optimizer)
                else:
                    self._steps.setdefault(graph, set()).add(optimizer)
                    self._stepped.add(optimizer)
            return self._steps.get(graph)

        if (suspects or graph in self._steps) and not self._updating():
            self._as_update(replay_and_compare)
        else:
            replay()

    def _suspects(self, graph: CUDAGraph) -> Iterator[Optimizer]:
        """The tracked optimizers whose step the graph may hold, though its capture showed none."""
        captured_at = graphs.capture_times.get(graph, -math.inf)
        for optimizer, tracked_at in list(self._tracked_at.items()):
            # One replay proves little, as GradScaler may have skipped its step.
            is_cleared = optimizer in self._stepped and optimizer in self._unchanged.get(graph, ())
            if captured_at < tracked_at and not is_cleared:
                yield optimizer


def _checksums(optimizer: Optimizer) -> list[int]:
    """Sums of the bits of an optimizer's parameters and state, as far as those are on a GPU."""
    leaves = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for state in optimizer.state.values():
        leaves += filter(torch.is_tensor, state.values())
    sums: list[torch.Tensor] = []
    for tensor in TensorPointers(leaves).tensors:
        if tensor.is_cuda:
            bits = tensor.detach().reshape(-1).view(torch_dtype(CARRIERS[min(tensor.itemsize, 4)]))
            sums += (part.sum() for part in bits.split(_SUMMED_AT_ONCE))
    return list(map(int, sums))

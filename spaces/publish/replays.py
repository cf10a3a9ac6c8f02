"""Makes an update of each replay of a CUDA graph that changes published memory.

A capture runs no kernel, so a step or an `update()` block inside it publishes nothing. It only
marks its graph.

A graph that was captured before the rank published anything may hold an optimizer's step, and
nothing says so. Its replay therefore keeps readers out, and publishes a version only if the
optimizer's tensors have changed. That comparison waits for the GPU, so it is made only for an
optimizer that can be captured, and only at a graph's first few replays.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Collection
from types import FrameType
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from spaces.adapters import hooks
from spaces.adapters.fingerprint import TensorPointers
from spaces.publish.writers import Writers, parameters_of
from spaces_core.device import devices, graphs
from spaces_core.device.graphs import Capture
from spaces_core.dtypes import CARRIERS
from spaces_core.errors import SettingError
from spaces_core.host.tensors import has_memory, torch_dtype

# Runs a replay as an update that lasts no longer than the frame. The replay gives the optimizers
# that it has stepped, or None if it has changed nothing.
AsUpdate = Callable[[FrameType, Callable[[], Collection[Optimizer] | None]], None]

# One replay proves little. GradScaler skips steps until it has halved its scale often enough.
COMPARED_REPLAYS = 32
# torch widens integers before it sums them, so this bounds a temporary.
_SUMMED_AT_ONCE = 1 << 22


class Replays:
    """Used by the threads that train."""

    def __init__(self, as_update: AsUpdate, updating: Callable[[], bool], writers: Writers) -> None:
        self._as_update, self._updating, self._writers = as_update, updating, writers
        self._watching_since = math.inf
        # For each graph, the optimizers that it is known to step.
        self._steps: WeakKeyDictionary[Capture, WeakSet[Optimizer]] = WeakKeyDictionary()
        # The graphs that hold an `update()` block.
        self._blocks: WeakSet[Capture] = WeakSet()
        # How often each older graph's replay has been compared.
        self._compared: WeakKeyDictionary[Capture, int] = WeakKeyDictionary()
        # The optimizers that an older graph may step, once they have been looked for.
        self._capturable: WeakSet[Optimizer] | None = None

    def watch(self) -> None:
        if self._watching_since == math.inf and (gpus := devices.gpus_in_use()):
            graphs.watch(gpus.pop())
            graphs.replay_hooks.append(self._replay)
            self._watching_since = time.monotonic()

    def mark_captured(self, optimizer: Optimizer) -> None:
        """The graph that this thread is capturing holds a step of this optimizer."""
        if (capture := graphs.current_capture()) is not None:
            self._steps.setdefault(capture, WeakSet()).add(optimizer)

    def mark_captured_block(self, version: int | None) -> None:
        """The graph that this thread is capturing holds an `update()` block."""
        if version is not None:
            raise SettingError(
                f"Every replay of this graph would be version {version}. Capture the block with "
                "no version, and put `with space.update(version=):` around each replay."
            )
        if (capture := graphs.current_capture()) is not None:
            self._blocks.add(capture)

    def close(self) -> None:
        if self._replay in graphs.replay_hooks:
            graphs.replay_hooks.remove(self._replay)

    def _replay(self, capture: Capture, replay: Callable[[], object]) -> None:
        stepped = list(filter(self._writers.writes, self._steps.get(capture, ())))
        is_update = bool(stepped) or capture in self._blocks
        suspects = [] if is_update else self._suspects(capture)

        def replay_and_compare() -> list[Optimizer] | None:
            before = list(map(_checksums, suspects))
            replay()
            for optimizer, checksums in zip(suspects, before):
                if _checksums(optimizer) != checksums:
                    self._steps.setdefault(capture, WeakSet()).add(optimizer)
                    stepped.append(optimizer)
            self._compared[capture] = self._compared.get(capture, 0) + 1
            return stepped if stepped or is_update else None

        if (is_update or suspects) and not self._updating():
            self._as_update(sys._getframe(), replay_and_compare)  # noqa: SLF001
        else:
            replay()

    def _suspects(self, capture: Capture) -> list[Optimizer]:
        """The optimizers whose step an older graph may hold."""
        if (
            capture.began > self._watching_since
            or self._compared.get(capture, 0) >= COMPARED_REPLAYS
        ):
            return []
        if self._capturable is None:
            self._capturable = WeakSet(filter(_can_be_captured, hooks.all_optimizers()))
        return list(filter(self._writers.writes, self._capturable))


def _can_be_captured(optimizer: Optimizer) -> bool:
    """torch refuses to capture an optimizer that has this setting, unless it is on."""
    return all(group.get("capturable", True) for group in optimizer.param_groups)


def _checksums(optimizer: Optimizer) -> list[int]:
    """Of the bits of an optimizer's parameters and state, as far as those are on a GPU."""
    leaves = parameters_of(optimizer)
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

"""Makes an update of each replay of a CUDA graph that changes published memory.

A capture runs no kernel, so a step or an `update()` block inside a capture publishes nothing. It
only marks the graph.

An "older" graph was captured before the rank published anything. It may contain an optimizer's step
without being marked. Its replay therefore keeps readers out, and publishes a version only if the
optimizer's tensors have changed. That comparison waits for the GPU, so it is made only for
optimizers that can be captured, and only at a graph's first few replays.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.optim import Optimizer

from spaces.adapters import hooks
from spaces.adapters.fingerprint import TensorPointers
from spaces.publish.updates import Updates
from spaces.publish.writers import Writers, parameters_of
from spaces_core.device import devices, graphs
from spaces_core.device.graphs import Capture
from spaces_core.dtypes import CARRIERS
from spaces_core.errors import SettingError
from spaces_core.host.tensors import has_memory, torch_dtype

# One replay without a change proves little, as GradScaler skips steps while its scale is too high.
COMPARED_REPLAYS = 32
# torch widens integers before it sums them, so this bounds the size of a temporary tensor.
_SUMMED_AT_ONCE = 1 << 22


class Replays:
    """Only the threads that train use it.

    `number(update, optimizers)` gives an update the version that the user chose for those steps.
    """

    def __init__(
        self,
        updates: Updates,
        writers: Writers,
        number: Callable[[object, Collection[Optimizer]], None],
    ) -> None:
        self._updates, self._writers, self._number = updates, writers, number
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
        """Start to hear of captures and replays, once this process uses a GPU."""
        if self._watching_since == math.inf and devices.gpus_in_use():
            graphs.watch(devices.gpus_in_use().pop())
            graphs.replay_hooks.append(self._replay)
            self._watching_since = time.monotonic()

    def mark_captured(self, optimizer: Optimizer) -> None:
        """Note that the graph which this thread is capturing contains a step of this optimizer."""
        capture = graphs.current_capture()
        if capture is not None:
            self._steps.setdefault(capture, WeakSet()).add(optimizer)

    def mark_captured_block(self, version: int | None) -> None:
        """Note that the graph which this thread is capturing contains an `update()` block."""
        if version is not None:
            raise SettingError(
                f"Every replay of this graph would be version {version}. Capture the block with "
                "no version, and put `with space.update(version=):` around each replay."
            )
        capture = graphs.current_capture()
        if capture is not None:
            self._blocks.add(capture)

    def close(self) -> None:
        if self._replay in graphs.replay_hooks:
            graphs.replay_hooks.remove(self._replay)

    def _replay(self, capture: Capture, replay: Callable[[], object]) -> None:
        stepped = list(filter(self._writers.writes, self._steps.get(capture, ())))
        is_update = bool(stepped) or capture in self._blocks
        suspects = [] if is_update else self._suspects(capture)
        if not (is_update or suspects) or self._updates.is_updating():
            replay()
            return
        frame = sys._getframe()  # noqa: SLF001
        self._updates.begin_in(frame)
        before = list(map(_checksums, suspects))
        replay()
        for optimizer, checksums in zip(suspects, before):
            if _checksums(optimizer) != checksums:
                self._steps.setdefault(capture, WeakSet()).add(optimizer)
                stepped.append(optimizer)
        self._compared[capture] = self._compared.get(capture, 0) + 1
        if stepped or is_update:
            self._number(frame, stepped)
            self._updates.finish(frame, all_streams=False)
        else:
            self._updates.cancel(frame)
        # A frame that refers to itself would keep the graph alive until a collection.
        del frame

    def _suspects(self, capture: Capture) -> list[Optimizer]:
        """The optimizers whose step an older graph may hold."""
        is_older = capture.began <= self._watching_since
        if not is_older or self._compared.get(capture, 0) >= COMPARED_REPLAYS:
            return []
        if self._capturable is None:
            self._capturable = WeakSet(filter(_can_be_captured, hooks.all_optimizers()))
        return list(filter(self._writers.writes, self._capturable))


def _can_be_captured(optimizer: Optimizer) -> bool:
    """torch refuses to capture an optimizer that has a `capturable` setting which is off."""
    return all(group.get("capturable", True) for group in optimizer.param_groups)


def _checksums(optimizer: Optimizer) -> list[int]:
    """Checksums of the bits of those of an optimizer's parameters and state that are on a GPU."""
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

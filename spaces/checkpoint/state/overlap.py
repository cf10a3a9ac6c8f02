"""The copies that `overlap=True` puts off, and the wait that keeps an optimizer away from them.

Between two optimizer steps, a job only reads its parameters and its optimizer's state. So those may
be copied during the next forward and backward pass. Whichever comes first makes the copies: the
save's thread, or the next step, `load_state_dict` or replay of a CUDA graph. The other one waits.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import hooks
from spaces.adapters.hooks import StepArguments, Written
from spaces.adapters.leaves import PLAIN, is_leaf, split, tensor_of
from spaces.adapters.optimizers import write_count
from spaces.adapters.shards import FlatShard
from spaces.checkpoint.state.tree import Tree
from spaces_core.device import graphs
from spaces_core.device.copying import Pair, copy_all
from spaces_core.errors import CheckpointError
from spaces_core.faults import fault_point
from spaces_core.wording import abbreviate

# For each key, the tensors whose counts of writes show a change.
Watched = Mapping[str, list[torch.Tensor]]


def stepped_entries(tree: Tree) -> Watched:
    """The entries that only an optimizer's step changes.

    A parameter that no optimizer has may be a moving average that the job updates by hand. An
    embedding with `max_norm` changes its weight in the forward pass.
    """
    optimizers = list(tree.optimizers.values()) or hooks.all_optimizers()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    trained = {id(param): param for group in groups for param in group["params"]}
    flat = {p.untyped_storage().data_ptr() for p in trained.values() if type(p) in PLAIN}
    parts = (part for module in tree.modules.values() for part in module.modules())
    normed = {id(getattr(part, "weight", None)) for part in parts if vars(part).get("max_norm")}
    states = [(*path, "state") for path in tree.optimizers]
    found = {}
    for key, (path, value, owner) in tree.entries.items():
        if owner == "optimizer":
            is_stepped = is_leaf(value) and any(path[: len(at)] == at for at in states)
        elif isinstance(value, FlatShard) and owner == "module":
            is_stepped = not trained or value.tensor.untyped_storage().data_ptr() in flat
        else:
            is_stepped = id(value) in trained if trained else isinstance(value, nn.Parameter)
        if is_stepped and id(value) not in normed:
            found[key] = [tensor_of(value), *split(value)[0]]
    return found


class LateCopies:
    """A `hooks.Listener` for as long as its copies matter. The lock guards all fields."""

    def __init__(self, pairs: list[Pair], watched: Watched) -> None:
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._pairs, self._watched = pairs, watched
        self._counts = {key: list(map(write_count, own)) for key, own in watched.items()}
        self._failure: Exception | None = None

    def listen(self) -> None:
        hooks.listen(self)
        graphs.replay_hooks.append(self._before_replay)

    def copy(self) -> None:
        """Make the copies, unless they have been made. Only `check` raises their failure."""
        with self._lock:
            if self._pairs:
                fault_point("overlap.copying")
                try:
                    copy_all(self._pairs)
                except Exception as error:
                    self._failure = error
                self._pairs = []

    def check(self) -> None:
        """Raise if the copies have failed, or if anything but a step wrote to their sources.

        torch counts a write only when it has ended, so call this a while after `copy`.
        """
        self._settle()
        if self._failure is not None:
            raise self._failure

    def drop(self) -> None:
        """Give up the copies that have not begun, since their buffer is about to be reused."""
        with self._lock:
            self._pairs, self._watched = [], {}
        hooks.stop_listening(self)
        with suppress(ValueError):
            graphs.replay_hooks.remove(self._before_replay)

    def _settle(self) -> None:
        if os.getpid() != self._pid:
            # A forked child has neither the save nor the memory behind its buffer.
            return
        self.copy()
        with self._lock:
            changed = [
                repr(key)
                for key, own in self._watched.items()
                if list(map(write_count, own)) != self._counts[key]
            ]
            if changed and self._failure is None:
                self._failure = CheckpointError(
                    f"{abbreviate(changed)} changed outside an optimizer's step, just after a save "
                    "with overlap=True, so that save was given up. Make such changes before the "
                    "save, or pass overlap=False."
                )
            self._watched = {}

    def _before_replay(self, capture: graphs.Capture, replay: Callable[[], object]) -> object:
        self._settle()
        return replay()

    def before_step(
        self, optimizer: Optimizer, step: FrameType, arguments: StepArguments
    ) -> StepArguments:
        self._settle()
        return arguments

    def block_for(self, written: Written) -> None:
        self._settle()

    def after_step(self, optimizer: Optimizer, step: FrameType) -> None: ...

    def end_round(self) -> None: ...

    def after_own_load(self, written: Written) -> None: ...

"""Tells the optimizer state that a rank has stepped from the copies that it has merely loaded.

Some optimizers, such as Muon, deal the parameters out, and each rank keeps state for its own. A
load cannot know the deal, so it gives every rank all the state. The next save must then take each
parameter's state from a rank that has changed it since.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from spaces.adapters.leaves import PLAIN, flatten, localize
from spaces.adapters.optimizers import whole_parameters, write_count
from spaces.checkpoint.state import replicas
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path

# How a parameter's state has changed since the load. A save takes the highest that a rank has.
UNTOUCHED, REWRITTEN, CHANGED = range(3)


class _Mark(NamedTuple):
    """What a parameter's state was like at one moment."""

    # A sample of the values, which shows most changes however they were made.
    values: str
    # The identity and the count of writes of each tensor, which show the other changes.
    writes: list[tuple[int, int]]


# For each optimizer that was loaded, the marks of its unchanged parameters, by their ids.
_marks = weakref.WeakKeyDictionary[Optimizer, dict[int, _Mark]]()


def _mark(state: Mapping[str, Any]) -> _Mark:
    items = flatten(state).values()
    tensors = [item for item in items if type(item) in PLAIN]
    numbers = [item for item in items if isinstance(item, (int, float))]
    arrays = [tensor for tensor in tensors if tensor.ndim]
    sampled = replicas.sample(localize(arrays[0], "Optimizer state")) if arrays else None
    return _Mark(repr((numbers, sampled)), [(id(one), write_count(one)) for one in tensors])


def note_loaded(model: nn.Module, optimizer: Optimizer) -> None:
    params = whole_parameters(model, optimizer).values()
    states = {id(param): optimizer.state.get(param) for param in params}
    _marks[optimizer] = {key: _mark(state) for key, state in states.items() if state}


def unchanged_keys(tree: Tree) -> dict[str, int]:
    """The keys of the optimizers' state that may be stale, each with how it has changed."""
    found: dict[str, int] = {}
    for path, optimizer in tree.optimizers.items():
        marks = _marks.get(optimizer)
        if not marks:
            continue
        changes: dict[Path, int] = {}
        for name, param in whole_parameters(tree.model_of(path), optimizer).items():
            if id(param) in marks:
                now, loaded = _mark(optimizer.state.get(param, {})), marks[id(param)]
                if now.values != loaded.values:
                    del marks[id(param)]
                else:
                    is_untouched = now.writes == loaded.writes
                    changes[(*path, "state", name)] = UNTOUCHED if is_untouched else REWRITTEN
        for key, entry in tree.entries.items():
            owner = entry.path[: len(path) + 2]
            if owner in changes:
                found[key] = changes[owner]
    return found

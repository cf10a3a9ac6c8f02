"""The random generators of torch, NumPy and Python, which a load restores in place."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# A plain value may contain itself.
_MAX_DEPTH = 8


def kind_of(value: object) -> str:
    """Text that is equal for two generators if one can take the other's state."""
    if isinstance(value, torch.Generator):
        return f"a torch.Generator for {value.device.type}"
    if isinstance(value, random.Random):
        return "a random.Random"
    if isinstance(value, np.random.Generator):
        return f"a NumPy Generator with {type(value.bit_generator).__name__}"
    if isinstance(value, np.random.RandomState):
        return f"a NumPy RandomState with {value.get_state(legacy=False)['bit_generator']}"
    return f"a {type(value).__name__}"


def pairs(own: Any, saved: Any, depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Each generator in a plain value, with what was saved in its place."""
    if _is_generator(own) and saved is not None:
        yield own, saved
    elif depth < _MAX_DEPTH:
        for place in _common_places(own, saved):
            yield from pairs(own[place], saved[place], depth + 1)


def restore(own: Any, saved: Any, depth: int = 0) -> Any:
    """The saved value, with the caller's own generators in it, which get the saved states."""
    if _is_generator(own) and saved is not None:
        _copy_state(own, saved)
        return own
    if next(pairs(own, saved, depth), None) is None:
        return saved
    items = list(saved) if isinstance(saved, tuple) else saved
    for place in _common_places(own, saved):
        items[place] = restore(own[place], saved[place], depth + 1)
    return getattr(saved, "_make", tuple)(items) if isinstance(saved, tuple) else items


def _is_generator(value: object) -> bool:
    """NumPy imports its `random` on first use, and no value can be of its classes before that."""
    if isinstance(value, (torch.Generator, random.Random)):
        return True
    return "numpy.random" in sys.modules and isinstance(
        value, (np.random.Generator, np.random.BitGenerator, np.random.RandomState)
    )


def _common_places(own: Any, saved: Any) -> list[Any]:
    if isinstance(own, dict) and isinstance(saved, dict):
        return [key for key in own if key in saved]
    if isinstance(own, (list, tuple)) and isinstance(saved, (list, tuple)):
        return [at for at, item in enumerate(own[: len(saved)]) if type(item) not in (int, float)]
    return []


def _copy_state(own: Any, saved: Any) -> None:
    if isinstance(own, torch.Generator):
        own.set_state(saved.get_state())
    elif isinstance(own, random.Random):
        own.setstate(saved.getstate())
    elif isinstance(own, np.random.RandomState):
        own.set_state(saved.get_state(legacy=False))
    elif isinstance(own, np.random.Generator):
        _copy_state(own.bit_generator, saved.bit_generator)
    else:
        # Unlike `state`, this includes the seed sequence from which `spawn` makes children.
        own.__setstate__(saved.__getstate__())

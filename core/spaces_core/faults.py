"""The one hook through which tests inject faults and order events.

The library calls `fault_point` at the moments that are hard to hit from outside. With nothing
injected, that costs one dict look-up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_actions: dict[str, Callable[..., object]] = {}


def fault_point(name: str, *details: object) -> None:
    action = _actions.get(name)
    if action is not None:
        action(*details)


@contextmanager
def inject(name: str, action: Callable[..., object]) -> Iterator[None]:
    """Inside this block, any thread that reaches the point `name` calls `action(*details)`."""
    _actions[name] = action
    try:
        yield
    finally:
        del _actions[name]

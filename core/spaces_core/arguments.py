"""Checks the types of a public call's arguments, so that a mistake does not fail deep inside."""

import operator
import os
from pathlib import Path
from typing import Any

from spaces_core.errors import ArgumentError


def expect(value: object, kind: type, name: str, *, optional: bool = False) -> None:
    """Raise unless the argument called `name` is a `kind`, or is `optional` and None."""
    if not isinstance(value, kind) and not (optional and value is None):
        raise ArgumentError(
            f"`{name}` must be of type {kind.__name__}, not {type(value).__name__}. Check the "
            "order of the arguments."
        )


def integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"`{name}` must be an integer, not {type(value).__name__}.") from None


def local_path(value: Any, name: str = "path") -> Path:
    """A path in which `~` means what it does in a shell."""
    try:
        return Path(os.path.expanduser(Path(value)))
    except TypeError:
        raise ArgumentError(
            f"`{name}` must be a str or a path, not {type(value).__name__}. Check the order of the "
            "arguments."
        ) from None

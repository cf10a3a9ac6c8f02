"""How messages show outside text and list keys and ranks, and which line a warning points at."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence

_LISTED = 8
_PACKAGES = ("spaces", "spaces_client", "spaces_core", "spaces_server")


def printable(text: str, keep: str = "") -> str:
    """Escape all that a terminal would not show as text, but for the characters in `keep`.

    A name, a path or a peer's words may hold line breaks, terminal codes or bidi controls.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """Warn at the line that called into the library."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _PACKAGES:
        frame, level = frame.f_back, level + 1
    warnings.warn(printable(message, keep="\n"), stacklevel=level)


def abbreviate(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first few items, and say how many more there are."""
    shown, more = separator.join(items[:_LISTED]), len(items) - _LISTED
    return f"{shown} and {more} more" if more > 0 else shown


def first_few(items: Sequence[object], most: int = _LISTED) -> str:
    """Join the first few items, and end with "..." if there are more."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def list_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {first_few(ranks)}"

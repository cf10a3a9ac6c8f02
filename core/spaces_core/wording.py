"""How messages list keys and ranks."""

from __future__ import annotations

from collections.abc import Sequence

_LISTED = 8


def some(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    more = len(items) - _LISTED
    return separator.join(items[:_LISTED]) + f" and {more} more" * (more > 0)


def list_ranks(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:_LISTED])) + (", ..." if len(ranks) > _LISTED else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"

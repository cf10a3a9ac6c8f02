"""How messages list keys and ranks."""

from __future__ import annotations

from collections.abc import Sequence

_LISTED = 8


def some(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    shown, more = separator.join(items[:_LISTED]), len(items) - _LISTED
    return f"{shown} and {more} more" if more > 0 else shown


def first_few(items: Sequence[object], most: int = _LISTED) -> str:
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def list_ranks(ranks: list[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {first_few(ranks)}"

"""Reads an index such as "[0:4, 2:]" from the command line. Nothing is evaluated."""

from __future__ import annotations

from spaces_core.errors import IndexingError

_CONSTANTS = {"...": ..., "None": None}


def parse_index(text: str) -> tuple[object, ...]:
    """The key that Python would make of a basic index in brackets."""
    if not text.endswith("]"):
        raise IndexingError(f"{text!r} does not end with ']'. Quote it for the shell.")
    items = [item.strip() for item in text[1:-1].split(",")]
    if len(items) > 1 and not items[-1]:
        items.pop()
    return tuple(map(_item, items))


def _item(text: str) -> object:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    bounds = [bound.strip() for bound in text.split(":")]
    try:
        if len(bounds) == 1:
            return int(text)
        if len(bounds) <= 3:
            return slice(*(None if bound in ("", "None") else int(bound) for bound in bounds))
    except ValueError:
        pass
    raise IndexingError(f"{text!r} is not an integer, start:stop:step, None or '...'.")

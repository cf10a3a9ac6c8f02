"""Reads the JSON files and checks the numbers that users supply."""

from __future__ import annotations

import math
import operator
import reprlib
from numbers import Real
from pathlib import Path
from typing import Any

from spaces_core.documents import parse_json, read_file
from spaces_core.errors import LayoutError
from spaces_core.limits import MAX_INDEX_BYTES


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file of UTF-8, UTF-16 or UTF-32 text, with or without a BOM."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise LayoutError(f"{path} gives {key!r} twice, with different values. Keep one.")
        return found

    text, most = read_file(path, MAX_INDEX_BYTES), MAX_INDEX_BYTES
    value = parse_json(text, str(path), LayoutError, most=most, object_pairs_hook=without_conflicts)
    if not isinstance(value, dict):
        raise LayoutError(f"{path} holds {reprlib.repr(value)}, and must hold a JSON object.")
    return value


def whole_number(value: Any, field: str, least: int = 1, most: int = 1 << 48) -> int:
    """Check a count. 4096.0 passes, because some writers of JSON have no other kind of number."""
    if isinstance(value, bool) or not isinstance(value, Real) or value % 1:
        hint = ", without quotes" if isinstance(value, str) else ""
        raise LayoutError(f"{field} is {reprlib.repr(value)}, and must be a whole number{hint}.")
    number = operator.index(math.floor(value))
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most:,}"
        raise LayoutError(f"{field} is {number}, and must be {bound}.")
    return number

"""Finds the tensors that a command's arguments name: by a glob, or with an index like "[0:4, 2:]".

An index is parsed, and never evaluated.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from spaces.sources.catalog import Catalog
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.errors import DtypeError, IndexingError, TensorNotFoundError

_CONSTANTS = {"...": ..., "None": None}


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def select(catalog: Catalog, text: str) -> tuple[str, View]:
    """The name and the view that "name" or "name[0:4, 2:]" means."""
    names = catalog.names()
    if text in names:
        return text, catalog.whole(text)
    name, bracket, index = text.strip().rpartition("[")
    name = name.rstrip() if bracket else index
    if name not in names:
        similar = difflib.get_close_matches(name[:200], names[:10_000], 3)
        hint = f"Similar: {', '.join(map(repr, similar))}." if similar else "See 'spaces ls'."
        raise TensorNotFoundError(f"{catalog} has no tensor {name!r}. {hint}")
    view = catalog.whole(name)
    if not bracket:
        return name, view
    if view.dtype == VALUE:
        raise DtypeError(f"{name!r} is a plain value, not a tensor. Print it whole.")
    try:
        return name, view.subscript(parse_index(f"[{index}"))
    except IndexingError as error:
        raise IndexingError(f"Bad slice of {name!r} {list(view.shape)}: {error}") from None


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

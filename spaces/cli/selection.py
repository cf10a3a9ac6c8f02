"""Finds the tensors that a command's arguments name: by a prefix, a glob or an index.

An index, such as "[0:4, 2:]", is parsed and never evaluated.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, NamedTuple

import typer

from spaces.cli.output import warn
from spaces.sources.catalog import Catalog
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.errors import (
    DtypeError,
    IndexingError,
    PeerUnavailableError,
    SettingError,
    TensorNotFoundError,
)
from spaces_core.threads.operation import Operation

_CONSTANTS = {"...": ..., "None": None}

Exclude = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Leave out the names that match. May be repeated."),
]
SkipDeadRanks = Annotated[
    bool,
    typer.Option("--skip-dead-ranks", help="Go on without any names that only dead ranks held."),
]


def prefix_option(whose: str) -> object:
    return typer.Option(metavar="TEXT", help=f"Take only {whose} under this prefix, and drop it.")


def warn_of_silent_ranks(catalog: Catalog) -> None:
    for sentence in catalog.silent_ranks():
        warn(f"{sentence}. What it holds is left out.")


def _refuse_silent_ranks(catalog: Catalog, advice: str) -> None:
    for sentence in catalog.silent_ranks():
        raise PeerUnavailableError(f"{sentence}. Names that only it held are missing. {advice}")


class Selection(NamedTuple):
    prefix: str
    exclude: Sequence[str]
    skip_dead_ranks: bool

    def views(self, catalog: Catalog, op: Operation) -> dict[str, View]:
        """The chosen tensors, once they are whole, by their names without the prefix."""
        # A rank may fall silent at any time, so its names are listed before it is checked.
        listed = catalog.tensor_names()
        if self.skip_dead_ranks:
            warn_of_silent_ranks(catalog)
        else:
            _refuse_silent_ranks(catalog, "Pass --skip-dead-ranks if the other ranks hold all.")
        views = {name: catalog.whole(self.prefix + name) for name in self._names(catalog, listed)}
        catalog.await_whole(views.values(), op)
        return views

    def _names(self, catalog: Catalog, listed: list[str]) -> list[str]:
        prefix = self.prefix
        names = [n.removeprefix(prefix) for n in listed if n.startswith(prefix)]
        excluded = {name for pattern in self.exclude for name in matching(names, pattern)}
        kept = [name for name in names if name not in excluded]
        if not kept:
            under = f" under the prefix {prefix!r}" if prefix else ""
            beyond = " that is not excluded" if self.exclude else ""
            raise TensorNotFoundError(f"{catalog} has no tensor{under}{beyond}.")
        if prefix and all(name.startswith(".") for name in kept):
            raise SettingError(f"The prefix must have its dot: {prefix + '.'!r}.")
        return kept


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
        if not matching(names, text):
            _refuse_silent_ranks(catalog, f"{name!r} may be one of them.")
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

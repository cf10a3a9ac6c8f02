"""Which tensors `export` and `diff` take, and under which names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import typer

from spaces.cli.names import matching
from spaces.cli.output import warn
from spaces.sources.catalog import Catalog
from spaces_client.plan.views import View
from spaces_core.errors import PeerUnavailableError, SettingError, TensorNotFoundError
from spaces_core.threads.operation import Operation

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


class Selection(NamedTuple):
    prefix: str
    exclude: Sequence[str]
    skip_dead_ranks: bool

    def views(self, catalog: Catalog, op: Operation) -> dict[str, View]:
        """The chosen tensors, once they are whole, by their names without the prefix."""
        if self.skip_dead_ranks:
            warn_of_silent_ranks(catalog)
        elif silent := catalog.silent_ranks():
            raise PeerUnavailableError(
                f"{silent[0]}. Names that only it held would be missing: pass --skip-dead-ranks if "
                "the other ranks hold all."
            )
        views = {name: catalog.whole(self.prefix + name) for name in self._names(catalog)}
        catalog.await_whole(views.values(), op)
        return views

    def _names(self, catalog: Catalog) -> list[str]:
        prefix = self.prefix
        names = [n.removeprefix(prefix) for n in catalog.tensor_names() if n.startswith(prefix)]
        excluded = {name for pattern in self.exclude for name in matching(names, pattern)}
        kept = [name for name in names if name not in excluded]
        if not kept:
            under = f" under the prefix {prefix!r}" if prefix else ""
            beyond = " that is not excluded" if self.exclude else ""
            raise TensorNotFoundError(f"{catalog} has no tensor{under}{beyond}.")
        if prefix and all(name.startswith(".") for name in kept):
            raise SettingError(f"The prefix must have its dot: {prefix + '.'!r}.")
        return kept

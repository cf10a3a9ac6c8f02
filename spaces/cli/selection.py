"""Which tensors `export` and `diff` take, and under which names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from spaces.cli.catalog import Catalog, matching
from spaces_client.plan.views import View
from spaces_core.dtypes import VALUE
from spaces_core.errors import PeerUnavailableError, SettingError, TensorNotFoundError

if TYPE_CHECKING:
    from spaces_client.client import Client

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


class Selection(NamedTuple):
    prefix: str
    exclude: Sequence[str]
    skip_dead_ranks: bool

    def of_names(self, names: Iterable[str], where: object) -> dict[str, str]:
        """The chosen names, each by what is left of it after the prefix."""
        kept = {n.removeprefix(self.prefix): n for n in names if n.startswith(self.prefix)}
        for pattern in self.exclude:
            for short in matching(kept, pattern):
                del kept[short]
        if not kept:
            under = f" under the prefix {self.prefix!r}" if self.prefix else ""
            beyond = " that is not excluded" if self.exclude else ""
            raise TensorNotFoundError(f"{where} has no tensor{under}{beyond}.")
        if self.prefix and all(short.startswith(".") for short in kept):
            raise SettingError(f"The prefix must have its dot: {self.prefix + '.'!r}.")
        return kept

    def of_space(self, client: Client, catalog: Catalog, wait: float) -> dict[str, View]:
        """Views that have no holes. Plain values are not tensors, and are left out."""
        if self.skip_dead_ranks:
            catalog.warn_of_silent_ranks()
        elif silent := catalog.silent_ranks():
            raise PeerUnavailableError(
                f"{silent[0]}. Names that only it held would be missing: pass --skip-dead-ranks if "
                "the other ranks hold all."
            )
        tensors = (
            name for name in catalog.names if any(i.dtype != VALUE for i in catalog.claims(name))
        )
        chosen = self.of_names(tensors, f"The space at {catalog.address}")
        views = {short: catalog.whole(name) for short, name in chosen.items()}
        op = client.begin(wait)
        for view in views.values():
            client.locator.cover([view], op)
        return views

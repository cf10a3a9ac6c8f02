"""What a space holds right now, from one answer of each rank. It does not import torch."""

from __future__ import annotations

import difflib
import time
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from spaces.cli.output import warn
from spaces.cli.subscripts import parse_index
from spaces_client.directory.coverage import Coverage
from spaces_client.directory.directory import RETRY_SECONDS, Directory
from spaces_client.directory.locator import Locator
from spaces_client.directory.records import versions
from spaces_client.plan.sharding import Replica
from spaces_client.plan.views import View
from spaces_core.errors import IndexingError, LayoutError, TensorNotFoundError
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Lifetime, Operation


def matching(names: Iterable[str], pattern: str) -> list[str]:
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def select(
    text: str, names: Collection[str], whole: Callable[[str], View], nobody_has: str
) -> tuple[str, View]:
    """The name and the view that "name" or "name[0:4, 2:]" means."""
    if text in names:
        return text, whole(text)
    name, bracket, index = text.strip().rpartition("[")
    name = name.rstrip() if bracket else index
    if name not in names:
        similar = difflib.get_close_matches(name[:200], list(names)[:10_000], 3)
        hint = f"Similar: {', '.join(map(repr, similar))}." if similar else "See 'spaces ls'."
        raise TensorNotFoundError(f"{nobody_has} {name!r}. {hint}")
    view = whole(name)
    try:
        return name, view.subscript(parse_index(f"[{index}")) if bracket else view
    except IndexingError as error:
        raise IndexingError(f"Bad slice of {name!r} {list(view.shape)}: {error}") from None


class Catalog:
    """A rank that does not answer counts as holding nothing."""

    def __init__(self, directory: Directory, timeout: float, wait: float | None) -> None:
        """Waits up to `wait` seconds for a first name."""
        self.directory = directory
        self.address = directory.peers[directory.roster.rank].channel.address
        deadline = time.monotonic() + (wait or 0)
        while True:
            self.live = Locator(directory).survey(Operation(Lifetime(), timeout))
            if directory.names() or time.monotonic() >= deadline:
                break
            time.sleep(RETRY_SECONDS)
        everyone = map(directory.holders, directory.names())
        self._holders = {h.name: h for h in everyone if not self.live.isdisjoint(h.sharding.ranks)}
        self.names = list(self._holders)

    def silent_ranks(self) -> list[str]:
        """A sentence about each."""
        return [
            f"Rank {p.rank} at {p.channel.address} is silent: {p.last_error or 'timed out'}"
            for p in self.directory.peers
            if p.rank not in self.live
        ]

    def warn_of_silent_ranks(self) -> None:
        for sentence in self.silent_ranks():
            warn(f"{sentence}. What it holds is left out.")

    def claims(self, name: str) -> dict[TensorInfo, int]:
        """Each shape and dtype that the name has somewhere, with one rank that says so."""
        claims: dict[TensorInfo, int] = {}
        for replica in self._replicas(name):
            claims.setdefault(TensorInfo(name, *replica.geometry[:2]), replica.rank)
        return claims

    def whole(self, name: str) -> View:
        (info, rank), *others = self.claims(name).items()
        for other, other_rank in others:
            raise LayoutError(
                f"Rank {rank} registered {info}, but rank {other_rank} registered {other}. State "
                "that differs by rank needs a name per rank."
            )
        return View.whole(info)

    def versions(self, name: str) -> list[int]:
        return sorted(versions(self._holders[name], self._replicas(name), self.directory))

    def is_frozen(self, name: str) -> bool:
        return all(replica.geometry.frozen for replica in self._replicas(name))

    def coverage(self, view: View) -> Coverage:
        if not view.numel:
            return Coverage(view, {rank: [] for rank in sorted(self.live)})
        return Coverage.of(view, self._holders.__getitem__, self.live)

    def select(self, text: str) -> tuple[str, View]:
        return select(text, self._holders, self.whole, "No rank that answers has registered")

    def _replicas(self, name: str) -> list[Replica]:
        by_box = self._holders[name].sharding.by_box
        return [one for replicas in by_box.values() for one in replicas if one.rank in self.live]

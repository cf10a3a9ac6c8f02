"""Which replaced snapshots stay readable: the last few, and one more version that is being read.

A reader *holds* a version, by a pin or by a request that is under way. Any hold is admitted. But
of the versions that are past `keep`, only the oldest is kept for its readers, which are the
furthest along. The others are dropped, and their readers start again once that one is free. So slow
readers cost one copy in all, and every rank makes the same choice.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from spaces_core.manifest import OldSnapshot
from spaces_server.store.pieces import StoredPiece


@dataclass(eq=False)
class Hold:
    version: int
    # Of the manifest. Those of other snapshots may have the same version.
    entries: frozenset[int]
    expires: float
    # Called, under a lock, if the version is dropped all the same.
    dropped: Callable[[], object]
    # It uses the memory until it ends, however long ago it has expired.
    is_request: bool = False

    def needs(self, copy: OldCopy) -> bool:
        return self.version == copy.version and not self.entries.isdisjoint(copy.entries)


class OldCopy(NamedTuple):
    """Replaced pieces from one buffer."""

    version: int
    pieces: dict[int, StoredPiece]
    names: frozenset[str]
    entries: frozenset[int]
    past_keep: bool = False

    def summary(self) -> OldSnapshot:
        return OldSnapshot(self.version, min(self.pieces), max(self.pieces), self.past_keep)


def retired(
    copies: list[OldCopy], replaced: Iterable[StoredPiece], names: Collection[str], keep: int
) -> list[OldCopy]:
    """The copies after a snapshot of these names, of which `keep` versions are to be readable."""
    buffers: dict[tuple[int, int], dict[int, StoredPiece]] = {}
    for piece in replaced:
        if piece.frozen_version is not None:
            buffers.setdefault((piece.frozen_version, piece.storage_address), {})[piece.id] = piece
    copies = copies + [
        OldCopy(
            version,
            pieces,
            frozenset(piece.name for piece in pieces.values()),
            frozenset(piece.entry for piece in pieces.values()),
        )
        for (version, _), pieces in buffers.items()
    ]
    related = [not copy.names.isdisjoint(names) for copy in copies]
    versions = {copy.version for copy, is_related in zip(copies, related) if is_related}
    recent = sorted(versions, reverse=True)[: keep - 1]
    return [
        copy._replace(past_keep=copy.version not in recent) if is_related else copy
        for copy, is_related in zip(copies, related)
    ]


def trimmed(copies: list[OldCopy], holds: dict[Hashable, Hold], now: float) -> list[OldCopy]:
    """The copies that stay. The holds that have run out, or that lose theirs, are removed."""
    extra = [copy for copy in copies if copy.past_keep]
    needy = {key: hold for key, hold in holds.items() if any(map(hold.needs, extra))}
    oldest = min((hold.version for hold in needy.values() if hold.expires > now), default=None)
    for key, hold in list(holds.items()):
        if key in needy and hold.version != oldest:
            hold.dropped()
            del holds[key]
        elif hold.expires <= now and not hold.is_request:
            del holds[key]
    return [copy for copy in copies if not copy.past_keep or copy.version == oldest]

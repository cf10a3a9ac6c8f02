"""Decides which replaced snapshots stay readable. It has no I/O, threads or clocks.

A snapshot's last `keep` versions always stay. A version that is past `keep` stays only for the
readers that have pinned it. Every pin is admitted, but of the pinned versions that are past `keep`,
only the oldest stays, since its readers are the furthest along. The other versions are dropped, and
their readers share the next one that stays, as spaces_client.read.turns describes. So all slow
readers together cost one extra copy, and every rank makes the same choice.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from spaces_core.manifest import DROPPED, OldSnapshot
from spaces_server.store.pieces import StoredPiece
from spaces_server.store.pins import Pin, PinTable


class OldCopy(NamedTuple):
    """The replaced pieces of one version that lie in one buffer, by their ids."""

    version: int
    pieces: dict[int, StoredPiece]
    names: frozenset[str]
    layout_ids: frozenset[int]
    past_keep: bool = False

    def summary(self) -> OldSnapshot:
        return OldSnapshot(self.version, min(self.pieces), max(self.pieces), self.past_keep)

    def is_kept_by(self, pin: Pin) -> bool:
        return pin.version == self.version and not pin.layout_ids.isdisjoint(self.layout_ids)


def retired(
    copies: list[OldCopy], replaced: Iterable[StoredPiece], names: Collection[str], keep: int
) -> list[OldCopy]:
    """Give the old copies after a snapshot of `names` has replaced some pieces.

    The copies of those names are marked `past_keep`, except for the newest `keep - 1` versions.
    """
    buffers: dict[tuple[int, int], dict[int, StoredPiece]] = {}
    for piece in replaced:
        if piece.frozen_version is not None:
            buffers.setdefault((piece.frozen_version, piece.storage_address), {})[piece.id] = piece
    copies = list(copies)
    for (version, _), pieces in buffers.items():
        its_names = frozenset(piece.name for piece in pieces.values())
        layout_ids = frozenset(piece.layout_id for piece in pieces.values())
        copies.append(OldCopy(version, pieces, its_names, layout_ids))
    related = [at for at, copy in enumerate(copies) if not copy.names.isdisjoint(names)]
    recent = sorted({copies[at].version for at in related}, reverse=True)[: keep - 1]
    for at in related:
        copies[at] = copies[at]._replace(past_keep=copies[at].version not in recent)
    return copies


def trimmed(copies: list[OldCopy], pins: PinTable, now: float) -> list[OldCopy]:
    """Give the copies that stay, and end the pins whose copies do not."""
    extra = [copy for copy in copies if copy.past_keep]
    needy = {key: pin for key, pin in pins.items() if any(copy.is_kept_by(pin) for copy in extra)}
    oldest = min((pin.version for pin in needy.values() if pin.expires > now), default=None)
    for pin_id, pin in needy.items():
        if pin.version != oldest:
            pins.end(pin_id, DROPPED)
    return [copy for copy in copies if not copy.past_keep or copy.version == oldest]

"""The pieces that one rank has published, and the log of their changes."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Sequence

from spaces_core.boxes import Box
from spaces_core.errors import DtypeError, LayoutError, PieceGoneError
from spaces_core.interrupts import completely
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.manifest import Manifest, Numbering, Piece, RouteInfo
from spaces_server.store.pieces import Shard, StoredPiece
from spaces_server.store.seqlock import Seqlock

# A reader that has missed more removals than this gets the whole manifest again.
_REMOVALS_KEPT = 1 << 16


class Table:
    """The lock guards all fields, and the free count and manifest version words."""

    def __init__(self, rank: int, seqlock: Seqlock, removals_kept: int = _REMOVALS_KEPT) -> None:
        self._rank, self._removals_kept = rank, removals_kept
        self._seqlock = seqlock
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._by_name: dict[str, dict[Box, StoredPiece]] = {}
        # Piece id to the manifest version that added it and the piece, oldest first.
        self._by_id: dict[int, tuple[int, StoredPiece]] = {}
        self._removals: deque[tuple[int, int]] = deque()
        self._forgotten = 0
        self.numbering = Numbering()

    def publish(
        self,
        shards: Sequence[Shard],
        drop: Iterable[tuple[str, Box]] = (),
        frozen_version: int | None = None,
    ) -> None:
        """Withdraw the boxes in `drop` and add `shards`: all of it in one step, or none."""
        fresh = [StoredPiece.of(next(self._ids), shard, frozen_version) for shard in shards]
        with self._lock:
            changed: dict[str, dict[Box, StoredPiece]] = {}
            for name, box in itertools.chain(drop, ((s.info.name, s.box) for s in shards)):
                if name not in changed:
                    changed[name] = dict(self._by_name.get(name, {}))
                changed[name].pop(box, None)
            for stored in fresh:
                name, box = stored.piece.info.name, stored.piece.box
                self._check_fit(stored, changed[name].values())
                old = self._by_name.get(name, {}).get(box)
                changed[name][box] = old if old is not None and old.same_memory(stored) else stored
            self._commit(changed, self.numbering)
        self._seqlock.announce()

    def withdraw(self, names: Iterable[str] | None = None) -> None:
        """Remove every piece of these names, or of all names."""
        with self._lock:
            self._commit(
                {name: {} for name in (self._by_name if names is None else names)}, self.numbering
            )
        self._seqlock.announce()

    def renumber(self, numbering: Numbering) -> None:
        """The caller announces it."""
        with self._lock:
            changed: dict[str, dict[Box, StoredPiece]] = {}
            if numbering.unsure_since != self.numbering.unsure_since:
                # New ids make every reader fetch the manifest before it reads live pieces again.
                for name, pieces in self._by_name.items():
                    if not name.startswith(INTERNAL_PREFIX):
                        changed[name] = {box: self._reissued(s) for box, s in pieces.items()}
            self._commit(changed, numbering)

    def pieces(self, name: str) -> list[Piece]:
        return [stored.piece for stored in self._by_name.get(name, {}).values()]

    def find(self, piece_id: int) -> StoredPiece:
        try:
            return self._by_id[piece_id][1]
        except KeyError:
            raise PieceGoneError(f"Rank {self._rank} has no piece {piece_id}.") from None

    def find_all(self, piece_ids: Iterable[int]) -> list[StoredPiece]:
        """Look pieces up with no change half made, which is what a new free count calls for."""
        with self._lock:
            return [self.find(piece_id) for piece_id in piece_ids]

    def manifest(self, since: int, access: RouteInfo) -> Manifest:
        """The changes after manifest version `since`, or everything if those are not all known."""
        with self._lock:
            state = self._seqlock.state()
            complete = not self._forgotten < since <= state.manifest_version
            if complete:
                since = 0
            added = itertools.takewhile(lambda e: e[0] > since, reversed(self._by_id.values()))
            pieces = [stored.piece for _, stored in added][::-1]
            gone = itertools.takewhile(lambda e: e[0] > since, reversed(self._removals))
            removed = [] if complete else [piece_id for _, piece_id in gone]
            return Manifest(state, complete, pieces, removed, access, self.numbering)

    def _reissued(self, stored: StoredPiece) -> StoredPiece:
        if stored.piece.frozen_version is not None:
            return stored
        return stored._replace(piece=stored.piece._replace(id=next(self._ids)))

    def _check_fit(self, new: StoredPiece, others: Iterable[StoredPiece]) -> None:
        info, box = new.piece.info, new.piece.box
        for other in others:
            if other.piece.info != info:
                kind = DtypeError if other.piece.info.shape == info.shape else LayoutError
                raise kind(
                    f"Rank {self._rank} cannot register {info}: it already holds a piece of "
                    f"{other.piece.info}. Unregister the name first."
                )
            if other.piece.box.intersect(box) is not None:
                raise LayoutError(
                    f"Rank {self._rank} cannot register {box} of {info.name!r}: it partly "
                    f"overlaps {other.piece.box}, which this rank holds. Register the same box "
                    "to replace that piece, or unregister the name first."
                )

    def _commit(self, changed: dict[str, dict[Box, StoredPiece]], numbering: Numbering) -> None:
        old = {piece.id for name in changed for piece in self.pieces(name)}
        new = {stored.piece.id: stored for pieces in changed.values() for stored in pieces.values()}
        if old == new.keys() and numbering == self.numbering:
            return
        manifest_version = self._seqlock.state().manifest_version + 1

        def apply() -> None:
            self._seqlock.revise(manifest_version, released=not old <= new.keys())
            self.numbering = numbering
            for piece_id in old - new.keys():
                self._by_id.pop(piece_id, None)
                self._removals.append((manifest_version, piece_id))
            while len(self._removals) > self._removals_kept:
                self._forgotten = self._removals[0][0]
                self._removals.popleft()
            self._by_id.update((i, (manifest_version, s)) for i, s in new.items() if i not in old)
            for name, pieces in changed.items():
                if pieces:
                    self._by_name[name] = pieces
                else:
                    self._by_name.pop(name, None)

        completely(apply)

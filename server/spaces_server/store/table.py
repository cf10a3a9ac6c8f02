"""The pieces that one rank has published, and the log of their changes."""

from __future__ import annotations

import itertools
import threading
import time
from collections import ChainMap, deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from spaces_core.errors import DtypeError, LayoutError, LimitError, PieceGoneError
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.boxes import Box
from spaces_core.limits import MAX_LEASES
from spaces_core.manifest import FIELDS, Geometry, Manifest, RouteInfo
from spaces_core.numbering import Numbering
from spaces_core.threads.interrupts import retry_on_interrupt
from spaces_server.store.box_index import BoxIndex
from spaces_server.store.deltas import Comparer
from spaces_server.store.pieces import Place, Shard, StoredPiece, follow_changes
from spaces_server.store.seqlock import Seqlock
from spaces_server.store.snapshots import Hold, OldCopy, retired, trimmed

# A reader that has missed more removals than this gets the whole manifest again.
_REMOVALS_KEPT = 1 << 16
# A name with more pieces than this has an index of their boxes.
_SCANNED = 8


def _records(pieces: list[StoredPiece]) -> Ints:
    """It sorts the pieces by entry."""
    pieces.sort(key=attrgetter("entry"))
    return (
        np.frombuffer(b"".join([piece.record for piece in pieces]), np.int64).reshape(-1, FIELDS).T
    )


class Table:
    """The lock guards all fields, and the free count and manifest version words."""

    def __init__(self, rank: int, seqlock: Seqlock, removals_kept: int = _REMOVALS_KEPT) -> None:
        self._rank, self._removals_kept = rank, removals_kept
        self._seqlock = seqlock
        self._lock = threading.Lock()
        self._ids = itertools.count(1)
        self._by_name: dict[str, dict[Box, StoredPiece]] = {}
        self._indexes: dict[str, BoxIndex] = {}
        # Oldest first.
        self._by_id: dict[int, StoredPiece] = {}
        # The manifest version, the piece's id, and its entry unless another piece took that over.
        self._removals: deque[tuple[int, int, int]] = deque()
        self._forgotten = 0
        self.old_copies: list[OldCopy] = []
        self._holds: dict[Hashable, Hold] = {}
        self.numbering = Numbering()
        self.comparer, self._makes_deltas = Comparer(), False
        # Whether the mapped route is open. It is set before anything is published.
        self.exporting = False

    def publish(
        self,
        shards: Sequence[Shard],
        drop: Iterable[Place] = (),
        frozen_version: int | None = None,
        keep: int = 0,
        delta: bool = False,
    ) -> None:
        """Withdraw the boxes in `drop` and add `shards`: all of it in one step, or none.

        A snapshot gives `keep`: how many versions of its names stay readable. With `delta`, its
        pieces are compared with those that they replace.
        """
        added: dict[Place, StoredPiece] = {}
        names = set()
        for shard in shards:
            piece = StoredPiece(shard, frozen_version, self.exporting)
            if added.setdefault((piece.name, shard.box), piece) is not piece and shard.box.volume:
                raise self._overlap(piece, shard.box)
            names.add(piece.name)
        with self._lock:
            gone = self._at(drop) if drop else {}
            if len(names) < len(added) or not self._by_name.keys().isdisjoint(names):
                gone |= self._at(added)
                self._check_fit(added.values(), gone)
                for place in gone.keys() & added.keys():
                    if gone[place].same_memory(added[place]):
                        del gone[place], added[place]
            old = self.old_copies
            if keep > 1 or (keep and (old or self._holds)):
                old = retired(old, gone.values(), names, keep)
                old = trimmed(old, self._holds, time.monotonic())
            elif old and frozen_version is None:
                old = [copy for copy in old if copy.names.isdisjoint(names)]
            if delta and added:
                self._makes_deltas = True
                link = partial(follow_changes, gone, added, frozen_version or 0)
                self.comparer.add(min(names), shards[0].tensor.untyped_storage().nbytes(), link)
            self._commit(gone, added, self.numbering, old)
        self._seqlock.announce()

    def withdraw(self, names: Iterable[str] | None = None) -> None:
        """Remove every piece of these names, or of all names."""
        names = None if names is None else list(names)
        with self._lock:
            gone = self._placed(self._by_name if names is None else names)
            old = [c for c in self.old_copies if names is not None and c.names.isdisjoint(names)]
            self._commit(gone, {}, self.numbering, old)
        self._seqlock.announce()

    def renumber(self, numbering: Numbering) -> None:
        """The caller announces it."""
        with self._lock:
            self._commit({}, {}, numbering, self.old_copies)

    def hold(self, key: Hashable, hold: Hold, name: str = "", *, old: bool = True) -> int:
        """Keep a version of the snapshots once it is replaced. Gives which.

        With a `name`, that is its newest version, unless the one asked for is `old` or is to come.
        """
        with self._lock:
            if key not in self._holds and len(self._holds) >= MAX_LEASES:
                raise LimitError(f"Rank {self._rank} has too many readers of its snapshots.")
            if not (
                old and any(c.version == hold.version and name in c.names for c in self.old_copies)
            ):
                versions = [piece.frozen_version or 0 for piece in self.pieces(name)]
                hold.version = max([hold.version, *versions])
            self._holds[key] = hold
        self.trim()
        return hold.version

    def held(self, key: Hashable) -> Hold | None:
        """If it is in force."""
        hold = self._holds.get(key)
        return hold if hold is not None and hold.expires > time.monotonic() else None

    def release(self, key: Hashable) -> None:
        with self._lock:
            self._holds.pop(key, None)
        self.trim()

    def trim(self) -> None:
        """Drop the old snapshots that nobody holds any more."""
        if any(copy.past_keep for copy in self.old_copies):
            with self._lock:
                old = trimmed(self.old_copies, self._holds, time.monotonic())
                self._commit({}, {}, self.numbering, old)
            self._seqlock.announce()

    def pieces(self, name: str) -> list[StoredPiece]:
        return list(self._by_name.get(name, {}).values())

    def all_pieces(self) -> list[StoredPiece]:
        with self._lock:
            return list(self._by_id.values())

    def places(self, names: Iterable[str]) -> list[Place]:
        with self._lock:
            return list(self._placed(names))

    def find_all(self, piece_ids: Iterable[int], *, old: bool = False) -> list[StoredPiece]:
        """Look pieces up with no change half made, which is what a new free count calls for."""
        with self._lock:
            pieces: Mapping[int, StoredPiece] = self._by_id
            if old and self.old_copies:
                pieces = ChainMap(self._by_id, *(copy.pieces for copy in self.old_copies))
            try:
                return list(map(pieces.__getitem__, piece_ids))
            except KeyError as missing:
                raise PieceGoneError(f"Rank {self._rank} has no piece {missing}.") from None

    def old_records(self, version: int, access: RouteInfo) -> Manifest:
        """Those of the old snapshots of a version, in a manifest that describes no entry."""
        pieces = [p for c in self.old_copies if c.version == version for p in c.pieces.values()]
        return Manifest(self._seqlock.state(), False, _records(pieces), [], [], [], [], access)

    def manifest(self, since: int, access: RouteInfo, *, by_id: bool = False) -> Manifest:
        """The changes after manifest version `since`, or everything if those are not all known.

        `by_id` is for a reader that knows no entries: it describes every piece, and removes ids.
        """
        with self._lock:
            state, numbering = self._seqlock.state(), self.numbering
            complete = not self._forgotten < since <= state.manifest_version
            if complete:
                since = 0
            newest = reversed(self._by_id.values())
            pieces = list(itertools.takewhile(lambda piece: piece.since > since, newest))
            gone = itertools.takewhile(lambda removal: removal[0] > since, reversed(self._removals))
            removed = [] if complete else [old[1] if by_id else old[2] for old in gone]
            old_snapshots = tuple(copy.summary() for copy in self.old_copies)
        records = _records(pieces)
        described = pieces if by_id else [piece for piece in pieces if piece.entry_since > since]
        geometries: dict[Geometry, int] = {}
        geometry_of = [geometries.setdefault(p.geometry, len(geometries)) for p in described]
        return Manifest(
            state,
            complete,
            records,
            [piece.name for piece in described],
            list(geometries),
            geometry_of,
            list(filter(None, removed)),
            access._replace(makes_deltas=self._makes_deltas),
            numbering,
            old_snapshots,
        )

    def _placed(self, names: Iterable[str]) -> dict[Place, StoredPiece]:
        held = self._by_name
        return {(n, box): piece for n in names if n in held for box, piece in held[n].items()}

    def _at(self, places: Iterable[Place]) -> dict[Place, StoredPiece]:
        held = self._by_name
        return {at: held[at[0]][at[1]] for at in places if at[1] in held.get(at[0], ())}

    def _check_fit(self, fresh: Iterable[StoredPiece], gone: Collection[Place]) -> None:
        by_name: dict[str, list[StoredPiece]] = {}
        for piece in fresh:
            by_name.setdefault(piece.name, []).append(piece)
        for name, pieces in by_name.items():
            held = self._by_name.get(name, {})
            stays = (
                next((held[box] for box in held if (name, box) not in gone), None) if held else None
            )
            if stays is None and len(pieces) == 1:
                continue
            index, earlier = self._indexes.get(name), BoxIndex()
            for piece in pieces:
                self._check_info(piece, stays or pieces[0])
                box = piece.geometry.box
                for other in () if stays is None else held if index is None else index.near(box):
                    if other.intersect(box) is not None and (name, other) not in gone:
                        raise self._overlap(piece, other)
                if len(pieces) > 1:
                    for other in filter(box.intersect, earlier.near(box)):
                        raise self._overlap(piece, other)
                    earlier.add(box)

    def _check_info(self, new: StoredPiece, other: StoredPiece) -> None:
        if new.info != other.info:
            raise (DtypeError if other.info.shape == new.info.shape else LayoutError)(
                f"Rank {self._rank} cannot register {new.info}: it already holds a piece of "
                f"{other.info}. Unregister the name first."
            )

    def _overlap(self, new: StoredPiece, other: Box) -> LayoutError:
        return LayoutError(
            f"Rank {self._rank} cannot register {new.geometry.box} of {new.info.name!r}: it partly "
            f"overlaps {other}, which this rank holds. Register the same box to replace that "
            "piece, or unregister the name first."
        )

    def _commit(
        self,
        gone: dict[Place, StoredPiece],
        added: dict[Place, StoredPiece],
        numbering: Numbering,
        old_copies: list[OldCopy],
    ) -> None:
        released = bool(gone) or old_copies != self.old_copies
        if not released and not added and numbering == self.numbering:
            return
        manifest_version = self._seqlock.manifest_version + 1
        for place, piece in added.items():
            piece.enter(next(self._ids), manifest_version, gone.get(place))

        def apply() -> None:
            self._seqlock.revise(manifest_version, released=released)
            self.numbering, self.old_copies = numbering, old_copies
            for place, old in gone.items():
                self._by_id.pop(old.id, None)
                lives_on = place in added and added[place].entry == old.entry
                self._removals.append((manifest_version, old.id, 0 if lives_on else old.entry))
                if place not in added:
                    self._remove(*place)
            while len(self._removals) > self._removals_kept:
                self._forgotten = self._removals[0][0]
                self._removals.popleft()
            for (name, box), piece in added.items():
                self._by_id[piece.id] = piece
                held = self._by_name.setdefault(name, {})
                held[box] = piece
                if name in self._indexes:
                    self._indexes[name].add(box)
                elif len(held) > _SCANNED:
                    self._indexes[name] = BoxIndex(held)

        retry_on_interrupt(apply)

    def _remove(self, name: str, box: Box) -> None:
        self._by_name.get(name, {}).pop(box, None)
        if not self._by_name.get(name):
            self._by_name.pop(name, None)
            self._indexes.pop(name, None)
        elif name in self._indexes:
            self._indexes[name].discard(box)

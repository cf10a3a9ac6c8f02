"""The pieces that one rank has published, and the log from which it sends their changes."""

from __future__ import annotations

import itertools
import threading
import time
from collections import ChainMap, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import numpy as np

from spaces_core.errors import DtypeError, LayoutError, PieceGoneError
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.boxes import Box
from spaces_core.limits import MAX_TENSORS, check_amount
from spaces_core.manifest import FIELDS, Geometry, Manifest, PinTerms, RouteInfo
from spaces_core.threads.interrupts import retry_on_interrupt
from spaces_server.store.box_index import BoxIndex
from spaces_server.store.deltas import Comparer
from spaces_server.store.pieces import Place, Shard, StoredPiece, follow_changes
from spaces_server.store.pins import Pin
from spaces_server.store.seqlock import Seqlock
from spaces_server.store.snapshots import OldCopy, retired, trimmed
from spaces_server.store.version_rules import VersionRules

# A reader that has missed more removals than this gets the whole manifest again.
_REMOVALS_KEPT = 1 << 16
# A name with more pieces than this has an index of their boxes.
_SCANNED = 8


def _records(pieces: list[StoredPiece]) -> Ints:
    """Sort the pieces by layout id, in place, and give their records as columns."""
    pieces.sort(key=attrgetter("layout_id"))
    packed = b"".join([piece.record for piece in pieces])
    return np.frombuffer(packed, np.int64).reshape(-1, FIELDS).T


class Table:
    """One rank's pieces and old snapshots.

    `lock` is the store's one lock. It guards all fields, the pins, the version rules and the words
    of the seqlock.
    """

    def __init__(self, rules: VersionRules) -> None:
        self.rank, self.rules, self.pins = rules.rank, rules, rules.pins
        self.lock, self.seqlock = threading.Lock(), Seqlock()
        self._ids = itertools.count(1)
        self._by_name: dict[str, dict[Box, StoredPiece]] = {}
        self._indexes: dict[str, BoxIndex] = {}
        # The oldest piece comes first.
        self._by_id: dict[int, StoredPiece] = {}
        # Each layout id that has been removed, after the manifest version that removed it.
        self._removals: deque[tuple[int, int]] = deque()
        # The removals up to this manifest version are no longer all known.
        self._forgotten = 0
        self.old_copies: list[OldCopy] = []
        # The rules' numbering as of the current manifest version.
        self._numbering = rules.numbering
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
        """Withdraw the boxes in `drop` and add `shards`, all in one step or not at all.

        The new pieces are live, unless they have a `frozen_version`. A snapshot also gives `keep`,
        the number of versions of its names that stay readable. With `delta`, its pieces are
        compared with those that they replace.
        """
        added: dict[Place, StoredPiece] = {}
        names = set()
        for shard in shards:
            piece = StoredPiece(shard, frozen_version, self.exporting)
            if added.setdefault((piece.name, shard.box), piece) is not piece and shard.box.volume:
                raise self._overlap(piece, shard.box)
            names.add(piece.name)
        with self.lock:
            gone = self._at(drop) if drop else {}
            if len(names) < len(added) or not self._by_name.keys().isdisjoint(names):
                gone |= self._at(added)
                self._check_fit(added.values(), gone)
                for place in gone.keys() & added.keys():
                    if gone[place].same_memory(added[place]):
                        del gone[place], added[place]
            count = len(self._by_id) + len(added) - len(gone)
            check_amount(count, MAX_TENSORS, f"With these, rank {self.rank}", "pieces")
            old = self.old_copies
            if keep > 1 or (keep and (old or any(pin.layout_ids for pin in self.pins.values()))):
                old = retired(old, gone.values(), names, keep)
                old = trimmed(old, self.pins, time.monotonic())
            elif old and frozen_version is None:
                old = [copy for copy in old if copy.names.isdisjoint(names)]
            if delta and added:
                self._makes_deltas = True
                link = partial(follow_changes, gone, added, frozen_version or 0)
                self.comparer.add(min(names), shards[0].tensor.untyped_storage().nbytes(), link)
            self._commit(gone, added, old)
        self.seqlock.announce()

    def withdraw(self, names: Iterable[str] | None = None) -> None:
        """Remove every piece of these names, or of all names."""
        names = None if names is None else list(names)
        with self.lock:
            gone = self._placed(self._by_name if names is None else names)
            old = [c for c in self.old_copies if names is not None and c.names.isdisjoint(names)]
            self._commit(gone, {}, old)
        self.seqlock.announce()

    def renumber(self) -> None:
        """Put any new numbering into the manifest. The caller holds the lock, and announces it."""
        if self.rules.numbering != self._numbering:
            self._commit({}, {}, self.old_copies)

    def snapshot_version(self, terms: PinTerms) -> int:
        """The version of its snapshot that a new pin can keep. The caller holds the lock."""
        for copy in self.old_copies:
            if terms.old and copy.version == terms.version and terms.snapshot in copy.names:
                return terms.version
        newest = [piece.frozen_version or 0 for piece in self.pieces(terms.snapshot)]
        return max([terms.version, *newest])

    def cut_to_size(self, layout_ids: Sequence[int]) -> Sequence[int]:
        """Keep a pin from being larger than the table. The caller holds the lock."""
        held = [self._by_id, *(copy.pieces for copy in self.old_copies)]
        if len(layout_ids) <= sum(map(len, held)):
            return layout_ids
        known = {piece.layout_id for pieces in held for piece in pieces.values()}
        return list(known.intersection(layout_ids))

    @contextmanager
    def pinned(self, pin: Pin) -> Iterator[Callable[[], None]]:
        """Place a transfer's pin for the length of a block. Gives a function that renews it."""
        try:
            with self.lock:
                self.pins.place(pin, pin, time.monotonic())
            self.trim()
            yield lambda: pin.renew(time.monotonic())
        finally:
            with self.lock:
                self.pins.pop(pin, None)
            self.trim()

    def trim(self) -> None:
        """Drop the old snapshots that are past `keep`, and that no pin keeps any more."""
        if any(copy.past_keep for copy in self.old_copies):
            with self.lock:
                self._commit({}, {}, trimmed(self.old_copies, self.pins, time.monotonic()))
            self.seqlock.announce()

    def pieces(self, name: str) -> list[StoredPiece]:
        return list(self._by_name.get(name, {}).values())

    def all_pieces(self) -> list[StoredPiece]:
        with self.lock:
            return list(self._by_id.values())

    def places(self, names: Iterable[str]) -> list[Place]:
        with self.lock:
            return list(self._placed(names))

    def find_all(self, piece_ids: Iterable[int], *, old: bool = False) -> list[StoredPiece]:
        """Look pieces up by id, with `old` also in old snapshots. Raises if any is gone.

        This takes the lock, so a caller that has seen a new free count never finds the change half
        made.
        """
        with self.lock:
            pieces: Mapping[int, StoredPiece] = self._by_id
            if old and self.old_copies:
                pieces = ChainMap(self._by_id, *(copy.pieces for copy in self.old_copies))
            try:
                return list(map(pieces.__getitem__, piece_ids))
            except KeyError as missing:
                raise PieceGoneError(f"Rank {self.rank} has no piece {missing}.") from None

    def old_records(self, version: int) -> Ints:
        """The records of the old snapshots of a version."""
        copies = [copy for copy in self.old_copies if copy.version == version]
        return _records([piece for copy in copies for piece in copy.pieces.values()])

    def manifest(self, since: int, access: RouteInfo) -> Manifest:
        """The changes after manifest version `since`, or everything if those are not all known."""
        with self.lock:
            state, numbering = self.seqlock.state(), self._numbering
            complete = not self._forgotten < since <= state.manifest_version
            if complete:
                since = 0
            newest = reversed(self._by_id.values())
            pieces = list(itertools.takewhile(lambda piece: piece.since > since, newest))
            gone = itertools.takewhile(lambda removal: removal[0] > since, reversed(self._removals))
            removed = [] if complete else [layout_id for _, layout_id in gone]
            old_snapshots = tuple(copy.summary() for copy in self.old_copies)
        records = _records(pieces)
        described = [piece for piece in pieces if piece.layout_since > since]
        geometries: dict[Geometry, int] = {}
        geometry_of = [geometries.setdefault(p.geometry, len(geometries)) for p in described]
        return Manifest(
            state,
            complete,
            records,
            [piece.name for piece in described],
            list(geometries),
            geometry_of,
            removed,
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
        """Raise unless the new pieces agree with their names' other pieces, and overlap none."""
        by_name: dict[str, list[StoredPiece]] = {}
        for piece in fresh:
            by_name.setdefault(piece.name, []).append(piece)
        for name, pieces in by_name.items():
            held = self._by_name.get(name, {})
            staying = (piece for box, piece in held.items() if (name, box) not in gone)
            stays = next(staying, None) if held else None
            if stays is None and len(pieces) == 1:
                continue
            index, earlier = self._indexes.get(name), BoxIndex()
            for piece in pieces:
                self._check_info(piece, stays or pieces[0])
                box = piece.geometry.box
                candidates: Iterable[Box] = ()
                if stays is not None:
                    candidates = held if index is None else index.near(box)
                for other in candidates:
                    if other.intersect(box) is not None and (name, other) not in gone:
                        raise self._overlap(piece, other)
                if len(pieces) > 1:
                    for other in filter(box.intersect, earlier.near(box)):
                        raise self._overlap(piece, other)
                    earlier.add(box)

    def _check_info(self, new: StoredPiece, other: StoredPiece) -> None:
        if new.info != other.info:
            raise (DtypeError if other.info.shape == new.info.shape else LayoutError)(
                f"Rank {self.rank} cannot register {new.info}: it already holds a piece of "
                f"{other.info}. Unregister the name first."
            )

    def _overlap(self, new: StoredPiece, other: Box) -> LayoutError:
        return LayoutError(
            f"Rank {self.rank} cannot register {new.geometry.box} of {new.info.name!r}: it partly "
            f"overlaps {other}, which this rank holds. Register the same box to replace that "
            "piece, or unregister the name first."
        )

    def _commit(
        self, gone: dict[Place, StoredPiece], added: dict[Place, StoredPiece], old: list[OldCopy]
    ) -> None:
        """Make a change under a new manifest version. The caller holds the lock."""
        released, numbering = bool(gone) or old != self.old_copies, self.rules.numbering
        if not released and not added and numbering == self._numbering:
            return
        manifest_version = self.seqlock.manifest_version + 1
        for place, piece in added.items():
            piece.enter(next(self._ids), manifest_version, gone.get(place))

        def apply() -> None:
            self.seqlock.revise(manifest_version, released=released)
            self._numbering, self.old_copies = numbering, old
            for place, piece in gone.items():
                self._by_id.pop(piece.id, None)
                if place not in added or added[place].layout_id != piece.layout_id:
                    self._removals.append((manifest_version, piece.layout_id))
                if place not in added:
                    self._remove(*place)
            while len(self._removals) > _REMOVALS_KEPT:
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

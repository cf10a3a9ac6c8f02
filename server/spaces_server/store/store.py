"""One rank's side of a space, apart from the network."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from spaces_core.board import MANIFEST_SLOT
from spaces_core.manifest import (
    DROPPED,
    MAX_HOLD,
    Manifest,
    PieceRegion,
    PinTerms,
    ReadTerms,
    RouteInfo,
)
from spaces_core.seqlock import State
from spaces_protos.codec import encode_manifest
from spaces_server.store.request import CheckedRequest
from spaces_server.store.seqlock import Seqlock
from spaces_server.store.snapshots import Hold
from spaces_server.store.storage_probe import storage_layout
from spaces_server.store.table import Table
from spaces_server.store.usage import Usage
from spaces_server.store.version_rules import VersionRules, check_lease
from spaces_server.store.versions import Versions

_PLAIN = ReadTerms()
_DROPS_KEPT = 1024


class RankStore:
    """What the services serve, and what this process's own client reads without them."""

    def __init__(self, rank: int, version: int = 0, max_hold: float = math.inf) -> None:
        self.rank = rank
        self.seqlock, self.usage = Seqlock(), Usage()
        self.table = Table(rank, self.seqlock)
        rules = VersionRules(rank, version, max_hold)
        self.versions = Versions(rules, self.seqlock, self.table, self.usage)
        # The last leases whose snapshots were dropped.
        self._dropped: dict[int, None] = {}

    def memory_access(self) -> RouteInfo:
        """What the direct route needs to know, or nothing if it cannot work here."""
        layout = storage_layout()
        if layout is None:
            return RouteInfo()
        return RouteInfo.of_this_process(self.seqlock.address, layout.size - layout.pointer)

    def post_changes(self, since: int) -> None:
        """Let direct readers that know this manifest version catch up without a call."""
        message = encode_manifest(self.manifest(since), guards=True, level=0)
        self.seqlock.board.post(MANIFEST_SLOT, since, message.SerializeToString())

    def is_pinned(self, lease: int) -> bool:
        return self.versions.is_pinned(lease) or self.table.held(lease) is not None

    def why_ended(self, lease: int) -> str:
        """Empty unless this rank has ended the pin."""
        if self.versions.is_broken(lease):
            return MAX_HOLD
        return DROPPED if lease in self._dropped else ""

    def metrics(self) -> dict[str, float]:
        usage, pinned_by = self.usage, self.versions.pinned_by()
        return {
            "version": self.versions.version,
            "bytes_served": usage.bytes_served,
            "readers": len(usage.readers()),
            "pins": len(pinned_by),
            "seconds_held": usage.seconds_held + self.versions.held_for(),
            "updates_held": usage.updates_held,
            "holds_broken": usage.holds_broken,
            "old_snapshots": len({copy.version for copy in self.table.old_copies}),
        }

    def _note_drop(self, lease: int) -> None:
        self._dropped[lease] = None
        for forgotten in list(self._dropped)[:-_DROPS_KEPT]:
            self._dropped.pop(forgotten, None)

    def close(self) -> None:
        self.seqlock.wipe()
        self.versions.close()
        self.table.withdraw()
        self.table.comparer.close()

    # The rest is the client's OwnRank protocol.

    def state(self) -> State:
        return self.seqlock.state()

    def manifest(self, since: int) -> Manifest:
        return self.table.manifest(since, self.memory_access()._replace(keeps_snapshots=True))

    def old_records(self, version: int) -> Manifest:
        return self.table.old_records(version, RouteInfo())

    def check_request(
        self, regions: Sequence[PieceRegion], terms: ReadTerms = _PLAIN, others: Sequence[int] = ()
    ) -> CheckedRequest:
        table, versions = self.table, self.versions
        return CheckedRequest(regions, terms, self.rank, table, versions, self.seqlock, others)

    def pin(self, terms: PinTerms) -> int:
        check_lease(terms.seconds, self.rank)
        version = terms.version if terms.snapshot_only else self.versions.pin(terms)
        if not terms.snapshot:
            return version
        expires = time.monotonic() + terms.seconds
        if terms.renew:
            if (hold := self.table.held(terms.lease)) is not None:
                hold.expires = expires
            return version
        self._dropped.pop(terms.lease, None)
        hold = Hold(
            version, frozenset(terms.entries), expires, partial(self._note_drop, terms.lease)
        )
        return max(version, self.table.hold(terms.lease, hold, terms.snapshot, old=terms.old))

    def unpin(self, lease: int) -> None:
        self.versions.unpin(lease)
        self.table.release(lease)

    def updating_here(self) -> bool:
        return self.versions.updating_here()

    def subscribe(self, listener: Callable[[], None]) -> None:
        self.seqlock.subscribe(listener)

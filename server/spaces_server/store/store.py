"""One rank's side of a space, apart from the network."""

from __future__ import annotations

import math
import os
import time
from functools import partial

from spaces_core.board import MANIFEST_SLOT
from spaces_core.manifest import Manifest, PinTerms, RouteInfo
from spaces_core.net.network import pid_namespace
from spaces_protos.codec import encode_manifest
from spaces_server.store.request import CheckedRequest
from spaces_server.store.storage_probe import storage_layout
from spaces_server.store.table import Table
from spaces_server.store.usage import Usage
from spaces_server.store.version_rules import VersionRules
from spaces_server.store.versions import Versions


class RankStore:
    """A rank's pieces, versions and pins.

    The services serve it to other processes. This process's own client reads it as an `OwnRank`.
    """

    def __init__(self, rank: int, version: int = 0, max_hold: float = math.inf) -> None:
        self.rank, self.usage = rank, Usage()
        self.table = Table(VersionRules(rank, version, max_hold))
        self.versions, self.seqlock = Versions(self.table), self.table.seqlock
        self.state, self.subscribe = self.seqlock.state, self.seqlock.subscribe
        self.old_records, self.updating_here = self.table.old_records, self.versions.updating_here
        self.check_request = partial(CheckedRequest, self.versions)

    def memory_access(self) -> RouteInfo:
        """What the direct route needs to know, or nothing if that route cannot work here."""
        layout = storage_layout()
        if layout is None:
            return RouteInfo()
        size_word = layout.size - layout.pointer
        return RouteInfo(0, os.getpid(), pid_namespace(), self.seqlock.address, size_word)

    def manifest(self, since: int) -> Manifest:
        """The changes after a manifest version, for a reader on this host."""
        return self.table.manifest(since, self.memory_access())

    def post_changes(self, since: int) -> None:
        """Let direct readers that know this manifest version catch up without a call."""
        message = encode_manifest(self.manifest(since), guards=True, level=0)
        self.seqlock.board.post(MANIFEST_SLOT, since, message.SerializeToString())

    def pin(self, terms: PinTerms) -> int:
        """Place, move, renew or release a reader's pin. Gives the version that is pinned."""
        with self.table.lock:
            if terms.layout_ids:
                terms = terms._replace(layout_ids=self.table.cut_to_size(terms.layout_ids))
            if terms.snapshot and not terms.renew:
                terms = terms._replace(version=self.table.snapshot_version(terms))
            version = self.table.rules.pin(terms, time.monotonic())
        self.versions.wakeups.notify()
        self.table.trim()
        return version

    def unpin(self, pin_id: int) -> None:
        self.pin(PinTerms(pin_id, 0, ttl=0))

    def why_ended(self, pin_id: int) -> str:
        """MAX_HOLD or DROPPED if this rank has ended the pin, and otherwise empty."""
        return self.table.pins.causes.get(pin_id, "")

    def metrics(self) -> dict[str, float]:
        return {
            "version": self.versions.version,
            "bytes_served": self.usage.bytes_served,
            "readers": len(self.usage.readers()),
            **self.versions.metrics(),
            "old_snapshots": len({copy.version for copy in self.table.old_copies}),
        }

    def close(self) -> None:
        self.seqlock.wipe()
        self.versions.close()
        self.table.withdraw()
        self.table.comparer.close()

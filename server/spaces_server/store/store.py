"""One rank's side of a space, apart from the network."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from spaces_core.board import MANIFEST_SLOT
from spaces_core.manifest import Manifest, PieceRegion, RouteInfo
from spaces_core.seqlock import State
from spaces_protos.codec import encode_manifest
from spaces_server.store.request import CheckedRequest
from spaces_server.store.seqlock import Seqlock
from spaces_server.store.storage_probe import storage_layout
from spaces_server.store.table import Table
from spaces_server.store.versions import Versions


class RankStore:
    """What the services serve, and what this process's own client reads without them."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.seqlock = Seqlock()
        self.table = Table(rank, self.seqlock)
        self.versions = Versions(rank, self.seqlock, self.table)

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

    def close(self) -> None:
        self.seqlock.wipe()
        self.versions.close()
        self.table.withdraw()

    # The rest is the client's OwnRank protocol.

    def state(self) -> State:
        return self.seqlock.state()

    def manifest(self, since: int) -> Manifest:
        return self.table.manifest(since, self.memory_access())

    def check_request(self, regions: Sequence[PieceRegion]) -> CheckedRequest:
        return CheckedRequest(regions, self.rank, self.table, self.versions, self.seqlock)

    def pin(self, lease: int, version: int, seconds: float, renew: bool) -> int:
        return self.versions.pin(lease, version, seconds, renew)

    def unpin(self, lease: int) -> None:
        self.versions.unpin(lease)

    def updating_here(self) -> bool:
        return self.versions.updating_here()

    def subscribe(self, listener: Callable[[], None]) -> None:
        self.seqlock.subscribe(listener)

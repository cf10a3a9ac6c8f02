"""The local route for memory that the kernel cannot copy: this process's own store packs it."""

from __future__ import annotations

from spaces_client.locate.peer import OwnRank, Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import Route, TransferFn
from spaces_client.routes.replies import receive_replies
from spaces_client.routes.scatter import Scatter


class OwnRoute(Route):
    name = "local"
    waits = False

    def __init__(self, peer: Peer, own: OwnRank) -> None:
        super().__init__(peer)
        self._own = own

    def task_count(self, nbytes: int) -> int:
        return 1

    def prepare(self, copies: Copies) -> TransferFn:
        scatter = Scatter(copies)
        return lambda attempt: receive_replies(
            self._own.read(copies.regions(attempt.records)), scatter, attempt
        )

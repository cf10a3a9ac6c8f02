"""The stream route: a TCP socket, received straight into the destinations."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.network.route import NetworkRoute
from spaces_client.routes.network.scatter import Receiver
from spaces_client.routes.network.stream_connection import Frame, StreamConnections
from spaces_client.routes.relay.buffer import RelayBuffers
from spaces_core.manifest import PieceRegion, ReadTerms
from spaces_core.net import network
from spaces_core.seqlock import State
from spaces_core.settings import CORES

_log = logging.getLogger("spaces.client")

_TASK_BYTES = 4 << 20


class StreamRoute(NetworkRoute[Frame]):
    name = "stream"

    def __init__(self, peer: Peer, directory: Directory, offers: RelayBuffers | None) -> None:
        super().__init__(peer, directory, offers)
        credentials, access = peer.channel.credentials, peer.access
        port = access.stream_port or getattr(access, "tls_stream_port", 0)
        address = network.split_address(peer.channel.address)[0], port
        self._connections = StreamConnections(address, credentials, peer.member.incarnation)
        if not port:
            self.closed = "the rank does not offer it"

    def connection_count(self, nbytes: int) -> int:
        return max(1, min(nbytes // _TASK_BYTES, CORES, 4))

    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> Frame:
        listed = [(piece, *region) for piece, region in regions]
        return Frame({"regions": listed, **terms._asdict()})

    def exchange(self, request: Frame, receiver: Receiver, attempt: ReadAttempt) -> State:
        try:
            return self._connections.exchange(request, receiver, attempt)
        finally:
            if self.closed is None and (refusal := self._connections.refusal) is not None:
                self.closed = refusal
                _log.warning("The stream route to rank %d is closed: %s.", self.peer.rank, refusal)

    def close(self) -> None:
        super().close()
        self._connections.close()

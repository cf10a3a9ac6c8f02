"""The stream route: a TCP socket, from which the bytes go straight into the destinations."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.routes.base import ReadAttempt, Route
from spaces_client.routes.network.route import NetworkRoute, Receiver
from spaces_client.routes.network.stream_connection import Frame, StreamConnections
from spaces_core.manifest import PieceRegion, ReadTerms
from spaces_core.net import network
from spaces_core.net.obstacles import NETWORK_FIX, NOT_SERVED, Obstacle
from spaces_core.seqlock import State
from spaces_core.settings import CORES

_log = logging.getLogger("spaces.client")

_TASK_BYTES = 4 << 20
_CERTIFICATE_FIX = "List the rank's address in its certificate, with IP: if it is a number."


class StreamRoute(NetworkRoute[Frame]):
    name = "stream"

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        address = network.split_address(peer.channel.address)[0], peer.access.stream_port
        credentials = peer.channel.credentials
        self._connections = StreamConnections(address, credentials, peer.member.incarnation)

    @classmethod
    def probe(cls, peer: Peer, directory: Directory) -> Route | Obstacle:
        return cls(peer, directory) if peer.access.stream_port else NOT_SERVED

    @property
    def fix(self) -> str:
        return NETWORK_FIX.format(f"its stream port, {self.peer.access.stream_port}")

    def task_count(self, nbytes: int) -> int:
        return max(1, min(nbytes // _TASK_BYTES, CORES, 4))

    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> Frame:
        listed = [(piece, *region) for piece, region in regions]
        return Frame({"regions": listed, **terms._asdict()})

    def exchange(self, request: Frame, receiver: Receiver, attempt: ReadAttempt) -> State:
        try:
            return self._connections.exchange(request, receiver, attempt)
        finally:
            refusal = self._connections.refusal
            if refusal is not None and self.closed is None:
                self.closed = Obstacle(refusal, _CERTIFICATE_FIX)
                _log.warning("The stream route to rank %d is closed: %s.", self.peer.rank, refusal)

    def close(self) -> None:
        super().close()
        self._connections.close()

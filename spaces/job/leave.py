"""A closing rank serves on until its peers are closing too."""

from __future__ import annotations

import logging
import time

from spaces_client.directory.directory import RETRY_SECONDS
from spaces_client.directory.peer import Peer
from spaces_core.errors import PeerUnavailableError, SpacesError, WrongPeerError
from spaces_protos import spaces_pb2 as pb
from spaces_server.server import Server

_log = logging.getLogger("spaces")


def await_peers(server: Server, peers: list[Peer], rank: int, timeout: float) -> None:
    """Return when every other rank is closing or gone, or after `timeout`."""
    deadline = time.monotonic() + timeout
    for peer in peers[rank + 1 :] + peers[:rank]:
        while not server.has_heard_leave(peer.rank):
            if (remaining := deadline - time.monotonic()) <= 0:
                _log.warning(
                    "Rank %d stops serving after waiting %g s for rank %d to close.",
                    rank,
                    timeout,
                    peer.rank,
                )
                return
            try:
                peer.channel.call("Leave", pb.LeaveRequest(rank=rank), remaining)
                break
            except SpacesError as error:
                # Silence may be a pause. Only a closed or reused port shows that a rank is gone.
                if isinstance(error, WrongPeerError) or not isinstance(error, PeerUnavailableError):
                    break
            time.sleep(RETRY_SECONDS)

"""Keeps a closing rank in service until its peers, which may still read, are closing too."""

from __future__ import annotations

import logging
import time

from spaces_client.lookup import RETRY_SECONDS, Peer
from spaces_core.errors import PeerUnavailableError, SpacesError, WrongPeerError
from spaces_protos import spaces_pb2 as pb
from spaces_server.server import Server

_log = logging.getLogger("spaces")


def await_peers(server: Server, peers: list[Peer], rank: int, timeout: float) -> None:
    """Return when every other rank is closing or gone, or after `timeout`."""
    deadline = time.monotonic() + timeout
    for peer in peers[rank + 1 :] + peers[:rank]:
        while not server.has_heard_leave(peer.rank):
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                message = "Rank %d stops serving after waiting %g s for rank %d to close."
                _log.warning(message, rank, timeout, peer.rank)
                return
            try:
                peer.channel.call("Leave", pb.LeaveRequest(rank=rank), remaining)
                break
            except SpacesError as error:
                # A silent rank may only be paused. A closed or reused port shows that it is gone.
                if isinstance(error, WrongPeerError) or not isinstance(error, PeerUnavailableError):
                    break
            time.sleep(RETRY_SECONDS)

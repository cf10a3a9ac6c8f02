"""Tells each relaying reader whom to follow.

Readers that ask for the same bytes form a chain, in the order in which they asked. So each link
carries those bytes once, and the last reader ends only a few parts after the first. A reader keeps
its place, and follows only a reader that is ahead of it, so no reader can wait for itself.
"""

from __future__ import annotations

from collections.abc import Hashable

from spaces_core import limits
from spaces_core.manifest import Relay
from spaces_core.net.network import is_loopback

_CHAINS_KEPT = 1024


class RelayChains:
    """The most recent chains, by the key of their bytes. Only the server loop uses this."""

    def __init__(self) -> None:
        # Each chain has its relays by buffer id. A buffer that has failed a follower, or has been
        # replaced, keeps its place as None.
        self._chains: dict[Hashable, dict[int, Relay | None]] = {}

    def source_for(self, key: Hashable, reader: Relay, failed: int) -> Relay | None:
        """Give the relay that `reader` is to follow, or None if it is to read from this rank.

        `failed` is the id of a buffer that the reader has given up on.
        """
        chain = self._chains[key] = self._chains.pop(key, {})
        if len(self._chains) > _CHAINS_KEPT:
            del self._chains[next(iter(self._chains))]
        if failed in chain:
            chain[failed] = None
        if reader.buffer_id not in chain:
            for buffer_id, relay in chain.items():
                if relay is not None and relay.incarnation == reader.incarnation:
                    chain[buffer_id] = None
            chain[reader.buffer_id] = reader
        if len(chain) > limits.MAX_CONNECTIONS:
            del chain[next(iter(chain))]
        # A relay on the reader's own host is best. Otherwise it follows the newest host's first.
        neighbour, firsts = None, dict[str, Relay]()
        for buffer_id, relay in chain.items():
            if buffer_id == reader.buffer_id:
                break
            if relay is None:
                continue
            if relay.host == reader.host:
                neighbour = relay
            elif not is_loopback(relay.address):
                firsts.setdefault(relay.host, relay)
        return neighbour or next(reversed(firsts.values()), None)

"""Tries the relays among a space's readers, as a follower on this host would reach them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from spaces.monitoring.readers import RELAY_FIX, ReaderStatus
from spaces_core.manifest import Relay
from spaces_core.net.network import is_loopback
from spaces_core.net.obstacles import Finding
from spaces_core.threads.workers import map_aside

if TYPE_CHECKING:
    from spaces_client.client import Client

_THREADS = 32
_LOOPBACK_FIX = "Set its SPACES_HOST to an address of its host that other hosts can reach."
_UNSHARED = Finding(
    True,
    "but no relay has followed another, so the ranks send each one its bytes",
    "Relays share only the same pulls, of the same slices and versions. Check that they make them.",
)


def examine_relays(readers: Mapping[str, ReaderStatus], client: Client) -> dict[str, Finding]:
    relays = {name: one.relay for name, one in readers.items() if one.relay is not None}
    hosts = {relay.host for relay in relays.values()}
    routes = [{*readers[name].routes} for name in relays]
    on_network = sum(bool(used & {"stream", "grpc"}) for used in routes)
    is_unshared = on_network > 1 and not any("relay" in used for used in routes)

    def examine(relay: Relay) -> Finding:
        is_local_only = is_loopback(relay.address)
        if is_local_only and relay.host != client.directory.host:
            return Finding(False, "it listens on the loopback of another host", _LOOPBACK_FIX)
        problem = client.router.try_relay(relay, client.begin())
        if problem is not None:
            return Finding(False, problem, RELAY_FIX)
        if is_local_only and len(hosts) > 1:
            return Finding(True, "but only to readers on its own host", _LOOPBACK_FIX)
        return _UNSHARED if is_unshared else Finding(True)

    return dict(zip(relays, map_aside(examine, list(relays.values()), _THREADS)))

"""Probes the routes to each holder, and picks the fastest one that is open."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import NO_RECORDS
from spaces_client.routes.base import ReadAttempt, Route
from spaces_client.routes.board import BoardReader
from spaces_client.routes.deltas import DeltaRoute
from spaces_client.routes.destinations import Destinations
from spaces_client.routes.direct import DirectRoute, open_direct_route
from spaces_client.routes.local import OwnRoute
from spaces_client.routes.mapped.route import MappedRoute
from spaces_client.routes.network.grpc import GrpcRoute
from spaces_client.routes.network.route import NetworkRoute
from spaces_client.routes.network.stream import StreamRoute
from spaces_client.routes.nixl import NixlRoute
from spaces_client.routes.relay.node import RelayNode
from spaces_client.routes.relay.route import RelayRoute, port_of
from spaces_core.errors import SpacesError
from spaces_core.geometry.arrays import NO_INTS
from spaces_core.manifest import Geometry, Relay
from spaces_core.net.obstacles import Finding, Obstacle
from spaces_core.threads.operation import Operation

# The ways to another process, fastest first. `routes=` accepts the names in settings.ALL_ROUTES.
_TRANSPORTS = MappedRoute, DirectRoute, NixlRoute, StreamRoute, GrpcRoute
_OWN_TRANSPORTS = DirectRoute, OwnRoute
_LEFT_OUT = Obstacle("the reader's routes= or SPACES_ROUTES leaves it out", "Allow it there.")
_RUN_DOCTOR = "Run `spaces doctor` where the reader runs."


class _Probes(NamedTuple):
    """What is known of the routes to one peer."""

    # What the probe of each allowed transport gave.
    results: dict[str, Route | Obstacle]
    # The open ones as reads use them, with each network route wrapped for deltas or relays.
    routes: list[Route]


class Router:
    """Probes a peer's routes when they are first needed. The lock guards the table of probes."""

    def __init__(
        self, directory: Directory, allowed: Collection[str], relay: RelayNode | None
    ) -> None:
        self._directory, self._relay = directory, relay
        self._transports = [kind for kind in _TRANSPORTS if kind.name in allowed]
        # Whether this reader passes its transfers on to readers that have planned the same ones.
        self.shares_transfers = relay is not None
        self._lock = threading.Lock()
        self._probes: dict[Peer, _Probes] = {}

    def routes(self, peer: Peer) -> list[Route]:
        """The routes to a peer whose manifest is known, fastest first."""
        return self._probes_of(peer).routes

    def choose(self, peer: Peer, geometry: Geometry, into_device: bool = True) -> Route | None:
        """The fastest route that carries such a piece. If they all rest, the slowest."""
        usable = [route for route in self.routes(peer) if route.carries(geometry, into_device)]
        rested = (route for route in usable if route.rests_until <= time.monotonic())
        return next(rested, usable[-1] if usable else None)

    def board(self, peer: Peer) -> BoardReader | None:
        """The peer's board, if its manifest is known and the direct route to it is open."""
        if peer.access.pid:
            self._probes_of(peer)
        direct = open_direct_route(peer)
        return None if direct is None else direct.board

    def why_closed(self, peer: Peer) -> str:
        """Say why `choose` has found no route."""
        reasons = []
        for name, result in self._probes_of(peer).results.items():
            if isinstance(result, Route):
                result = result.closed or Obstacle(result.restriction, "")
            reasons.append(f"{name}: {result.reason}")
        return f"none of the routes that routes= allows is open ({'; '.join(reasons) or 'none'})"

    def why_not_faster(self, route: Route) -> Obstacle | None:
        """Say why reads take this route, if the next faster one should be open to its peer."""
        probes, is_near = (
            self._probes.get(route.peer),
            route.peer.member.host == self._directory.host,
        )
        if probes is None or not (route.name == "grpc" or (route.name == "stream" and is_near)):
            return None
        name = "stream" if route.name == "grpc" else "direct"
        found = probes.results.get(name, _LEFT_OUT)
        if isinstance(found, Route):
            has_rested = any(one.rests_until for one in probes.routes if one.name == name)
            failing = Obstacle("its requests have failed", found.fix)
            is_restricted = found.restriction and not has_rested
            found = found.closed or (
                Obstacle(found.restriction, _RUN_DOCTOR) if is_restricted else failing
            )
        return Obstacle(f"it is on {route.name} and not on {name}: {found.reason}", found.fix)

    def examine(self, peer: Peer, begin: Callable[[], Operation]) -> dict[str, Finding]:
        """Try each allowed route with a real request, which gets its own time from `begin`."""
        results = self._probes_of(peer).results
        return {name: _examine(result, begin()) for name, result in results.items()}

    def try_relay(self, relay: Relay, op: Operation) -> str | None:
        """Greet a relay as a follower does. Gives the reason if that fails."""
        try:
            port = port_of(relay, self._directory.peers[0].channel.credentials)
            port.knock(ReadAttempt(op, Destinations(), NO_INTS, NO_RECORDS))
        except (OSError, UnicodeError, SpacesError) as error:
            return getattr(error, "strerror", None) or str(error)
        return None

    def close(self) -> None:
        with self._lock:
            self._drop(list(self._probes))

    def _probes_of(self, peer: Peer) -> _Probes:
        probes = self._probes.get(peer)
        if probes is not None:
            return probes
        with self._lock:
            if peer not in self._probes:
                self._forget_old_job()
                kinds = self._transports if peer.own is None else _OWN_TRANSPORTS
                results = {kind.name: kind.probe(peer, self._directory) for kind in kinds}
                routes = [self._wrap(one) for one in results.values() if isinstance(one, Route)]
                self._probes[peer] = _Probes(results, routes)
            return self._probes[peer]

    def _wrap(self, route: Route) -> Route:
        if not isinstance(route, NetworkRoute):
            return route
        return DeltaRoute(route) if self._relay is None else RelayRoute(route, self._relay)

    def _forget_old_job(self) -> None:
        """A new job replaces all peers at once, so one look at the oldest peer tells."""
        oldest, current = next(iter(self._probes), None), self._directory.peers
        if oldest is not None and oldest not in current[oldest.rank : oldest.rank + 1]:
            self._drop(list(self._probes.keys() - set(current)))

    def _drop(self, peers: list[Peer]) -> None:
        for peer in peers:
            for result in self._probes.pop(peer).results.values():
                if isinstance(result, Route):
                    result.close()


def _examine(route: Route | Obstacle, op: Operation) -> Finding:
    if isinstance(route, Obstacle):
        return Finding(False, *route)
    try:
        obstacles = route.examine(op)
    except SpacesError as error:
        return Finding(False, *(route.closed or (str(error), route.fix)))
    if not obstacles:
        return Finding(True)
    reasons = "; ".join(obstacle.reason for obstacle in obstacles)
    return Finding(True, f"but not for all memory: {reasons}", obstacles[0].fix)

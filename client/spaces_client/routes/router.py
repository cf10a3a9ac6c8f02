"""Picks the fastest open route to each holder."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from functools import partial

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.routes.base import Route
from spaces_client.routes.board import BoardReader
from spaces_client.routes.direct import DirectRoute
from spaces_client.routes.local import OwnRoute
from spaces_client.routes.mapped.route import MappedRoute
from spaces_client.routes.network.grpc import GrpcRoute
from spaces_client.routes.network.stream import StreamRoute
from spaces_client.routes.nixl.route import NixlRoute
from spaces_client.routes.relay.buffer import RelayBuffers
from spaces_core.manifest import Geometry
from spaces_core.settings import ALL_ROUTES

# Why a route that is open does not take a piece.
_CARRIES = {
    "mapped": (
        "it carries only host snapshots, and exported GPU memory that is read straight into a GPU, "
        "so allow another route"
    ),
    "direct": "it carries only host memory, so allow another route",
}


class Router:
    """Probes a peer's routes when they are first needed. The lock guards the table of them."""

    def __init__(
        self, directory: Directory, allowed: Collection[str], offers: RelayBuffers | None
    ) -> None:
        self._directory, self._allowed, self.offers = directory, allowed, offers
        self._lock = threading.Lock()
        self._routes: dict[Peer, list[Route]] = {}

    def routes(self, peer: Peer) -> list[Route]:
        """The allowed routes, fastest first, to a peer whose manifest is known."""
        if (routes := self._routes.get(peer)) is not None:
            return routes
        with self._lock:
            if peer not in self._routes:
                if self._routes and (first := next(iter(self._routes))) is not peer:
                    self._forget_old_job(first)
                self._routes[peer] = self._probe(peer)
            return self._routes[peer]

    def choose(self, peer: Peer, geometry: Geometry, into_device: bool = True) -> Route | None:
        usable = [route for route in self.routes(peer) if route.carries(geometry, into_device)]
        rested = (route for route in usable if route.rests_until <= time.monotonic())
        return next(rested, usable[-1] if usable else None)

    def board(self, peer: Peer) -> BoardReader | None:
        """If the peer's manifest is known, and the direct route to it is open."""
        for route in self.routes(peer) if peer.access.pid else ():
            if isinstance(route, DirectRoute) and route.closed is None:
                return route.board
        return None

    def why_closed(self, peer: Peer) -> str:
        reasons = (
            f"{route.name}: {route.closed or _CARRIES.get(route.name)}"
            for route in self.routes(peer)
        )
        return f"none of the routes that routes= allows is open ({'; '.join(reasons) or 'none'})"

    def close(self) -> None:
        with self._lock:
            self._drop(list(self._routes))

    def _probe(self, peer: Peer) -> list[Route]:
        if peer.own is not None:
            return [DirectRoute(peer, self._directory), OwnRoute(peer, peer.own)]
        direct = DirectRoute(peer, self._directory) if "direct" in self._allowed else None
        make: dict[str, Callable[[Peer], Route | None]] = {
            "local": lambda _: None,
            "mapped": partial(MappedRoute, directory=self._directory, direct=direct),
            "direct": lambda _: direct,
            "nixl": partial(NixlRoute, directory=self._directory),
            "stream": partial(StreamRoute, directory=self._directory, offers=self.offers),
            "grpc": partial(GrpcRoute, directory=self._directory, offers=self.offers),
        }
        return list(
            filter(None, (make[name](peer) for name in ALL_ROUTES if name in self._allowed))
        )

    def _forget_old_job(self, sample: Peer) -> None:
        current = self._directory.peers
        if current[sample.rank : sample.rank + 1] != [sample]:
            self._drop(list(self._routes.keys() - set(current)))

    def _drop(self, peers: list[Peer]) -> None:
        for peer in peers:
            for route in self._routes.pop(peer):
                route.close()

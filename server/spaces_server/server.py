"""Opens and closes one rank's ports."""

from __future__ import annotations

import socket
from collections.abc import Collection

from spaces_core import limits
from spaces_core.arguments import integer
from spaces_core.errors import SettingError, SpacesError
from spaces_core.manifest import Roster, RouteInfo
from spaces_core.system import network
from spaces_server.services import grpc_server, loop
from spaces_server.services.auth import Authenticator
from spaces_server.services.grpc_service import LocalitySource, SpaceService
from spaces_server.services.stream_service import StreamService
from spaces_server.store.store import RankStore

_START_SECONDS = 30.0
_GRACE_SECONDS = 0.05


def _listen(host: str) -> socket.socket:
    family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(
        address, family=family, backlog=limits.MAX_CONNECTIONS, dualstack_ipv6=host == "::"
    )


class Server:
    """Serves a store over gRPC, and over those of `routes` that are faster."""

    def __init__(
        self,
        store: RankStore,
        host: str,
        port: int,
        token: str,
        tls: network.TLS | None,
        routes: Collection[str],
    ) -> None:
        if not 0 <= integer(port, "port") < 65536:
            raise SettingError(f"The port is {port}. Pass 1 to 65535, or 0 for any free one.")
        network.prepare_grpc()
        auth = Authenticator(store.rank, store.seqlock.incarnation, token)
        access = store.memory_access() if "direct" in routes else RouteInfo()
        address = network.join_address(host, port)
        self._stream: StreamService | None = None

        async def start() -> None:
            self._service = SpaceService(store, access)
            self._grpc, self.port = await grpc_server.start(self._service, auth, address, tls)

        try:
            if "stream" in routes and tls is None:
                self._stream = StreamService(store, auth, _listen(host))
                access = access._replace(stream_port=self._stream.port)
            loop.run(start(), _START_SECONDS)
        except BaseException as error:
            if self._stream is not None:
                self._stream.close()
            if isinstance(error, (OSError, RuntimeError)):
                raise SpacesError(
                    f"Rank {store.rank} cannot listen on {address}: {error}. Check that the "
                    "host is this machine's, the port is free and any TLS files are valid."
                ) from error
            raise

    def join(self, roster: Roster, localities: LocalitySource) -> None:
        """Start answering the calls that concern the whole space."""
        self._service.joined = roster, localities
        self._service.wake()

    def announce_closing(self) -> None:
        self._service.closing = True
        self._service.wake()

    def has_heard_leave(self, rank: int) -> bool:
        return rank in self._service.leavers

    def stop(self) -> None:
        self.announce_closing()
        if self._stream is not None:
            self._stream.close()
        loop.run(self._grpc.stop(_GRACE_SECONDS), _START_SECONDS)

    def abandon(self) -> None:
        """Call in a forked child."""
        if self._stream is not None:
            self._stream.abandon()

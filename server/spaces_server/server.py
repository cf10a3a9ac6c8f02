"""Opens and closes one rank's ports."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection

import grpc

from spaces_core.errors import SpacesError
from spaces_core.host import libc
from spaces_core.manifest import Roster, RouteInfo
from spaces_core.net import network
from spaces_core.net.credentials import Credentials
from spaces_server.services.auth import Authenticator
from spaces_server.services.grpc import loop
from spaces_server.services.grpc import server as grpc_server
from spaces_server.services.grpc.followers import Followers
from spaces_server.services.grpc.service import LocalitySource, SpaceService
from spaces_server.services.mapped import MappedService
from spaces_server.services.nixl import NixlService
from spaces_server.services.stream.listener import StreamListener
from spaces_server.services.stream.service import StreamService
from spaces_server.store.store import RankStore

_log = logging.getLogger("spaces.server")

_GRACE_SECONDS = 0.05


class Server:
    """Serves a store over gRPC, and over the routes that are faster.

    The ports open on the server loop, where no Ctrl-C lands. The lock makes `stop` wait for that.
    """

    def __init__(self, store: RankStore) -> None:
        self.store = store
        self._lock = asyncio.Lock()
        self._stream: StreamListener | None = None
        self._mapped: MappedService | None = None
        self._nixl: NixlService | None = None
        self._grpc: grpc.aio.Server | None = None

    def start(
        self,
        host: str,
        port: int,
        credentials: Credentials,
        routes: Collection[str],
        stream_port: int = 0,
    ) -> None:
        """Open the ports of the given routes. Call `stop` even if this raises."""
        self.host = host
        store, address = self.store, network.join_address(host, port)
        auth = Authenticator(f"Rank {store.rank}", store.seqlock.incarnation, lambda: credentials)
        if credentials.tls:
            # Deriving the certificates is slow, and would hold up the loop that all spaces share.
            credentials.pems()
        direct = store.memory_access() if "direct" in routes else RouteInfo()
        if "nixl" in routes:
            self._nixl = NixlService(store)

        async def open_ports() -> None:
            access = direct._replace(nixl="nixl" in routes)
            async with self._lock:
                if "stream" in routes:
                    answer, listen = StreamService(store).answer, (host, stream_port)
                    self._stream = StreamListener(listen, auth, answer, store.state)
                    access = access._replace(stream_port=self._stream.port)
                if "mapped" in routes:
                    access = self._open_mapped(access)
                self._service = SpaceService(store, access, self._nixl)
                self._grpc, self.port = await grpc_server.start(self._service, auth, address)

        try:
            loop.run(open_ports)
        except (OSError, RuntimeError) as error:
            ports = f"{address} and stream port {stream_port}" if stream_port else address
            raise SpacesError(
                f"Rank {store.rank} cannot listen on {ports}: {str(error).rstrip('.')}. "
                "Check that the host is this machine's, the port is free and any TLS key is RSA or "
                "ECDSA."
            ) from error

    def _open_mapped(self, access: RouteInfo) -> RouteInfo:
        try:
            self._mapped = service = MappedService(self.store)
        except OSError as error:
            _log.debug("Rank %d does not offer the mapped route: %s", self.store.rank, error)
            return access
        self.store.table.exporting = True
        return access._replace(export_socket=service.name, export_key=service.key)

    def join(self, roster: Roster, localities: LocalitySource) -> None:
        """Start answering the calls that concern the whole space."""
        self._service.joined = roster, localities
        self._service.wake()

    @property
    def followers(self) -> Followers:
        return self._service.followers

    def announce_closing(self) -> None:
        """Answer the ranks that are waiting for this one to close, now and from now on."""
        self._service.closing = True
        self._service.wake()

    def has_heard_leave(self, rank: int) -> bool:
        """Whether that rank has said that it is closing."""
        return rank in self._service.leavers

    def stop(self) -> None:
        """Close the ports. Repeating this does no harm."""

        async def close_ports() -> None:
            async with self._lock:
                if self._grpc is not None:
                    self.announce_closing()
                    await self._grpc.stop(_GRACE_SECONDS)
                if self._mapped is not None:
                    self._mapped.close()
                    self._mapped = None
                if self._nixl is not None:
                    self._nixl.close()

        loop.run(close_ports)
        if self._stream is not None:
            self._stream.close()

    def abandon(self) -> None:
        """Let go of the ports in a forked child, without disturbing the parent's use of them."""
        self.store.seqlock.unshare()
        for service in (self._stream, self._mapped):
            if service is not None:
                service.abandon()
        # gRPC's sockets would keep a job that comes back from having its port.
        libc.disown_port(self.port)

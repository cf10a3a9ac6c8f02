"""Puts the Space service on a gRPC port, behind the authenticator, with health and reflection."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from spaces_core import errors, limits
from spaces_core.net import network
from spaces_protos import spaces_pb2 as pb
from spaces_protos.field_count import check_request_fields
from spaces_server.services import capacity
from spaces_server.services.auth import Authenticator
from spaces_server.services.grpc.service import Context, SpaceService, refuse

_SPACE = pb.DESCRIPTOR.services_by_name["Space"]
SERVICE = _SPACE.full_name

_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
    # A connection that says nothing would otherwise keep its place for two minutes.
    ("grpc.server_handshake_timeout_ms", 10_000),
    # Each Read that a reader leaves unread holds a message or two. Further calls wait their turn.
    ("grpc.max_concurrent_streams", 256),
    # Readers ping to notice a frozen rank, also during a long quiet wait.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 60_000),
)
# If the rank has room for few connections, it closes one that is idle for this long. The reader
# reconnects with its next call.
_IDLE_MS = 5_000


def _handler(service: SpaceService, rpc: Any) -> grpc.RpcMethodHandler[Any, Any]:
    """Serve an RPC of spaces.proto with the method that has its name in snake case."""
    method = getattr(service, re.sub(r"\B([A-Z])", r"_\1", rpc.name).lower())
    kind = getattr(pb, rpc.input_type.name)

    def parse(data: bytes) -> Any:
        check_request_fields(data)
        try:
            return kind.FromString(data)
        except DecodeError:
            raise errors.ProtocolError(f"The request is not a valid {kind.__name__}.") from None

    async def unary(data: bytes, context: Context) -> Any:
        try:
            return (await method(parse(data), context)).SerializeToString()
        except errors.SpacesError as error:
            await refuse(context, error)

    async def streaming(data: bytes, context: Context) -> AsyncIterator[bytes]:
        try:
            async with aclosing(method(parse(data), context)) as replies:
                async for reply in replies:
                    yield reply
        except errors.SpacesError as error:
            await refuse(context, error)

    if rpc.name == "Read":
        return grpc.unary_stream_rpc_method_handler(streaming)
    return grpc.unary_unary_rpc_method_handler(unary)


class _Admission(grpc.aio.ServerInterceptor):
    """Every call but the health check passes the authenticator before its request is read."""

    def __init__(self, auth: Authenticator) -> None:
        self._auth = auth

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            metadata = dict(handler_call_details.invocation_metadata or ())
            scheme, _, token = str(metadata.get(network.AUTHORIZATION_KEY, "")).partition(" ")
            try:
                self._auth.admit(
                    token if scheme.lower() == "bearer" else None,
                    metadata.get(network.PROTOCOL_KEY),
                    metadata.get(network.INCARNATION_KEY),
                )
            except errors.SpacesError as error:
                return _refusal(error)
        return await continuation(handler_call_details)


def _refusal(error: errors.SpacesError) -> grpc.RpcMethodHandler[Any, Any]:
    async def handle(requests: object, context: Context) -> None:
        await refuse(context, error)

    return grpc.stream_stream_rpc_method_handler(handle)


async def start(
    service: SpaceService, auth: Authenticator, address: str
) -> tuple[grpc.aio.Server, int]:
    """Listen on `address`. Gives the server and its port."""
    places = capacity.grpc_connections()
    options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", places)]
    if places < limits.MAX_CONNECTIONS:
        options.append(("grpc.max_connection_idle_ms", _IDLE_MS))
    handlers = {rpc.name: _handler(service, rpc) for rpc in _SPACE.methods}
    server = grpc.aio.server(interceptors=[_Admission(auth)], options=options)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    credentials = auth.credentials()
    if credentials.tls:
        ca, key, cert = credentials.pems()
        assert key is not None and cert is not None
        mutual = credentials.is_mutual
        secrets = grpc.ssl_server_credentials([(key, cert)], ca if mutual else None, mutual)
        port = server.add_secure_port(address, secrets)
    else:
        port = server.add_insecure_port(address)
    await server.start()
    return server, port

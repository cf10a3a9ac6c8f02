"""Puts the Space service on a gRPC port, behind the authenticator, with health and reflection."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from spaces_core import errors, limits
from spaces_core.net import network
from spaces_protos import spaces_pb2 as pb
from spaces_server.services import capacity
from spaces_server.services.auth import Authenticator
from spaces_server.services.grpc.service import SpaceService

SERVICE = pb.DESCRIPTOR.services_by_name["Space"].full_name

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
# Where places are few, an idle reader gives up its own. It reconnects with its next call.
_IDLE_MS = 5_000
_CODES = (
    (errors.AuthenticationError, grpc.StatusCode.UNAUTHENTICATED),
    (errors.TensorNotFoundError, grpc.StatusCode.NOT_FOUND),
    (errors.LimitError, grpc.StatusCode.RESOURCE_EXHAUSTED),
    ((errors.RacedError, errors.PieceGoneError), grpc.StatusCode.ABORTED),
    ((errors.PeerUnavailableError, errors.ClosedError), grpc.StatusCode.UNAVAILABLE),
    ((errors.LayoutError, errors.ProtocolError), grpc.StatusCode.INVALID_ARGUMENT),
    (errors.SpacesError, grpc.StatusCode.FAILED_PRECONDITION),
)
# The text travels percent-encoded in metadata, which clients reject above 8 KB.
_MAX_ERROR_BYTES = 2000

_Context = grpc.aio.ServicerContext[Any, Any]


async def _refuse(context: _Context, error: errors.SpacesError) -> NoReturn:
    code = next(code for kinds, code in _CODES if isinstance(error, kinds))
    text = str(error).encode()
    if len(text) > _MAX_ERROR_BYTES:
        text = text[: _MAX_ERROR_BYTES // 2] + b" ... " + text[-_MAX_ERROR_BYTES // 2 :]
    metadata = ((network.ERROR_KEY, type(error).__name__),)
    await context.abort(code, text.decode(errors="ignore"), metadata)


def _parse(kind: type[Message], data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise errors.ProtocolError(f"The request is not a valid {kind.__name__}.") from None


def _unary(
    method: Callable[[Any, float | None], Awaitable[Message]], kind: type[Message]
) -> grpc.RpcMethodHandler[Any, Any]:
    async def handle(data: bytes, context: _Context) -> bytes:
        try:
            reply = await method(_parse(kind, data), context.time_remaining())
        except errors.SpacesError as error:
            await _refuse(context, error)
        return reply.SerializeToString()

    return grpc.unary_unary_rpc_method_handler(handle)


def _handlers(service: SpaceService) -> grpc.GenericRpcHandler:
    async def read(data: bytes, context: _Context) -> AsyncIterator[bytes]:
        task = asyncio.current_task()

        async def end() -> None:
            """The handler may be waiting for its reader. Cancelling it alone tells that nothing."""
            assert task is not None
            task.cancel()
            with suppress(Exception):
                await _refuse(context, errors.PieceGoneError("The snapshot was dropped."))

        try:
            async with aclosing(service.read(_parse(pb.ReadRequest, data), end)) as replies:
                async for reply in replies:
                    if isinstance(reply, int):
                        await context.send_initial_metadata(((network.VERSION_KEY, str(reply)),))
                    else:
                        yield reply
        except errors.SpacesError as error:
            await _refuse(context, error)

    return grpc.method_handlers_generic_handler(
        SERVICE,
        {
            "Describe": _unary(service.describe, pb.DescribeRequest),
            "GetManifest": _unary(service.get_manifest, pb.ManifestRequest),
            "GetLocality": _unary(service.get_locality, pb.LocalityRequest),
            "Read": grpc.unary_stream_rpc_method_handler(read),
            "Pin": _unary(service.pin, pb.PinRequest),
            "Unpin": _unary(service.unpin, pb.UnpinRequest),
            "WatchPin": _unary(service.watch_pin, pb.UnpinRequest),
            "GetMetrics": _unary(service.get_metrics, pb.MetricsRequest),
            "FindRelay": _unary(service.find_relay, pb.RelayRequest),
            "LeaseMemory": _unary(service.lease_memory, pb.LeaseRequest),
            "Leave": _unary(service.leave, pb.LeaveRequest),
        },
    )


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
    async def refuse(requests: object, context: _Context) -> None:
        await _refuse(context, error)

    return grpc.stream_stream_rpc_method_handler(refuse)


async def start(
    service: SpaceService, auth: Authenticator, address: str, tls: network.TLS | None
) -> tuple[grpc.aio.Server, int]:
    """Listen on `address`. Gives the server and its port."""
    places = capacity.grpc_connections()
    options = [*_OPTIONS, ("grpc.max_allowed_incoming_connections", places)]
    if places < limits.MAX_CONNECTIONS:
        options.append(("grpc.max_connection_idle_ms", _IDLE_MS))
    server = grpc.aio.server(
        handlers=[_handlers(service)], interceptors=[_Admission(auth)], options=options
    )
    checks = health.aio.HealthServicer()
    await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    if tls is None:
        port = server.add_insecure_port(address)
    else:
        key, cert = network.read_pem(tls.key), network.read_pem(tls.cert)
        if key is None or cert is None:
            raise ValueError("A rank's TLS needs cert and key.")
        client_ca = network.read_pem(tls.ca) if tls.mutual else None
        port = server.add_secure_port(
            address, grpc.ssl_server_credentials([(key, cert)], client_ca, tls.mutual)
        )
    await server.start()
    return server, port

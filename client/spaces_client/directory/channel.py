"""The gRPC channel to one rank."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from spaces_core import errors, limits
from spaces_core.faults import fault_point
from spaces_core.net import network
from spaces_core.net.credentials import Credentials
from spaces_core.threads.interrupts import start_thread_soon
from spaces_protos import spaces_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Space"]
_STALL_MS = int(limits.STALL_SECONDS * 1000)
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", limits.MAX_REPLY_BYTES),
    # Left to tune itself, the window grows until about 100 MiB wait in the reader's memory.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 3 << 20),
    ("grpc.http2.max_frame_size", 2 << 20),
    # A shared subchannel would pass a dead space's backoff on to the next one at that address.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Despite its name, this is how long a connection may take to come up.
    ("grpc.min_reconnect_backoff_ms", _STALL_MS),
    # gRPC's own threads answer pings, so they tell a frozen rank from one that holds the GIL.
    ("grpc.keepalive_time_ms", _STALL_MS // 3),
    ("grpc.keepalive_timeout_ms", _STALL_MS * 2 // 3),
    ("grpc.http2.ping_timeout_ms", _STALL_MS * 2 // 3),
    ("grpc.http2.max_pings_without_data", 0),
)


class RankChannel:
    """Makes calls to one rank, and connects on first use. The lock guards the channel."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        incarnation: int | None,
        encrypted: bool = False,
    ) -> None:
        """`encrypted` is what the roster says about the rank's port."""
        self.address = address
        # This process's own settings, and what follows from them for this rank's ports.
        self.credentials = credentials
        self.port_credentials = credentials.for_port(address, encrypted)
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._closed = False
        self._identity = [(network.PROTOCOL_KEY, str(limits.PROTOCOL))]
        if incarnation is not None:
            self._identity.append((network.INCARNATION_KEY, str(incarnation)))

    def call(self, method: str, request: Any, timeout: float) -> Any:
        """Make a call, and give its reply or raise a SpacesError."""
        reply = getattr(pb, _SERVICE.methods_by_name[method].output_type.name)
        try:
            channel, metadata = self._open()
            start: Any = channel.unary_unary(f"/{_SERVICE.full_name}/{method}")
            data = start(request.SerializeToString(), timeout=timeout, metadata=metadata)
            return reply.FromString(data)
        except (grpc.RpcError, DecodeError, ValueError) as error:
            raise translate(error) from None

    def call_briefly(self, method: str, request: Any, timeout: float) -> Any:
        """Like `call`, but it closes its connection, since a rank accepts a limited number."""
        brief = copy.copy(self)
        brief._lock, brief._channel = threading.Lock(), None  # noqa: SLF001
        with closing(brief):
            return brief.call(method, request, timeout)

    def send(self, method: str, request: Any, timeout: float, done: Callable[[Any], None]) -> None:
        """Start a call. `done` gets the reply or a SpacesError, on any thread.

        A Ctrl-C inside gRPC's Python code can stop the channel for good. So the call blocks a
        thread of its own, which takes the place of the thread that gRPC would start.
        """

        def run() -> None:
            try:
                outcome = self.call(method, request, timeout)
            except errors.SpacesError as error:
                outcome = error
            done(outcome)

        fault_point("channel.call", method)
        start_thread_soon(run, "spaces-call", lambda error: done(translate(error)))

    def read(self, request: bytes, timeout: float | None) -> Any:
        """Start a Read. The call yields serialised replies, and can be cancelled."""
        try:
            channel, metadata = self._open()
            method: Any = channel.unary_stream(f"/{_SERVICE.full_name}/Read")
            return method(request, timeout=timeout, metadata=metadata)
        except (grpc.RpcError, ValueError) as error:
            raise translate(error) from None

    def close(self) -> None:
        with self._lock:
            self._closed, channel, self._channel = True, self._channel, None
        if channel is not None:
            channel.close()

    def _open(self) -> tuple[grpc.Channel, tuple[tuple[str, str], ...]]:
        """Give the channel, and the metadata that may travel over it."""
        with self._lock:
            if self._closed:
                raise ValueError("the connection was closed")
            credentials, metadata = self.port_credentials, tuple(self._identity)
            if self._channel is None:
                self._channel = _connect(self.address, credentials)
            if credentials.sends_token:
                metadata += ((network.AUTHORIZATION_KEY, f"Bearer {credentials.token}"),)
            return self._channel, metadata


def _connect(address: str, credentials: Credentials) -> grpc.Channel:
    network.prepare_grpc()
    # The scheme keeps a host named like one of gRPC's own, such as "unix", a host.
    target, options = f"dns:///{address}", list[tuple[str, object]](_OPTIONS)
    if not credentials.tls:
        return grpc.insecure_channel(target, options)
    if credentials.certified_name is not None:
        options.append(("grpc.ssl_target_name_override", credentials.certified_name))
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(*credentials.pems()), options)


def translate(error: Exception) -> errors.SpacesError:
    """The error for a failed call. A PeerUnavailableError says only the cause, not the rank."""
    if not isinstance(error, grpc.Call):
        return errors.PeerUnavailableError(str(error) or "the call was cancelled")
    details = error.details() or ""
    for key, value in error.trailing_metadata() or ():
        if key == network.ERROR_KEY:
            return errors.error_named(str(value), details)
    if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return errors.LimitError(f"gRPC refused a message: {details}")
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return errors.WrongPeerError("a gRPC server that is not a tensor space has its address")
    if "connection refused" in details.lower():
        return errors.WrongPeerError("nothing listens on its port")
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return errors.PeerUnavailableError("it did not answer in time")
    return errors.PeerUnavailableError(details)

"""Connections that speak the stream protocol, to a rank or to a relay."""

from __future__ import annotations

import socket
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial

import msgpack

from spaces_client.directory.channel import Credentials
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.network.scatter import Receiver
from spaces_core import errors, limits
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.net import network
from spaces_core.net.sockets import Socket, TlsSocket
from spaces_core.seqlock import State
from spaces_protos import stream_frames

# How soon a blocked call notices a cancellation.
_TICK_SECONDS = 0.05
_IDLE_CONNECTIONS = 8


class Frame:
    def __init__(self, body: object) -> None:
        self.data = stream_frames.frame(msgpack.packb(body))
        self.vectors = libc.vectors_of(self.data)


class _Connection:
    """Used by one thread at a time."""

    def __init__(self, sock: Socket) -> None:
        self._sock = sock
        self._status = bytearray(stream_frames.STATUS.size)
        self._status_vectors = libc.vectors_of(self._status)

    def ask(self, request: Frame, attempt: ReadAttempt) -> State | errors.SpacesError:
        self._transfer(self._sock.send, request.vectors, attempt, False)
        return self.status(attempt, likely_there=False)

    def ask_if_open(
        self, request: Frame, attempt: ReadAttempt
    ) -> State | errors.SpacesError | None:
        """None if the owner has hung up, as it does on idle readers when it is short of room."""
        try:
            return self.ask(request, attempt)
        except (ConnectionResetError, BrokenPipeError):
            self.close()
            return None

    def fill(self, attempt: ReadAttempt, moved: Callable[[int], object], vectors: Vectors) -> None:
        if time.monotonic() > attempt.op.deadline + attempt.op.stall_timeout:
            raise TimeoutError("the transfer did not finish in time")
        self._transfer(self._sock.receive, vectors, attempt, True, moved)

    def status(self, attempt: ReadAttempt, likely_there: bool = True) -> State | errors.SpacesError:
        self._transfer(self._sock.receive, self._status_vectors, attempt, likely_there)
        magic, size, *state = stream_frames.STATUS.unpack(self._status)
        if magic != stream_frames.MAGIC or size > stream_frames.MAX_ERROR_BYTES:
            raise ConnectionError("something else answers on its stream port")
        if not size:
            return State(*state)
        text = bytearray(size)
        self._transfer(self._sock.receive, libc.vectors_of(text), attempt, True)
        kind, _, message = text.decode(errors="ignore").partition(":")
        return errors.error_named(kind, message)

    def close(self) -> None:
        self._sock.cut()
        self._sock.close()

    def _transfer(
        self,
        call: Callable[[Vectors, bool], int],
        vectors: Vectors,
        attempt: ReadAttempt,
        hint: bool,
        moved: Callable[[int], object] = int,
    ) -> None:
        heard = time.monotonic()
        while True:
            attempt.check()
            moved(done := call(vectors, hint))
            if done == vectors.nbytes:
                return
            now = time.monotonic()
            if done:
                vectors, heard = vectors.after(done), now
            if now > attempt.op.deadline:
                raise TimeoutError("the transfer did not finish in time")
            if now - heard > attempt.op.stall_timeout:
                raise TimeoutError(f"it was silent for {attempt.op.stall_timeout:.2g} s")


class StreamConnections:
    """To one port. The lock guards the idle ones."""

    def __init__(
        self, address: tuple[str, int], credentials: Credentials, incarnation: int
    ) -> None:
        self._address, self._credentials, self._incarnation = address, credentials, incarnation
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []
        self._closed = False
        # Why no connection can be made, however often that is tried.
        self.refusal: str | None = None

    def exchange(self, request: Frame, receiver: Receiver, attempt: ReadAttempt) -> State:
        connection = None
        try:
            try:
                outcome = None
                while outcome is None and (connection := self._take_idle()) is not None:
                    outcome = connection.ask_if_open(request, attempt)
                if connection is None or outcome is None:
                    connection = self._dial(attempt)
                    self._greet(connection, attempt)
                    outcome = connection.ask(request, attempt)
                if isinstance(outcome, State):
                    if receiver.live:
                        attempt.saw(outcome.version)
                    receiver.receive(partial(connection.fill, attempt, receiver.moved))
                    outcome = connection.status(attempt)
            except BaseException:
                if connection is not None:
                    connection.close()
                raise
        except OSError as error:
            self._drop_idle()
            if isinstance(error, errors.SpacesError):
                raise
            if isinstance(error, ssl.SSLCertVerificationError):
                self.refusal = f"its certificate was refused ({error.verify_message})"
            elif isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):
                self.refusal = f"it refused this side's certificate ({error.reason})"
            raise errors.PeerUnavailableError(error.strerror or str(error)) from None
        self._give_back(connection)
        if isinstance(outcome, State):
            return outcome
        try:
            raise outcome
        finally:
            del outcome

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def _take_idle(self) -> _Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _dial(self, attempt: ReadAttempt) -> _Connection:
        seconds = max(min(attempt.op.stall_timeout, attempt.op.remaining()), _TICK_SECONDS)
        tls = self._credentials.tls
        context = None if tls is None else network.context_of(tls, server=False)
        plain = socket.create_connection(self._address, seconds)
        if context is None:
            sock = Socket(plain, _TICK_SECONDS)
        else:
            sock = TlsSocket(plain, _TICK_SECONDS, context, self._address[0])
        try:
            sock.start(seconds)
        except BaseException:
            sock.close()
            raise
        return _Connection(sock)

    def _greet(self, connection: _Connection, attempt: ReadAttempt) -> None:
        hello = {
            "protocol": limits.PROTOCOL,
            "token": self._credentials.token,
            "incarnation": self._incarnation,
            "reader": network.process_name(),
        }
        if not isinstance(outcome := connection.ask(Frame(hello), attempt), State):
            # gRPC decides what the refusal means for the rank. Here it ends only this route.
            raise ConnectionError(str(outcome))

    def _give_back(self, connection: _Connection) -> None:
        with self._lock:
            if not self._closed and len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(connection)
                return
        connection.close()

    def _drop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

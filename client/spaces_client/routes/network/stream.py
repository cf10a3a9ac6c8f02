"""The stream route: a TCP socket, from which the bytes go straight into the destinations."""

from __future__ import annotations

import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

import msgpack

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.routes.base import ReadAttempt, Route
from spaces_client.routes.network.route import NetworkRoute, Receiver
from spaces_core import errors, limits
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.manifest import PieceRegion, ReadTerms
from spaces_core.net import network
from spaces_core.net.credentials import Credentials
from spaces_core.net.obstacles import NETWORK_FIX, NOT_SERVED, Obstacle
from spaces_core.net.sockets import Socket
from spaces_core.seqlock import State
from spaces_core.settings import CORES
from spaces_protos import stream_frames

_log = logging.getLogger("spaces.client")

_TASK_BYTES = 4 << 20
_CERTIFICATE_FIX = "List the rank's address in its certificate, with IP: if it is a number."
# How soon a blocked call notices a cancellation.
_TICK_SECONDS = 0.05
_IDLE_CONNECTIONS = 8


class Frame:
    """A request, ready to be sent."""

    def __init__(self, body: object) -> None:
        self.data = stream_frames.frame(msgpack.packb(body))
        self.vectors = libc.vectors_of(self.data)


class _ErrorAnswer(Exception):
    """The other side's error, as a kind and a message. The connection is still fit for use."""


class _Connection:
    """One socket, which one thread uses at a time."""

    def __init__(self, sock: Socket) -> None:
        self._sock = sock
        self._status = bytearray(stream_frames.STATUS.size)
        self._status_vectors = libc.vectors_of(self._status)

    def ask(self, request: Frame, attempt: ReadAttempt) -> State:
        self._transfer(self._sock.send, request.vectors, attempt, False)
        return self.status(attempt, likely_there=False)

    def fill(self, attempt: ReadAttempt, moved: Callable[[int], object], vectors: Vectors) -> None:
        attempt.check()
        if time.monotonic() > attempt.op.deadline + attempt.op.stall_timeout:
            raise TimeoutError("the transfer did not finish in time")
        self._transfer(self._sock.receive, vectors, attempt, True, moved)

    def status(self, attempt: ReadAttempt, likely_there: bool = True) -> State:
        self._transfer(self._sock.receive, self._status_vectors, attempt, likely_there)
        magic, size, *state = stream_frames.STATUS.unpack(self._status)
        if magic != stream_frames.MAGIC or size > stream_frames.MAX_ERROR_BYTES:
            raise ConnectionError("something else answers on its stream port")
        if not size:
            return State(*state)
        text = bytearray(size)
        self._transfer(self._sock.receive, libc.vectors_of(text), attempt, True)
        kind, _, message = text.decode(errors="ignore").partition(":")
        raise _ErrorAnswer(kind, message)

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
        """Send or receive all the bytes. `hint` is the socket call's second argument.

        The first call is made even if the attempt is over. When a snapshot has been replaced, all
        tasks are refused at once, and each must read its refusal to keep its connection.
        """
        heard = time.monotonic()
        while True:
            buffered = self._sock.buffered
            done = call(vectors, hint)
            # On a slow link, an encrypted record is on its way for a long time before it is done.
            arrived = done + self._sock.buffered - buffered
            moved(arrived)
            if done == vectors.nbytes:
                return
            attempt.check()
            now = time.monotonic()
            if done:
                vectors = vectors.after(done)
            if done or arrived:
                heard = now
            if now > attempt.op.deadline:
                raise TimeoutError("the transfer did not finish in time")
            if now - heard > attempt.op.stall_timeout:
                raise TimeoutError(f"it was silent for {attempt.op.stall_timeout:.2g} s")


class StreamConnections:
    """A pool of connections to one port. The lock guards the idle ones."""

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
        """Send a request, hand the answer's bytes to the receiver, and give the closing state."""
        try:
            state = None
            while state is None:
                state = self._try_exchange(request, receiver, attempt)
            return state
        except _ErrorAnswer as answer:
            raise errors.error_named(*answer.args) from None
        except OSError as error:
            self._drop_idle()
            if isinstance(error, errors.SpacesError):
                raise
            if isinstance(error, ssl.SSLCertVerificationError):
                self.refusal = f"its certificate was refused ({error.verify_message})"
            elif isinstance(error, ssl.SSLError) and "ALERT" in str(error.reason):
                self.refusal = f"it refused this side's certificate ({error.reason})"
            raise errors.PeerUnavailableError(error.strerror or str(error)) from None

    def _try_exchange(
        self, request: Frame, receiver: Receiver, attempt: ReadAttempt
    ) -> State | None:
        """Gives None if an idle connection was closed, as a holder that is short of room does."""
        attempt.check()
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        connection, state = idle or self._dial(attempt), None
        try:
            if idle is None:
                self._greet(connection, attempt)
            state = connection.ask(request, attempt)
            if receiver.live:
                attempt.saw(state.version)
            receiver.receive(partial(connection.fill, attempt, receiver.moved))
            state = connection.status(attempt)
        except _ErrorAnswer:
            self._give_back(connection)
            raise
        except BaseException as error:
            connection.close()
            was_closed = isinstance(error, ConnectionResetError | BrokenPipeError)
            if was_closed and idle is not None and state is None:
                return None
            raise
        self._give_back(connection)
        return state

    def knock(self, attempt: ReadAttempt) -> None:
        """Connect, greet and hang up. Raises OSError unless the port lets this reader in."""
        with closing(self._dial(attempt)) as connection:
            self._greet(connection, attempt)

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    def _dial(self, attempt: ReadAttempt) -> _Connection:
        seconds = max(min(attempt.op.stall_timeout, attempt.op.remaining()), _TICK_SECONDS)
        plain = socket.create_connection(self._address, seconds)
        sock = self._credentials.protect(plain, _TICK_SECONDS, self._address[0])
        try:
            sock.start(seconds)
        except BaseException:
            sock.close()
            raise
        return _Connection(sock)

    def _greet(self, connection: _Connection, attempt: ReadAttempt) -> None:
        hello = {
            "protocol": limits.PROTOCOL,
            "incarnation": self._incarnation,
            "reader": network.process_name(),
        }
        if self._credentials.sends_token:
            hello["token"] = self._credentials.token
        try:
            connection.ask(Frame(hello), attempt)
        except _ErrorAnswer as answer:
            # gRPC decides what the refusal means for the rank. Here it ends only this route.
            raise ConnectionError(answer.args[1]) from None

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


class StreamRoute(NetworkRoute[Frame]):
    name = "stream"

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        address = network.split_address(peer.channel.address)[0], peer.access.stream_port
        credentials = peer.channel.port_credentials
        self._connections = StreamConnections(address, credentials, peer.member.incarnation)

    @classmethod
    def probe(cls, peer: Peer, directory: Directory) -> Route | Obstacle:
        return cls(peer, directory) if peer.access.stream_port else NOT_SERVED

    @property
    def fix(self) -> str:
        return NETWORK_FIX.format(f"its stream port, {self.peer.access.stream_port}")

    def task_count(self, nbytes: int) -> int:
        return max(1, min(nbytes // _TASK_BYTES, CORES, 4))

    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> Frame:
        listed = [(pieces[0], *region, pieces[1:]) for pieces, region in regions]
        return Frame({"regions": listed, **terms._asdict()})

    def exchange(self, request: Frame, receiver: Receiver, attempt: ReadAttempt) -> State:
        try:
            return self._connections.exchange(request, receiver, attempt)
        finally:
            refusal = self._connections.refusal
            if refusal is not None and self.closed is None:
                self.closed = Obstacle(refusal, _CERTIFICATE_FIX)
                _log.warning("The stream route to rank %d is closed: %s.", self.peer.rank, refusal)

    def close(self) -> None:
        super().close()
        self._connections.close()

"""A port that speaks the stream protocol: it admits readers, and gives each a thread."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch

from spaces_core import limits
from spaces_core.documents import parse_msgpack
from spaces_core.errors import LimitError, PeerUnavailableError, ProtocolError, SpacesError
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.net import sockets
from spaces_core.net.sockets import Socket
from spaces_core.seqlock import State
from spaces_core.threads.haste import Haste
from spaces_core.threads.interrupts import start_thread
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import stream_frames
from spaces_server.services import capacity
from spaces_server.services.auth import Authenticator
from spaces_server.services.standby import IDLE_SECONDS, stand_by
from spaces_server.store.usage import reader_name

_log = logging.getLogger("spaces.server")

_HELLO_SECONDS = 5.0
_SHED_SECONDS = 1.0


def unpack(body: bytes, longest_list: int) -> object:
    most = limits.MAX_REQUEST_VALUES
    return parse_msgpack(
        body, "A frame", most_values=most, max_map_len=16, max_array_len=longest_list
    )


class Connection:
    """An admitted reader's socket. Only that connection's thread uses it."""

    def __init__(self, sock: Socket) -> None:
        self.sock = sock
        self.reader = ""
        self.haste = Haste()
        self._inbox = bytearray()
        self._status = bytearray(stream_frames.STATUS.size)
        self._status_vectors = libc.vectors_of(self._status)

    def receive(self, limit: int, first_byte_by: float | None) -> bytes:
        """Give the body of the next frame. With no `first_byte_by`, it may be idle without end."""
        deadline = self._fill(stream_frames.FRAME.size, first_byte_by)
        magic, size = stream_frames.FRAME.unpack_from(self._inbox)
        if magic != stream_frames.MAGIC:
            raise ProtocolError("This port speaks the stream protocol of tensor spaces.")
        if size > limit:
            raise LimitError(f"A frame has {size} bytes, and the limit is {limit}. Split it.")
        end = stream_frames.FRAME.size + size
        self._fill(end, deadline)
        body = bytes(self._inbox[stream_frames.FRAME.size : end])
        del self._inbox[:end]
        return body

    def _fill(self, nbytes: int, deadline: float | None) -> float | None:
        while len(self._inbox) < nbytes:
            wanted = min(max(nbytes - len(self._inbox), 1 << 16), 1 << 20)
            self._inbox += self.sock.receive_any(wanted)
            if deadline is None and not self._inbox:
                stand_by(self.haste, self.sock.fileno())
            if deadline is None and self._inbox:
                deadline = time.monotonic() + sockets.STALLED_SECONDS
            if deadline is not None and len(self._inbox) < nbytes and time.monotonic() > deadline:
                raise TimeoutError
        return deadline

    def accept(self, state: State, more: bool = False) -> None:
        """Send a status with no error. `more` says that data follows at once."""
        self._status[:] = stream_frames.accepted(state)
        self._send(self._status_vectors, more)

    def refuse(self, error: SpacesError) -> None:
        # The name keeps the bytes alive, as vectors have only their address.
        status = stream_frames.refused(error)
        self._send(libc.vectors_of(status))

    def send_data(
        self,
        steps: Iterable[Vectors | torch.Tensor | bytes],
        sent: Callable[[int], object] = int,
        *,
        stable: bool = False,
    ) -> None:
        """Send the steps' bytes, and tell `sent` of each count that has gone.

        `stable` says that nobody can free the memory of the vectors meanwhile.
        """
        try:
            for step in steps:
                if isinstance(step, Vectors):
                    self._send(step, True, sent, stable)
                elif isinstance(step, bytes):
                    self._send(libc.vectors_of(step), True, sent)
                else:
                    self._send(Vectors.one(step.data_ptr(), step.nbytes), True, sent)
        except SpacesError as error:
            # A status amid the data would be taken for data. The reader learns the cause on its
            # retry.
            raise ConnectionAbortedError(str(error)) from None

    def _send(
        self,
        vectors: Vectors,
        more: bool = False,
        sent: Callable[[int], object] = int,
        stable: bool = True,
    ) -> None:
        progress = time.monotonic()
        while (done := self.sock.send(vectors, more, stable)) < vectors.nbytes:
            if done:
                sent(done)
                vectors, progress = vectors.after(done), time.monotonic()
            elif time.monotonic() - progress > sockets.STALLED_SECONDS:
                raise TimeoutError
        sent(done)


class StreamListener:
    """Calls `answer` with each frame after a reader's greeting. The lock guards the connections."""

    def __init__(
        self,
        address: tuple[str, int],
        auth: Authenticator,
        answer: Callable[[Connection, bytes], None],
        state: Callable[[], State] = State,
    ) -> None:
        self._auth, self._answer, self._state = auth, answer, state
        family, *_, found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        self._listener = socket.create_server(
            found, family=family, backlog=limits.MAX_CONNECTIONS, dualstack_ipv6=address[0] == "::"
        )
        self._lock, self._ended = threading.Lock(), Wakeups()
        self._connections: dict[Socket, threading.Thread] = {}
        # The connections that wait for a frame. The one that has waited longest comes first.
        self._idle: dict[Socket, None] = {}
        self._closed = False
        self.port: int = self._listener.getsockname()[1]
        self._acceptor = start_thread(self._accept, "spaces-accept")

    def close(self, grace: float = 0.0) -> None:
        """Close the port, after giving the readers `grace` seconds to hang up by themselves."""
        self._ended.wait_until(lambda: not self._connections, grace)
        with self._lock:
            self._closed = True
            threads = [self._acceptor, *self._connections.values()]
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            for sock in self._connections:
                sock.cut()
        deadline = time.monotonic() + limits.STALL_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._listener.close()

    def abandon(self) -> None:
        """Close a forked child's copies of the sockets, so that they end with the parent."""
        self._listener.close()
        for sock in self._connections:
            sock.close()

    def _accept(self) -> None:
        fd = self._listener.fileno()
        with Haste() as haste:
            while not self._closed:
                stand_by(haste, fd)
                self._accept_one()

    def _accept_one(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError:
            # The process is out of descriptors, which must not make this spin, or it is closing.
            time.sleep(0 if self._closed else 0.05)
            return
        try:
            self._admit(sock)
        except SpacesError as refusal:
            with sock, suppress(OSError):
                sock.send(stream_frames.refused(refusal), socket.MSG_DONTWAIT)
        except OSError:
            sock.close()

    def _admit(self, accepted: socket.socket) -> None:
        who, limit = self._auth.who, capacity.stream_connections()
        if len(self._connections) >= limit or capacity.running_short(accepted.fileno()):
            self._shed_one()
        with self._lock:
            if self._closed:
                raise PeerUnavailableError(f"{who} has closed its space.")
            if len(self._connections) >= limit:
                raise LimitError(
                    f"{who} has no room for another stream connection; the limit is "
                    f"{limit}. Run fewer readers at once, or raise its `ulimit -n`."
                )
            sock = self._auth.credentials().protect(accepted, IDLE_SECONDS)
            try:
                thread = start_thread(partial(self._serve, Connection(sock)), "spaces-stream")
            except RuntimeError as error:
                raise LimitError(
                    f"{who} is exiting or out of threads ({error}), so it takes no new "
                    "stream connection. Allow the grpc route, which needs no new thread."
                ) from None
            self._connections[sock], self._idle[sock] = thread, None

    def _shed_one(self) -> None:
        """Hang up on the reader that has been idle longest. It reconnects with its next read."""
        with self._lock:
            if not self._idle:
                return
            sock = next(iter(self._idle))
            del self._idle[sock]
            thread = self._connections[sock]
            sock.cut()
        thread.join(_SHED_SECONDS)

    def _receive(self, connection: Connection, limit: int, deadline: float | None) -> bytes:
        with self._lock:
            self._idle[connection.sock] = None
        try:
            return connection.receive(limit, deadline)
        finally:
            with self._lock:
                self._idle.pop(connection.sock, None)

    def _serve(self, connection: Connection) -> None:
        sock, deadline = connection.sock, time.monotonic() + _HELLO_SECONDS
        try:
            sock.start(_HELLO_SECONDS)
            try:
                hello = self._receive(connection, stream_frames.MAX_HELLO_BYTES, deadline)
                self._greet(connection, hello)
                while True:
                    request = self._receive(connection, limits.MAX_REQUEST_BYTES, None)
                    self._answer(connection, request)
            except SpacesError as error:
                connection.refuse(error)
        except OSError as error:
            _log.debug("%s ended a stream connection: %r", self._auth.who, error)
        finally:
            with self._lock:
                self._connections.pop(sock, None)
                self._idle.pop(sock, None)
                sock.close()
            connection.haste.end()
            self._ended.notify()

    def _greet(self, connection: Connection, frame: bytes) -> None:
        hello = unpack(frame, longest_list=16)
        if not isinstance(hello, dict) or "protocol" not in hello:
            raise ProtocolError("The first frame must give the protocol.")
        self._auth.admit(hello.get("token"), hello["protocol"] or 0, hello.get("incarnation"))
        connection.reader = reader_name(hello.get("reader"))
        connection.accept(self._state())

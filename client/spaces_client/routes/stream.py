"""The stream route: a plain TCP socket, received straight into the destinations."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgpack

from spaces_client.locate.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import Derived, ReadAttempt, Route, TransferFn
from spaces_client.routes.scatter import Scatter, wire_dtype
from spaces_core import errors, limits
from spaces_core.arrays import Ints
from spaces_core.seqlock import State
from spaces_core.system import libc, network
from spaces_core.system.iovec import Vectors
from spaces_core.system.settings import CORES
from spaces_protos import stream_frames

# How soon a blocked call notices a cancellation.
_TICK_SECONDS = 0.05
_TASK_BYTES = 4 << 20
_IDLE_CONNECTIONS = 8


class _Request:
    def __init__(self, body: object) -> None:
        self._data = bytearray(stream_frames.frame(msgpack.packb(body)))
        self.vectors = libc.vectors_of(self._data)


class _Connection:
    """Used by one thread at a time."""

    def __init__(self, address: tuple[str, int], seconds: float) -> None:
        self._sock = socket.create_connection(address, seconds)
        self._status = bytearray(stream_frames.STATUS.size)
        self._status_vectors = libc.vectors_of(self._status)
        stream_frames.tune(self._sock, _TICK_SECONDS)

    def ask(self, request: _Request, attempt: ReadAttempt) -> State | errors.SpacesError:
        self._transfer(libc.send_some, request.vectors, attempt, False)
        return self.status(attempt, likely_there=False)

    def ask_if_open(
        self, request: _Request, attempt: ReadAttempt
    ) -> State | errors.SpacesError | None:
        """None if the owner has hung up, as it does on idle readers when it is short of room."""
        try:
            return self.ask(request, attempt)
        except (ConnectionResetError, BrokenPipeError):
            self.close()
            return None

    def fill(self, vectors: Vectors, attempt: ReadAttempt, likely_there: bool = True) -> None:
        self._transfer(libc.receive_some, vectors, attempt, likely_there)

    def fill_data(self, attempt: ReadAttempt, vectors: Vectors) -> None:
        if time.monotonic() > attempt.op.deadline + attempt.op.stall_timeout:
            raise TimeoutError("the transfer did not finish in time")
        self._transfer(libc.receive_some, vectors, attempt, True, attempt.progress)

    def status(self, attempt: ReadAttempt, likely_there: bool = True) -> State | errors.SpacesError:
        self.fill(self._status_vectors, attempt, likely_there)
        magic, size, sequence, free_count, manifest_version = stream_frames.STATUS.unpack(
            self._status
        )
        if magic != stream_frames.MAGIC or size > stream_frames.MAX_ERROR_BYTES:
            raise ConnectionError("something else answers on its stream port")
        if not size:
            return State(sequence, free_count, manifest_version)
        text = bytearray(size)
        self.fill(libc.vectors_of(text), attempt)
        kind, _, message = text.decode(errors="ignore").partition(":")
        return errors.error_named(kind, message)

    def close(self) -> None:
        # A forked child may hold a copy of the descriptor, which would keep the connection open.
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()

    def _transfer(
        self,
        call: Callable[[int, Vectors, bool], int],
        vectors: Vectors,
        attempt: ReadAttempt,
        hint: bool,
        moved: Callable[[int], object] = int,
    ) -> None:
        heard = time.monotonic()
        while True:
            attempt.check()
            done = call(self._sock.fileno(), vectors, hint)
            if done:
                moved(done)
            if done == vectors.nbytes:
                return
            now = time.monotonic()
            if done:
                vectors, heard = vectors.after(done), now
            if now > attempt.op.deadline:
                raise TimeoutError("the transfer did not finish in time")
            if now - heard > attempt.op.stall_timeout:
                raise TimeoutError(f"it was silent for {attempt.op.stall_timeout:.2g} s")


class StreamRoute(Route):
    """The lock guards the idle connections."""

    name = "stream"

    def __init__(self, peer: Peer) -> None:
        super().__init__(peer)
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []
        if peer.channel.credentials.tls is not None:
            self.closed = "it is not encrypted, and TLS is set"
        elif not peer.access.stream_port:
            self.closed = "the rank does not offer it"

    def task_count(self, nbytes: int) -> int:
        return max(1, min(nbytes // _TASK_BYTES, CORES, 4))

    def prepare(self, copies: Copies) -> TransferFn:
        dtype, live = wire_dtype(copies), copies.has_live

        def encode(old: bool, records: Ints) -> _Request:
            regions = [(piece, *region) for piece, region in copies.regions(records)]
            plain = not (dtype or (old and self.peer.access.keeps_snapshots))
            return _Request(regions if plain else {"regions": regions, "old": old, "dtype": dtype})

        requests, scatter = (
            [Derived(partial(encode, old)) for old in (False, True)],
            Scatter(copies),
        )
        return lambda attempt: self._exchange(
            requests[attempt.old].of(attempt.records), scatter, live, attempt
        )

    def close(self) -> None:
        super().close()
        self._drop_idle()

    def _exchange(
        self, request: _Request, scatter: Scatter, live: bool, attempt: ReadAttempt
    ) -> State:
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
                    if live:
                        attempt.saw(outcome.version)
                    scatter.receive(partial(connection.fill_data, attempt), attempt)
                    outcome = connection.status(attempt)
            except BaseException:
                if connection is not None:
                    connection.close()
                raise
        except OSError as error:
            self._drop_idle()
            if isinstance(error, errors.SpacesError):
                raise
            raise errors.PeerUnavailableError(error.strerror or str(error)) from None
        self._give_back(connection)
        if isinstance(outcome, State):
            return outcome
        try:
            raise outcome
        finally:
            del outcome

    def _take_idle(self) -> _Connection | None:
        with self._lock:
            return self._idle.pop() if self._idle else None

    def _dial(self, attempt: ReadAttempt) -> _Connection:
        host, _ = network.split_address(self.peer.channel.address)
        seconds = max(min(attempt.op.stall_timeout, attempt.op.remaining()), _TICK_SECONDS)
        return _Connection((host, self.peer.access.stream_port), seconds)

    def _greet(self, connection: _Connection, attempt: ReadAttempt) -> None:
        hello = {
            "protocol": limits.PROTOCOL,
            "token": self.peer.channel.credentials.token,
            "incarnation": self.peer.member.incarnation,
            "reader": network.process_name(),
        }
        if not isinstance(outcome := connection.ask(_Request(hello), attempt), State):
            # gRPC decides what the refusal means for the rank. Here it ends only this route.
            raise ConnectionError(str(outcome))

    def _give_back(self, connection: _Connection) -> None:
        with self._lock:
            if self.closed is None and len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(connection)
                return
        connection.close()

    def _drop_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

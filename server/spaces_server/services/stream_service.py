"""The stream route's listener: sends tensor memory with as few system calls as it can.

Each return from a system call has to win the GIL from the training thread, so a connection has a
thread of its own, a blocking socket, and ready I/O vectors for requests that it has seen before.
"""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import msgpack

from spaces_core import limits
from spaces_core.errors import LimitError, PeerUnavailableError, ProtocolError, SpacesError
from spaces_core.interrupts import start_thread
from spaces_core.manifest import PieceRegion, ReadTerms, Region
from spaces_core.strided import Strided
from spaces_core.system.iovec import MIN_RUN, Program, VectorList, Vectors, vectored_blocks
from spaces_protos import stream_frames
from spaces_server.services import capacity
from spaces_server.services.auth import Authenticator
from spaces_server.services.stream_connection import Connection
from spaces_server.store.packing import PackBatch, PieceBytes, pack_batches
from spaces_server.store.request import CheckedRequest
from spaces_server.store.store import RankStore
from spaces_server.store.usage import reader_name

_log = logging.getLogger("spaces.server")

_HELLO_SECONDS = 5.0
_TICK_SECONDS = 1.0
_SEND_BYTES = 1 << 30
_STEPS_KEPT = 64
_REQUESTS_KEPT = 256
_REQUEST_BYTES_KEPT = 4 << 20


class _Reply(NamedTuple):
    checked: CheckedRequest
    steps: Program[Vectors | PackBatch]


def _steps(checked: CheckedRequest) -> Iterator[Vectors | PackBatch]:
    if checked.dtype:
        yield from pack_batches(checked.parts, dtype=checked.dtype)
        return
    long_runs = cache(lambda source: source.runs().reach(MIN_RUN))
    for as_it_lies, parts in groupby(checked.parts, lambda p: p[0].is_cpu and long_runs(p[1])):
        yield from (_vectored if as_it_lies else pack_batches)(parts)


def _vectored(parts: Iterable[PieceBytes]) -> Iterator[Vectors]:
    pending, runs_of = VectorList(), cache(Strided.runs)
    for stored, source in parts:
        if pending.has_room(runs := runs_of(source), _SEND_BYTES):
            pending.add(runs, stored.address)
            continue
        for box in vectored_blocks(source, _SEND_BYTES):
            runs = source.block(box).runs()
            if not pending.has_room(runs, _SEND_BYTES):
                yield pending.build()
                pending = VectorList()
            pending.add(runs, stored.address)
    yield pending.build()


def _parse_request(body: bytes) -> tuple[list[PieceRegion], ReadTerms]:
    request = _unpack(body, limits.MAX_REGIONS)
    if not isinstance(request, dict):
        return _parse_regions(request), ReadTerms()
    terms = ReadTerms(request.get("old") is True, str(request.get("dtype", "")))
    return _parse_regions(request.get("regions")), terms


def _parse_regions(entries: Any) -> list[PieceRegion]:
    if _all_of(tuple, [entries]) and _all_of(tuple, entries) and {*map(len, entries)} <= {4}:
        ids, lists = [entry[0] for entry in entries], [f for entry in entries for f in entry[1:]]
        if _all_of(tuple, lists) and _all_of(int, chain(ids, *lists)):
            region = cache(Region)
            return [(piece, region(start, step, length)) for piece, start, step, length in entries]
    raise ProtocolError("A request must be a list of [piece, start, step, length].")


def _all_of(kind: type, items: Iterable[object]) -> bool:
    return {*map(type, items)} <= {kind}


def _unpack(body: bytes, longest_list: int) -> object:
    try:
        return msgpack.unpackb(body, use_list=False, max_map_len=16, max_array_len=longest_list)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ProtocolError(
            f"A frame is not valid msgpack, or has a list past the limit of {longest_list} items."
        ) from None


class StreamService:
    """The lock guards the connections and the cached replies."""

    def __init__(self, store: RankStore, auth: Authenticator, listener: socket.socket) -> None:
        self._store, self._auth, self._listener = store, auth, listener
        self._lock = threading.Lock()
        self._connections: dict[socket.socket, threading.Thread] = {}
        # Those that wait for a frame, the one that has waited longest first.
        self._idle: dict[socket.socket, None] = {}
        self._replies: dict[bytes, _Reply] = {}
        self._replies_free_count = 0
        self._closed = False
        self.port: int = listener.getsockname()[1]
        store.subscribe(self._drop_old_replies)
        self._acceptor = start_thread(self._accept, "spaces-accept")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            threads = [self._acceptor, *self._connections.values()]
            for sock in (self._listener, *self._connections):
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + limits.STALL_SECONDS
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        self._listener.close()

    def abandon(self) -> None:
        """In a forked child: let go of the sockets, so that they close when the parent ends."""
        for sock in (self._listener, *self._connections):
            sock.close()

    def _accept(self) -> None:
        while not self._closed:
            try:
                sock, _ = self._listener.accept()
            except OSError:
                # Out of descriptors, or closing. Neither should spin.
                time.sleep(0 if self._closed else 0.05)
                continue
            try:
                self._admit(sock)
            except SpacesError as refusal:
                with sock, suppress(OSError):
                    sock.send(stream_frames.refused(refusal), socket.MSG_DONTWAIT)

    def _admit(self, sock: socket.socket) -> None:
        rank, places = self._store.rank, capacity.stream_connections()
        if len(self._connections) >= places or capacity.running_short(sock.fileno()):
            self._shed_one()
        thread = threading.Thread(
            target=self._serve, args=(sock,), name="spaces-stream", daemon=True
        )
        with self._lock:
            if self._closed:
                raise PeerUnavailableError(f"Rank {rank} has closed its space.")
            if len(self._connections) >= places:
                raise LimitError(
                    f"Rank {rank} has no room for another stream connection; the limit is "
                    f"{places}. Run fewer readers at once, or raise its `ulimit -n`."
                )
            try:
                thread.start()
            except RuntimeError as error:
                raise LimitError(
                    f"Rank {rank} is exiting or out of threads ({error}), so it takes no new "
                    "stream connection. Allow the grpc route, which needs no new thread."
                ) from None
            self._connections[sock] = thread

    def _shed_one(self) -> None:
        """Hang up on the reader that has been idle longest. It reconnects with its next read."""
        with self._lock:
            if not self._idle:
                return
            del self._idle[sock := next(iter(self._idle))]
            thread = self._connections[sock]
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        thread.join(_TICK_SECONDS)

    def _receive(
        self, sock: socket.socket, connection: Connection, limit: int, deadline: float | None
    ) -> bytes:
        with self._lock:
            self._idle[sock] = None
        try:
            return connection.receive(limit, deadline)
        finally:
            with self._lock:
                self._idle.pop(sock, None)

    def _serve(self, sock: socket.socket) -> None:
        connection = Connection(sock)
        try:
            stream_frames.tune(sock, _TICK_SECONDS)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            try:
                receive = partial(self._receive, sock, connection)
                deadline = time.monotonic() + _HELLO_SECONDS
                self._greet(connection, receive(stream_frames.MAX_HELLO_BYTES, deadline))
                while True:
                    self._answer(connection, receive(limits.MAX_REQUEST_BYTES, None))
            except SpacesError as error:
                connection.refuse(error)
        except OSError as error:
            _log.debug("Rank %d ended a stream connection: %r", self._store.rank, error)
        finally:
            with self._lock:
                self._connections.pop(sock, None)
                sock.close()

    def _greet(self, connection: Connection, frame: bytes) -> None:
        hello = _unpack(frame, longest_list=16)
        if not isinstance(hello, dict) or "protocol" not in hello:
            raise ProtocolError("The first frame must give the protocol and the token.")
        self._auth.admit(hello.get("token"), hello["protocol"] or 0, hello.get("incarnation"))
        connection.reader = reader_name(hello.get("reader"))
        connection.accept(self._store.state())

    def _answer(self, connection: Connection, request: bytes) -> None:
        try:
            checked, steps = self._reply_to(request)
        except SpacesError as error:
            connection.refuse(error)
            return

        def sent(nbytes: int) -> None:
            renew()
            self._store.usage.served(connection.reader, nbytes)

        with checked.holding(connection.cut) as renew:
            self._send(connection, checked, steps, sent)

    def _send(
        self,
        connection: Connection,
        checked: CheckedRequest,
        steps: Iterable[Vectors | PackBatch],
        sent: Callable[[int], object],
    ) -> None:
        try:
            before = checked.check()
        except SpacesError as error:
            connection.refuse(error)
            return
        connection.accept(before, more=True)
        try:
            for step in checked.packed(steps):
                if isinstance(step, Vectors):
                    connection.send_data(step, sent)
                else:
                    connection.send_data(Vectors.one(step.data_ptr(), step.nbytes), sent)
        except SpacesError as error:
            # A status in mid-data would be taken for data. The reader learns the cause on retry.
            raise ConnectionAbortedError(str(error)) from None
        try:
            after = checked.check(before)
        except SpacesError as error:
            connection.refuse(error)
        else:
            connection.accept(after)

    def _reply_to(self, request: bytes) -> _Reply:
        if (reply := self._replies.get(request)) is not None:
            return reply
        free_count = self._store.seqlock.free_count
        checked = self._store.check_request(*_parse_request(request))
        reply = _Reply(checked, Program(lambda: _steps(checked), _STEPS_KEPT))
        with self._lock:
            if free_count == self._replies_free_count:
                self._replies[request] = reply
            while (
                len(self._replies) > _REQUESTS_KEPT
                or sum(map(len, self._replies)) > _REQUEST_BYTES_KEPT
            ):
                del self._replies[next(iter(self._replies))]
        return reply

    def _drop_old_replies(self) -> None:
        """A cached reply must not keep unregistered memory alive."""
        seqlock = self._store.seqlock
        if seqlock.free_count != self._replies_free_count:
            with self._lock:
                self._replies, self._replies_free_count = {}, seqlock.free_count

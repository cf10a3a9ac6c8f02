"""One reader's socket on the stream port: frames in, statuses and bytes out."""

from __future__ import annotations

import socket
import time
from contextlib import suppress

from spaces_protos import native, wire
from spaces_protos.errors import LimitError, ProtocolError, SpacesError
from spaces_protos.vectors import Vectors
from spaces_protos.words import State

# A reader that takes or sends nothing for this long in mid-request is dropped.
_STALLED_SECONDS = 30.0


class Connection:
    """Used by one thread."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._inbox = bytearray()
        self._status = bytearray(wire.STATUS.size)
        self._status_vectors = native.vectors_of(self._status)

    def receive(self, limit: int, first_byte_by: float | None) -> bytes:
        """The body of the next frame. An idle connection may wait for it without end."""
        deadline = self._fill(wire.FRAME.size, first_byte_by)
        magic, size = wire.FRAME.unpack_from(self._inbox)
        if magic != wire.MAGIC:
            raise ProtocolError("This port speaks the stream protocol of tensor spaces.")
        if size > limit:
            raise LimitError(f"A frame has {size} bytes, and the limit is {limit}. Split it.")
        self._fill(wire.FRAME.size + size, deadline)
        body = bytes(self._inbox[wire.FRAME.size : wire.FRAME.size + size])
        del self._inbox[: wire.FRAME.size + size]
        return body

    def _fill(self, nbytes: int, deadline: float | None) -> float | None:
        while len(self._inbox) < nbytes:
            with suppress(BlockingIOError):
                data = self._sock.recv(min(max(nbytes - len(self._inbox), 1 << 16), 1 << 20))
                if not data:
                    raise ConnectionResetError
                self._inbox += data
            if deadline is None and self._inbox:
                deadline = time.monotonic() + _STALLED_SECONDS
            if deadline is not None and len(self._inbox) < nbytes and time.monotonic() > deadline:
                raise TimeoutError
        return deadline

    def accept(self, state: State, more: bool = False) -> None:
        self._status[:] = wire.accepted(state)
        self.send(self._status_vectors, more)

    def refuse(self, error: SpacesError) -> None:
        status = wire.refused(error)
        self.send(Vectors.one(native.address_of(status), len(status)))

    def send(self, vectors: Vectors, more: bool = False) -> None:
        progress = time.monotonic()
        while (done := native.send_some(self._sock.fileno(), vectors, more)) < vectors.nbytes:
            if done:
                vectors, progress = vectors.after(done), time.monotonic()
            elif time.monotonic() - progress > _STALLED_SECONDS:
                raise TimeoutError

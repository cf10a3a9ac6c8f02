"""One reader's socket on the stream port: frames in, statuses and bytes out."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import torch

from spaces_core.errors import LimitError, ProtocolError, SpacesError
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.net import sockets
from spaces_core.seqlock import State
from spaces_protos import stream_frames


class Connection:
    """An admitted reader's socket. Only that connection's thread uses it."""

    def __init__(self, sock: sockets.Socket) -> None:
        self.sock = sock
        self.reader = ""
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
        while (done := self.sock.send_all(vectors, more, stable)) < vectors.nbytes:
            if done:
                sent(done)
                vectors, progress = vectors.after(done), time.monotonic()
            elif time.monotonic() - progress > sockets.STALLED_SECONDS:
                raise TimeoutError
        sent(done)

"""TCP sockets that send and receive I/O vectors.

Each return from a call has to win the GIL from the training thread. So a call blocks in the kernel
for as long as it can, where Python's own timeouts would poll.
"""

from __future__ import annotations

import socket
import struct
from contextlib import suppress

from spaces_core.host import libc
from spaces_core.host.iovec import Vectors

# A peer that takes or sends nothing for this long in mid-request is dropped.
STALLED_SECONDS = 30.0


class Socket:
    """A socket whose calls return after at most `tick` seconds, with the number of bytes moved."""

    # Whether it is safe to send memory that may be freed during the call.
    survives_frees = True
    # The bytes that have arrived, but that `receive` has not handed over yet.
    buffered = 0

    def __init__(self, sock: socket.socket, tick: float) -> None:
        self._sock, self._tick = sock, tick

    def start(self, seconds: float) -> None:
        """Set the socket up before its first use. A handshake may take up to `seconds`."""
        self._sock.settimeout(None)
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        interval = struct.pack("ll", int(self._tick), int(self._tick % 1 * 1e6))
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)

    def send(self, vectors: Vectors, more: bool = False, stable: bool = True) -> int:
        """Send the first of these bytes. The next call must be for the rest.

        With `more`, a last part of a packet may be held back for the next call. `stable` says that
        nobody can free the memory meanwhile.
        """
        return libc.send_some(self._sock.fileno(), vectors, more)

    def flush(self) -> None:
        """Send what was held back."""
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def receive(self, vectors: Vectors, likely_there: bool = False) -> int:
        return libc.receive_some(self._sock.fileno(), vectors, likely_there)

    def receive_any(self, most: int) -> bytes:
        try:
            data = self._sock.recv(most)
        except (BlockingIOError, TimeoutError):
            return b""
        if not data:
            raise ConnectionResetError
        return data

    def fileno(self) -> int:
        return self._sock.fileno()

    def cut(self) -> None:
        """End the connection, from any thread, and also if a forked child has its descriptor."""
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._sock.close()

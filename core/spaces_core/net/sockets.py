"""TCP sockets, plain or with TLS, that send and receive I/O vectors.

Each return from a call has to win the GIL from the training thread. So a call blocks in the kernel
or in OpenSSL for as long as it can, where Python's own timeouts would poll.
"""

from __future__ import annotations

import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from spaces_core.host import libc
from spaces_core.host.buffers import BufferPool
from spaces_core.host.iovec import Vectors

# A peer that takes or sends nothing for this long in mid-request is dropped.
STALLED_SECONDS = 30.0
_WRITE_BYTES = 8 << 20
# With TLS, runs that are shorter than this are gathered into one write.
_ALONE_BYTES = 1 << 20

_plaintext = BufferPool(4 * _WRITE_BYTES)


class Socket:
    """A socket whose calls return after at most `tick` seconds, with the number of bytes moved."""

    # Whether it is safe to send memory that may be freed during the call.
    survives_frees = True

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

    def send(self, vectors: Vectors, more: bool = False) -> int:
        """With `more`, a last part of a packet may be held back for the next call."""
        return libc.send_some(self._sock.fileno(), vectors, more)

    def send_all(self, vectors: Vectors, more: bool, stable: bool) -> int:
        """`send`, for a caller that needs no tick. `stable` memory cannot be freed meanwhile."""
        return self.send(vectors, more)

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

    def cut(self) -> None:
        """End the connection, from any thread, and also if a forked child has its descriptor."""
        with suppress(OSError):
            # An SSLSocket's own method would turn its encryption off first.
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self._sock.close()


class TlsSocket(Socket):
    _sock: ssl.SSLSocket
    _is_corked = False

    def __init__(
        self, sock: socket.socket, tick: float, context: ssl.SSLContext, server: str | None = None
    ) -> None:
        """A client names the `server` whose certificate it expects."""
        secured = context.wrap_socket(
            sock, server is None, do_handshake_on_connect=False, server_hostname=server
        )
        super().__init__(secured, tick)
        self.survives_frees = libc.can_read_self()

    def start(self, seconds: float) -> None:
        super().start(seconds)
        milliseconds = int(1000 * STALLED_SECONDS)
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._sock.settimeout(seconds)
        self._sock.do_handshake()
        self._sock.settimeout(self._tick)

    def send(self, vectors: Vectors, more: bool = False) -> int:
        try:
            return self._sock.send(libc.memory_at(*vectors.array[0].tolist()))
        except TimeoutError as error:
            # A timeout with an errno is the kernel's, which has given the connection up.
            if error.errno:
                raise
            return 0
        except ssl.SSLEOFError:
            raise BrokenPipeError from None

    def send_all(self, vectors: Vectors, more: bool, stable: bool) -> int:
        """This raises if the peer has taken nothing for STALLED_SECONDS."""
        address, size = vectors.array[0].tolist()
        if not stable or size < min(_ALONE_BYTES, vectors.nbytes):
            # OpenSSL would crash on memory that is freed, so the kernel copies it first.
            first = vectors.before(_WRITE_BYTES)
            buffer = _plaintext.lend(first.nbytes)
            address, size = buffer.data_ptr(), first.nbytes
            libc.gather(address, first)
        self._wait_at_most(None)
        self._cork(more)
        return self._sock.send(libc.memory_at(address, min(size, 2 * _WRITE_BYTES)))

    def flush(self) -> None:
        self._cork(False)

    def receive_any(self, most: int) -> bytes:
        self._wait_at_most(self._tick)
        return super().receive_any(most)

    def _cork(self, corked: bool) -> None:
        """OpenSSL writes each record by itself, which would make a packet of each."""
        if corked != self._is_corked:
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, corked)
            self._is_corked = corked

    def _wait_at_most(self, seconds: float | None) -> None:
        # Setting a timeout lets go of the GIL, so it is done only for a change.
        if self._sock.gettimeout() != seconds:
            self._sock.settimeout(seconds)

    def receive(self, vectors: Vectors, likely_there: bool = False) -> int:
        # OpenSSL gives one record of 16 KiB at a time, so this loop is kept short.
        read: Callable[..., int] = self._sock.read  # type: ignore[assignment]
        done, until = 0, monotonic() + self._tick
        try:
            for address, size in vectors.array.tolist():
                memory, start, end = libc.memory_at(address, size), done, done + size
                while done < end:
                    count = read(end - done, memory[done - start :])
                    if not count:
                        raise ConnectionResetError("it has closed the connection")
                    done += count
                    if monotonic() > until:
                        return done
        except TimeoutError as error:
            if error.errno:
                raise
        return done

"""The framing of the stream route. docs/reference/protocol.md describes the exchange."""

import socket
import struct

from spaces_core.errors import SpacesError
from spaces_core.seqlock import State

MAGIC = b"TSPC"
# From the reader: the magic and the length of the msgpack body that follows.
FRAME = struct.Struct("<4sI")
# From the owner: the magic, the length of the error text that follows (0 if none), and a State.
STATUS = struct.Struct("<4sI3Q")
MAX_HELLO_BYTES = 8192
MAX_ERROR_BYTES = 8192


def frame(body: bytes) -> bytes:
    return FRAME.pack(MAGIC, len(body)) + body


def accepted(state: State) -> bytes:
    return STATUS.pack(MAGIC, 0, *state)


def refused(error: SpacesError) -> bytes:
    text = f"{type(error).__name__}:{error}".encode()[:MAX_ERROR_BYTES]
    return STATUS.pack(MAGIC, len(text), 0, 0, 0) + text


def tune(sock: socket.socket, tick: float) -> None:
    """Make a socket block in the kernel for at most `tick` seconds a call.

    Python's own timeouts poll, and so take the GIL for every buffer's worth of data.
    """
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    interval = struct.pack("ll", int(tick), int(tick % 1 * 1e6))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, interval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, interval)

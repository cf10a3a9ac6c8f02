"""The framing of the stream route. docs/protocol.md describes the exchange."""

import socket
import struct

from spaces_protos import native
from spaces_protos.errors import SpacesError
from spaces_protos.words import State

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


def data_reply(nbytes: int) -> tuple[bytes, int]:
    """A serialised gRPC ReadReply, and the address at which its data is still to be written.

    Building the message in place saves the two copies that protobuf would make.
    """
    head, rest = bytearray(b"\x0a"), nbytes
    while rest > 0x7F:
        head.append(rest & 0x7F | 0x80)
        rest >>= 7
    head.append(rest)
    reply = native.blank_bytes(len(head) + nbytes)
    address = native.address_of(reply)
    native.copy_memory(address, native.address_of(head), len(head))
    return reply, address + len(head)


def data_start(reply: bytes) -> int | None:
    """Where the data begins in a serialised ReadReply, or None if it carries none."""
    if reply[:1] != b"\x0a":
        return None
    return next(index + 1 for index in range(1, len(reply)) if reply[index] < 0x80)

"""The messages of the mapped route. docs/reference/protocol.md describes the exchange."""

from __future__ import annotations

import socket
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgpack

from spaces_core.documents import check_form, malformed, parse_msgpack
from spaces_core.errors import SpacesError

HELLO, MAP, CHECK, STATUS, RELEASE, ERROR = "hello", "map", "check", "status", "release", "error"
MAX_BYTES = 1 << 16
MAX_EXPORTS = 64
_MAX_IDS = 4096
_MESSAGE = "A message of the mapped route"
# The form of the body of each kind of reply. That of MAP is a list of `Described`.
_REPLIES = {
    HELLO: object,
    MAP: [(int, str, int, int, bytes, tuple | None)],
    CHECK: object,
    STATUS: [(str, str)],
    RELEASE: [int],
    ERROR: (str, str),
}

# A kind, a serial number that a reply repeats, and a body.
Message = tuple[str, int, Any]


class Described(NamedTuple):
    """A shared region. That of a memfd comes with a descriptor, and has no handle or probe."""

    id: int
    kind: str
    # The region's address in the holder, in which the pieces' addresses lie.
    address: int
    nbytes: int
    handle: bytes
    probe: tuple[bytes, bytes] | None


def address(name: str) -> str:
    """A socket address in the abstract namespace, which needs no folder and leaves no file."""
    return f"\0{name}"


def in_parts(ids: list[int], size: int = _MAX_IDS) -> Iterator[list[int]]:
    """Cut a list of ids into lists that each fit one message."""
    return (ids[start : start + size] for start in range(0, len(ids), size))


def refusal(serial: int, error: SpacesError) -> Message:
    return ERROR, serial, (type(error).__name__, str(error))


def send(sock: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
    sock.sendmsg([msgpack.packb(message)], rights, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def receive_request(sock: socket.socket) -> Message:
    """Receive a message whose body is a key, or else ids. Any descriptors are dropped."""
    return parse_request(sock.recv(MAX_BYTES))


def parse_request(data: bytes) -> Message:
    kind, _, body = message = _unpack(data)
    check_form(body, object if kind == HELLO else [int], _MESSAGE)
    return message


def receive_reply(sock: socket.socket, fds: list[int]) -> Message:
    """Receive a message. Its descriptors are added to `fds`, for the caller to close."""
    room = socket.CMSG_SPACE(MAX_EXPORTS * array("i").itemsize)
    data, rights, flags, _ = sock.recvmsg(MAX_BYTES, room, socket.MSG_CMSG_CLOEXEC)
    for *_, packed in rights:
        fds += array("i", packed)
    if flags & socket.MSG_CTRUNC:
        raise OSError("this process has no descriptors to spare")
    return parse_reply(data)


def parse_reply(data: bytes) -> Message:
    kind, _, body = message = _unpack(data)
    if kind not in _REPLIES:
        raise malformed(_MESSAGE, f"it is of the unknown kind {kind[:20]!r}")
    check_form(body, _REPLIES[kind], _MESSAGE)
    return message


def _unpack(data: bytes) -> Message:
    if not data:
        raise ConnectionResetError("its connection has closed")
    message: Message = check_form(parse_msgpack(data, _MESSAGE), (str, int, object), _MESSAGE)
    return message

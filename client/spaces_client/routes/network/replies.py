"""Receives the Read replies into which an owner has packed the bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.network.scatter import Receiver
from spaces_core.errors import ProtocolError
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state


class _Replies:
    """Turns a sequence of replies back into one run of bytes."""

    def __init__(
        self, replies: Iterator[bytes], moved: Callable[[int], object], attempt: ReadAttempt
    ) -> None:
        self._replies, self._moved, self._attempt = replies, moved, attempt
        self._reply = b""
        self._address = self._left = 0

    def fill(self, vectors: Vectors) -> None:
        for address, wanted in vectors.array.tolist():
            while wanted:
                if not self._left:
                    self._advance()
                count = min(wanted, self._left)
                libc.copy_memory(address, self._address, count)
                address, wanted = address + count, wanted - count
                self._address, self._left = self._address + count, self._left - count

    def finish(self) -> State:
        rest = list(islice(self._replies, 2))
        if self._left or len(rest) != 1:
            raise ProtocolError("A rank sent more data than was asked for, or no closing state.")
        closing = pb.ReadReply.FromString(rest[0])
        if not closing.HasField("state"):
            raise ProtocolError("A rank sent more data than was asked for.")
        return decode_state(closing.state)

    def _advance(self) -> None:
        self._attempt.check()
        reply = next(self._replies, b"")
        if (start := data_start(reply)) is None:
            raise ProtocolError("A rank sent less data than was asked for.")
        self._reply = reply
        self._address, self._left = libc.address_of(reply) + start, len(reply) - start
        self._moved(self._left)


def receive_replies(replies: Iterator[bytes], receiver: Receiver, attempt: ReadAttempt) -> State:
    source = _Replies(replies, receiver.moved, attempt)
    receiver.receive(source.fill)
    return source.finish()


def data_start(reply: bytes) -> int | None:
    """Where the data begins in a serialised ReadReply, or None if it carries none."""
    if reply[:1] != b"\x0a":
        return None
    return next(index + 1 for index in range(1, len(reply)) if reply[index] < 0x80)

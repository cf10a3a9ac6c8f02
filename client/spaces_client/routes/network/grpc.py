"""The grpc route, which always works: the holder packs the bytes into Read replies."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import grpc
from google.protobuf.message import DecodeError

from spaces_client.directory.channel import translate
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.network.route import NetworkRoute, Receiver
from spaces_core.errors import PeerUnavailableError, ProtocolError
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.manifest import PieceRegion, ReadTerms
from spaces_core.net.network import VERSION_KEY, process_name
from spaces_core.seqlock import State
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.operation import Operation
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_state

# The tag of the field `data`, and a varint of its length.
_DATA_HEAD = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]")


class GrpcRoute(NetworkRoute[bytes]):
    name = "grpc"
    # A Ctrl-C inside gRPC's Python can stop the channel for good.
    interruptible = False
    # Each call buffers a window of its own.
    max_threads = 3

    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> bytes:
        message = pb.ReadRequest(**terms._asdict(), reader=process_name())
        for (piece, *more), (start, step, length) in regions:
            message.regions.add(piece=piece, start=start, step=step, length=length, more=more)
        return message.SerializeToString()

    def exchange(self, request: bytes, receiver: Receiver, attempt: ReadAttempt) -> State:
        op, ended = attempt.op, threading.Event()
        call = self.peer.channel.read(request, None if op.sliding else op.remaining())
        attempt.on_abort.append(call.cancel)
        try:
            if op.sliding:
                watch = partial(_cancel_when_late, call, op, ended)
                start_thread_soon(watch, "spaces-call", lambda _: None)
            with op.interrupted_by(call.cancel):
                if receiver.live:
                    for key, value in call.initial_metadata() or ():
                        if key == VERSION_KEY and re.fullmatch("[0-9]{1,19}", str(value)):
                            attempt.saw(int(value))
                replies = _Replies(call, receiver.moved, attempt)
                receiver.receive(replies.fill)
                return replies.finish()
        except grpc.RpcError as error:
            attempt.check()
            if not op.remaining():
                raise PeerUnavailableError("it did not answer in time") from None
            # The call is its own exception, so its traceback would keep this frame alive.
            raise translate(error.with_traceback(None)) from None
        finally:
            ended.set()
            attempt.on_abort.remove(call.cancel)
            call.cancel()


def _cancel_when_late(call: grpc.Call, op: Operation, ended: threading.Event) -> None:
    """Enforce a deadline that moves while bytes arrive, which gRPC's own deadline cannot do."""
    while op.remaining():
        if ended.wait(op.remaining()):
            return
    call.cancel()


class _Replies:
    """Turns a sequence of serialised replies back into one run of bytes."""

    def __init__(
        self, replies: Iterator[bytes], moved: Callable[[int], object], attempt: ReadAttempt
    ) -> None:
        self._replies, self._moved, self._attempt = replies, moved, attempt
        # The current reply, where its unread data starts, and how much of that is left.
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
        if not self._left and len(rest) == 1:
            with suppress(DecodeError):
                closing = pb.ReadReply.FromString(rest[0])
                if closing.HasField("state"):
                    return decode_state(closing.state)
        raise ProtocolError("A rank sent more data than was asked for, or no closing state.")

    def _advance(self) -> None:
        self._attempt.check()
        self._reply = reply = next(self._replies, b"")
        # Parsing the reply would copy its data, which follows its head.
        head = _DATA_HEAD.match(reply)
        if head is None:
            raise ProtocolError("A rank sent less data than was asked for.")
        start = head.end()
        self._address, self._left = libc.address_of(reply) + start, len(reply) - start
        self._moved(self._left)

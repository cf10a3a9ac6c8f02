"""Routes on which the owner packs the bytes into Read replies.

That is gRPC, and the local route for memory that the kernel cannot copy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

import grpc

from spaces_client.link import translate
from spaces_client.moves import Move
from spaces_client.peer import OwnRank, Peer
from spaces_client.routes.base import Lane, Route, Run
from spaces_client.routes.scatter import Scatter
from spaces_protos import native, wire
from spaces_protos import spaces_pb2 as pb
from spaces_protos.errors import ProtocolError
from spaces_protos.manifest import decode_state
from spaces_protos.vectors import Vectors
from spaces_protos.words import State


class _Replies:
    """Turns a sequence of replies back into one run of bytes."""

    def __init__(self, replies: Iterator[bytes | State], run: Run) -> None:
        self._replies, self._run = replies, run
        self._reply = b""
        self._address = self._left = 0

    def fill(self, vectors: Vectors) -> None:
        for address, wanted in vectors.array.tolist():
            while wanted:
                if not self._left:
                    self._advance()
                count = min(wanted, self._left)
                native.copy_memory(address, self._address, count)
                address, wanted = address + count, wanted - count
                self._address, self._left = self._address + count, self._left - count

    def finish(self) -> State:
        rest = list(islice(self._replies, 2))
        if self._left or len(rest) != 1:
            raise ProtocolError("A rank sent more data than was asked for, or no closing state.")
        if isinstance(rest[0], State):
            return rest[0]
        closing = pb.ReadReply.FromString(rest[0])
        if not closing.HasField("state"):
            raise ProtocolError("A rank sent more data than was asked for.")
        return decode_state(closing.state)

    def _advance(self) -> None:
        self._run.check()
        reply = next(self._replies, b"")
        if isinstance(reply, State) or (start := wire.data_start(reply)) is None:
            raise ProtocolError("A rank sent less data than was asked for.")
        self._reply = reply
        self._address, self._left = native.address_of(reply) + start, len(reply) - start
        self._run.progress()


def _receive(replies: Iterator[bytes | State], scatter: Scatter, run: Run) -> State:
    source = _Replies(replies, run)
    scatter.receive(source.fill, run)
    return source.finish()


class GrpcRoute(Route):
    name = "grpc"

    @staticmethod
    def threads(nbytes: int) -> int:
        # Each stream buffers a window of its own.
        return 3

    def lanes(self, nbytes: int) -> int:
        return 1

    def prepare(self, moves: Sequence[Move]) -> Lane:
        regions = [pb.Region(**move.region._asdict()) for move in moves]
        request, scatter = pb.ReadRequest(regions=regions).SerializeToString(), Scatter(moves)

        def lane(run: Run) -> State:
            call = self.peer.link.read(request, run.op.remaining())
            try:
                with run.op.interrupted_by(call.cancel):
                    return _receive(call, scatter, run)
            except grpc.RpcError as error:
                run.op.check()
                # The call is its own exception, so its traceback would keep this frame alive.
                raise translate(error.with_traceback(None)) from None
            finally:
                call.cancel()

        return lane


class OwnRoute(Route):
    name = "local"
    waits = False

    def __init__(self, peer: Peer, own: OwnRank) -> None:
        super().__init__(peer)
        self._own = own

    def lanes(self, nbytes: int) -> int:
        return 1

    def prepare(self, moves: Sequence[Move]) -> Lane:
        regions, scatter = [move.region for move in moves], Scatter(moves)
        return lambda run: _receive(self._own.read(regions), scatter, run)

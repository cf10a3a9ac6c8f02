"""The grpc route, which always works: the owner packs the bytes into Read replies."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

import grpc

from spaces_client.directory.channel import translate
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.network.replies import receive_replies
from spaces_client.routes.network.route import NetworkRoute
from spaces_client.routes.network.scatter import Receiver
from spaces_core.errors import PeerUnavailableError
from spaces_core.manifest import PieceRegion, ReadTerms
from spaces_core.net.network import VERSION_KEY, process_name
from spaces_core.seqlock import State
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.operation import Operation
from spaces_protos import spaces_pb2 as pb


def _end_when_late(call: grpc.Call, op: Operation, ended: threading.Event) -> None:
    """gRPC's own deadline cannot move."""
    while op.remaining():
        if ended.wait(op.remaining()):
            return
    call.cancel()


class GrpcRoute(NetworkRoute[bytes]):
    name = "grpc"
    # A Ctrl-C inside gRPC's Python can stop the channel for good.
    interruptible = False

    @staticmethod
    def threads(nbytes: int) -> int:
        # Each stream buffers a window of its own.
        return 3

    def connection_count(self, nbytes: int) -> int:
        return 1

    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> bytes:
        message = pb.ReadRequest(**terms._asdict(), reader=process_name())
        for piece, (start, step, length) in regions:
            message.regions.add(piece=piece, start=start, step=step, length=length)
        return message.SerializeToString()

    def exchange(self, request: bytes, receiver: Receiver, attempt: ReadAttempt) -> State:
        op, ended = attempt.op, threading.Event()
        call = self.peer.channel.read(request, None if op.sliding else op.remaining())
        attempt.on_abort.append(call.cancel)
        try:
            if op.sliding:
                watch = partial(_end_when_late, call, op, ended)
                start_thread_soon(watch, "spaces-call", lambda _: None)
            with op.interrupted_by(call.cancel):
                for key, value in (call.initial_metadata() or ()) if receiver.live else ():
                    if key == VERSION_KEY:
                        attempt.saw(int(value))
                return receive_replies(call, receiver, attempt)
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

"""The grpc route, which always works: the owner packs the bytes into Read replies."""

from __future__ import annotations

import grpc

from spaces_client.locate.channel import translate
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import Derived, ReadAttempt, Route, TransferFn
from spaces_client.routes.replies import receive_replies
from spaces_client.routes.scatter import Scatter
from spaces_core.manifest import PieceRegion
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb


def _request(regions: list[PieceRegion]) -> bytes:
    message = pb.ReadRequest()
    for piece, (start, step, length) in regions:
        message.regions.add(piece=piece, start=start, step=step, length=length)
    return message.SerializeToString()


class GrpcRoute(Route):
    name = "grpc"
    # A Ctrl-C inside gRPC's Python can stop the channel for good.
    interruptible = False

    @staticmethod
    def threads(nbytes: int) -> int:
        # Each stream buffers a window of its own.
        return 3

    def task_count(self, nbytes: int) -> int:
        return 1

    def prepare(self, copies: Copies) -> TransferFn:
        request, scatter = (
            Derived(lambda records: _request(copies.regions(records))),
            Scatter(copies),
        )

        def transfer(attempt: ReadAttempt) -> State:
            call = self.peer.channel.read(request.of(attempt.records), attempt.op.remaining())
            attempt.on_abort.append(call.cancel)
            try:
                with attempt.op.interrupted_by(call.cancel):
                    return receive_replies(call, scatter, attempt)
            except grpc.RpcError as error:
                attempt.check()
                # The call is its own exception, so its traceback would keep this frame alive.
                raise translate(error.with_traceback(None)) from None
            finally:
                attempt.on_abort.remove(call.cancel)
                call.cancel()

        return transfer

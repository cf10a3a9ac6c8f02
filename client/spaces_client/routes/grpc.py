"""The grpc route, which always works: the owner packs the bytes into Read replies."""

from __future__ import annotations

from collections.abc import Sequence

import grpc

from spaces_client.locate.channel import translate
from spaces_client.plan.moves import Move
from spaces_client.routes.base import Lane, Route, Run
from spaces_client.routes.replies import receive_replies
from spaces_client.routes.scatter import Scatter
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb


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
                    return receive_replies(call, scatter, run)
            except grpc.RpcError as error:
                run.op.check()
                # The call is its own exception, so its traceback would keep this frame alive.
                raise translate(error.with_traceback(None)) from None
            finally:
                call.cancel()

        return lane

"""Registers a rank's memory with NIXL for as long as a reader has a lease on it.

A lease is a request whose bytes the reader takes by itself. It keeps its pieces' storages alive,
and its last call vouches for the bytes as the status after a stream's does.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from spaces_core import limits
from spaces_core.errors import LimitError, PeerUnavailableError, PieceGoneError
from spaces_core.manifest import ReadTerms
from spaces_core.net.nixl_agent import HOST, Agent, Allocation, has_rdma_device
from spaces_core.seqlock import State
from spaces_core.wording import warn
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import encode_state
from spaces_server.store.pieces import StoredPiece
from spaces_server.store.request import CheckedRequest
from spaces_server.store.store import RankStore
from spaces_server.store.usage import reader_name

# Over TCP, a read of freed memory crashes this process. So reads under way get this long to end.
_DRAIN_SECONDS = 1.0


class _Lease:
    def __init__(self, checked: CheckedRequest, before: State) -> None:
        self.checked, self.before, self.cleanup = checked, before, ExitStack()
        self.renew: Callable[[], None] = lambda: None
        self.expiry: asyncio.TimerHandle | None = None


def _allocation(piece: StoredPiece) -> Allocation:
    device = piece.storage.device
    if device.type not in ("cpu", "cuda"):
        raise PeerUnavailableError(f"NIXL cannot read the memory of {device}")
    return Allocation(
        piece.storage_address, piece.storage_bytes, HOST if piece.is_cpu else device.index
    )


class NixlService:
    """Lives on the server loop."""

    def __init__(self, store: RankStore) -> None:
        self._store, self._agent = store, Agent(serving=True)
        self._leases: dict[int, _Lease] = {}
        # How many leases each has, and the rank's version when it was registered.
        self._users: Counter[Allocation] = Counter()
        self._registered_at: dict[Allocation, int] = {}
        if not has_rdma_device():
            warn(
                "This host has no RDMA device, so the nixl route is emulated over TCP. That is "
                "slower than the stream route, and a reader that dies can crash this process."
            )

    def lease(self, request: pb.LeaseRequest) -> pb.LeaseReply:
        loop = asyncio.get_running_loop()
        self._store.usage.served(reader_name(request.reader), request.copied_bytes)
        reply = self._open(request) if request.pieces else pb.LeaseReply()
        if (lease := self._leases.get(request.lease)) is None:
            raise PieceGoneError("The lease has ended.")
        lease.renew()
        if lease.expiry is not None:
            lease.expiry.cancel()
        lease.expiry = loop.call_later(limits.LEASE_SECONDS, self._end, request.lease)
        try:
            reply.state.CopyFrom(encode_state(lease.checked.check(lease.before)))
        finally:
            if request.end:
                self._end(request.lease, drain=0)
        return reply

    def close(self) -> None:
        """The agent goes first, as its thread reads the memory."""
        self._agent.close()
        self._registered_at.clear()
        for lease in list(self._leases):
            self._end(lease, drain=0)

    def _open(self, request: pb.LeaseRequest) -> pb.LeaseReply:
        if len(self._leases) >= limits.MAX_CONNECTIONS or request.lease in self._leases:
            raise LimitError(f"Rank {self._store.rank} has no room for that lease on its memory.")
        checked = self._store.check_request((), ReadTerms(request.old), request.pieces)
        lease, allocations = (
            _Lease(checked, checked.check()),
            list(map(_allocation, checked.pieces)),
        )
        dropped = partial(asyncio.get_running_loop().call_soon_threadsafe, self._end, request.lease)
        with ExitStack() as cleanup:
            lease.renew = cleanup.enter_context(checked.holding(dropped))
            for allocation, piece in dict(zip(allocations, checked.pieces)).items():
                self._register(allocation, lease.before.version, live=not piece.geometry.frozen)
                cleanup.callback(self._release, allocation)
            metadata = self._agent.metadata(set(allocations))
            self._leases[request.lease], lease.cleanup = lease, cleanup.pop_all()
        return pb.LeaseReply(
            metadata=metadata,
            addresses=[piece.address for piece in checked.pieces],
            devices=[allocation.device for allocation in allocations],
        )

    def _register(self, allocation: Allocation, version: int, *, live: bool) -> None:
        # A registration is of pages, and an update may have put other pages at the same address.
        if live and self._registered_at.get(allocation, version) != version:
            del self._registered_at[allocation]
            self._agent.deregister(allocation)
        if allocation not in self._registered_at:
            self._agent.register(allocation)
            self._registered_at[allocation] = version
        self._users[allocation] += 1

    def _release(self, allocation: Allocation) -> None:
        self._users[allocation] -= 1
        if not self._users[allocation]:
            del self._users[allocation]
            if self._registered_at.pop(allocation, None) is not None:
                self._agent.deregister(allocation)

    def _end(self, lease_id: int, drain: float = _DRAIN_SECONDS) -> None:
        if (lease := self._leases.pop(lease_id, None)) is not None:
            if lease.expiry is not None:
                lease.expiry.cancel()
            lease.cleanup.close()
            if drain:
                asyncio.get_running_loop().call_later(drain, lambda kept: None, lease.checked)

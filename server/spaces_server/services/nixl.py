"""Registers a rank's memory with NIXL for as long as a reader has pinned it.

A NIXL read is a request whose bytes the reader takes by itself. It keeps the pieces' storages
alive, and its last call validates the bytes, as the second status does on the stream route. It ends
by itself once its reader has been silent for one ttl.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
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


@dataclass
class _OpenRead:
    checked: CheckedRequest
    before: State
    renew_pin: Callable[[], None]
    # Releases the pin and the registrations.
    cleanup: ExitStack
    expiry: asyncio.TimerHandle


def _allocation(piece: StoredPiece) -> Allocation:
    device = piece.storage.device
    if device.type not in ("cpu", "cuda"):
        raise PeerUnavailableError(f"NIXL cannot read the memory of {device}")
    index = HOST if piece.is_cpu else device.index
    return Allocation(piece.storage_address, piece.storage_bytes, index)


class NixlService:
    """Answers PinMemory. It lives on the server loop."""

    def __init__(self, store: RankStore) -> None:
        self._store, self._agent = store, Agent(serving=True)
        self._reads: dict[int, _OpenRead] = {}
        # How many reads use each allocation, and the rank's version when it was registered.
        self._users: Counter[Allocation] = Counter()
        self._registered_at: dict[Allocation, int] = {}
        if not has_rdma_device():
            warn(
                "This host has no RDMA device, so the nixl route is emulated over TCP. That is "
                "slower than the stream route, and a reader that dies can crash this process."
            )

    def pin(self, request: pb.PinMemoryRequest) -> pb.PinMemoryReply:
        self._store.usage.served(reader_name(request.reader), request.copied_bytes)
        reply = self._open(request) if request.pieces else pb.PinMemoryReply()
        read = self._reads.get(request.pin_id)
        if read is None:
            raise PieceGoneError("The pin has ended.")
        read.renew_pin()
        read.expiry.cancel()
        read.expiry = self._expire_later(request.pin_id)
        try:
            reply.state.CopyFrom(encode_state(read.checked.check(read.before)))
        finally:
            if request.end:
                self._end(request.pin_id, drain=0)
        return reply

    def close(self) -> None:
        # The agent goes first, as its thread reads the memory.
        self._agent.close()
        self._registered_at.clear()
        for pin_id in list(self._reads):
            self._end(pin_id, drain=0)

    def _open(self, request: pb.PinMemoryRequest) -> pb.PinMemoryReply:
        pin_id, loop = request.pin_id, asyncio.get_running_loop()
        if len(self._reads) >= limits.MAX_CONNECTIONS or pin_id in self._reads:
            raise LimitError(f"Rank {self._store.rank} has no room for that pin on its memory.")
        checked = self._store.check_request((), ReadTerms(request.old), request.pieces)
        before, allocations = checked.check(), list(map(_allocation, checked.pieces))
        on_drop = partial(loop.call_soon_threadsafe, self._end, pin_id)
        with ExitStack() as cleanup:
            renew = cleanup.enter_context(checked.pinned(on_drop))
            for allocation, piece in dict(zip(allocations, checked.pieces)).items():
                self._register(allocation, before.version, live=not piece.geometry.frozen)
                cleanup.callback(self._release, allocation)
            metadata = self._agent.metadata(set(allocations))
            expiry = self._expire_later(pin_id)
            self._reads[pin_id] = _OpenRead(checked, before, renew, cleanup.pop_all(), expiry)
        return pb.PinMemoryReply(
            metadata=metadata,
            addresses=[piece.address for piece in checked.pieces],
            devices=[allocation.device for allocation in allocations],
        )

    def _expire_later(self, pin_id: int) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(limits.PIN_TTL, self._end, pin_id)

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

    def _end(self, pin_id: int, drain: float = _DRAIN_SECONDS) -> None:
        """Deregister a read's memory, and keep that memory alive for `drain` seconds more."""
        read = self._reads.pop(pin_id, None)
        if read is not None:
            read.expiry.cancel()
            read.cleanup.close()
            if drain:
                asyncio.get_running_loop().call_later(drain, lambda kept: None, read.checked)

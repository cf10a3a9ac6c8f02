"""A route that wraps a network route, and shares a pull's transfers with other readers.

No relay is trusted to hold still. The first reader computes each part's checksum as the holder's
bytes arrive. The checksum travels down the chain apart from the bytes, which each relay sends from
its own destinations. So the bytes of a relay whose tensors have changed fail the check, and its
follower moves on to another source.

The holder says whom to follow. It groups readers by the ids of their pieces, which fix the version
of a snapshot. For live pieces it groups them by its own version too, and the bytes count only if it
is still at that version after the last part.
"""

from __future__ import annotations

import hashlib
import logging
import time
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from typing import Any
from weakref import ref

import msgpack
import torch
from zlib_ng.zlib_ng import crc32

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt, TransferFn
from spaces_client.routes.deltas import MAX_TASK_BYTES, Contents, Delivery, DeltaRoute, Parts
from spaces_client.routes.network.route import NetworkRoute, Receiver, scatter_of, wire_dtype
from spaces_client.routes.network.stream import Frame, StreamConnections
from spaces_client.routes.relay.node import RelayNode
from spaces_client.routes.relay.slow_relays import SlowRelayDetector, Verdict
from spaces_client.routes.staged import Fill
from spaces_core.device.staging import staging_buffer
from spaces_core.dtypes import CARRIERS
from spaces_core.errors import PeerUnavailableError, PieceGoneError, ProtocolError
from spaces_core.geometry.arrays import Ints
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_VECTORS, Vectors
from spaces_core.host.tensors import strided_view, torch_dtype
from spaces_core.limits import relay_part_bytes
from spaces_core.manifest import LAYOUT_ID, PIECE_ID, ReadTerms, Relay
from spaces_core.net import network
from spaces_core.net.credentials import Credentials
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_relay, decode_state
from spaces_protos.stream_frames import PART

_log = logging.getLogger("spaces.client")

# In reports, bytes from other readers count as a route of this name.
_ROUTE_NAME = "relay"
_SAMPLE_BYTES = 1 << 20
# Fewer bytes are not worth the call that finds a relay.
_MIN_BYTES = 16 << 10
_TASK_BYTES = 256 << 20


class RelayRoute(DeltaRoute):
    """Both deltas and full transfers come from another relay where the holder knows of one.

    Two readers can share a transfer only if they have planned the very same one. So this route
    divides copies in a way that depends on neither the machine nor the addresses in the holder.
    """

    def __init__(self, inner: NetworkRoute[Any], node: RelayNode) -> None:
        super().__init__(inner)
        self._node = node

    def groups(self, copies: Copies) -> Iterable[Copies]:
        groups = super().groups(copies)
        return [alike for group in groups for _, alike in group.grouped(lambda p: p.exact)]

    def split(self, copies: Copies, count: int, records: Ints) -> Iterable[Copies]:
        return copies.sorted(records[LAYOUT_ID, copies.pieces]).divide(count)

    def task_count(self, nbytes: int) -> int:
        return min(1 + nbytes // _TASK_BYTES, 4) + nbytes // MAX_TASK_BYTES

    def _prepare_in_full(self, copies: Copies) -> TransferFn:
        plain = super()._prepare_in_full(copies)
        if not _is_worth_sharing(copies):
            return plain
        parts = _WholeParts(copies)

        def transfer(attempt: ReadAttempt) -> State:
            return self._deliver(parts, attempt) if attempt.destinations.is_pull else plain(attempt)

        return transfer

    def _deliver(self, parts: Parts, attempt: ReadAttempt) -> State:
        if _is_worth_sharing(parts.copies):
            return RelayedDelivery(self._inner, parts, attempt, self._node).run()
        return super()._deliver(parts, attempt)


def port_of(relay: Relay, credentials: Credentials) -> StreamConnections:
    credentials = credentials.for_port(relay.address, relay.encrypted)
    return StreamConnections(network.split_address(relay.address), credentials, relay.incarnation)


def _is_worth_sharing(copies: Copies) -> bool:
    """A destination that converts what it gets has nothing to pass on."""
    return copies.nbytes >= _MIN_BYTES and copies.patterns[0].exact


class _WholeParts(Parts):
    """Parts that are the pieces' bytes themselves. It never changes, so attempts may share it."""

    def __init__(self, copies: Copies) -> None:
        terms = ReadTerms(dtype=wire_dtype(copies))
        super().__init__(copies, relay_part_bytes(copies.nbytes), terms)
        self._scatters = list(map(scatter_of, self.each))

    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        self._scatters[index](fill, attempt)

    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        scratch = attempt.destinations.buffers
        ranges = [
            _WrittenRange(pattern, attempt.tensors[dest_index], keep=dest_index in scratch)
            for pattern, dest_index in self.each[index].listed()
        ]
        return lambda: [written.view() for written in ranges]


class _WrittenRange:
    """Where a copy has landed. It keeps the destination alive only if it is told to `keep` it."""

    def __init__(self, pattern: CopyPattern, destination: torch.Tensor, *, keep: bool) -> None:
        self._kept = destination if keep else None
        storage, target = destination.untyped_storage(), pattern.target
        self._storage, self._extent = ref(storage), (storage.data_ptr(), storage.nbytes())
        start = int(destination.storage_offset()) * target.itemsize
        self._layout = target._replace(offset=start + target.offset)

    def view(self) -> torch.Tensor:
        storage = self._storage()
        if storage is None or (storage.data_ptr(), storage.nbytes()) != self._extent:
            raise PeerUnavailableError("it has let go of its tensors")
        return strided_view(storage, self._layout, torch_dtype(CARRIERS[self._layout.itemsize]))


class RelayedDelivery(Delivery):
    """One attempt to get some parts from other relays, and the rest from their holder."""

    def __init__(
        self, route: NetworkRoute[Any], parts: Parts, attempt: ReadAttempt, node: RelayNode
    ) -> None:
        super().__init__(route, parts, attempt)
        records, terms = attempt.records[:, parts.copies.pieces], parts.terms
        self._node, self._piece_ids = node, records[PIECE_ID].tolist()
        regions = [pattern.region for pattern, _ in parts.copies.listed()]
        # This names the transfer in every version, and the key names its bytes in this version.
        transfer = _digest(
            route.peer.rank, records[LAYOUT_ID].tolist(), regions, terms.dtype, terms.base is None
        )
        self._key = _digest(transfer, self._piece_ids, terms.base, len(parts.each))
        self._buffer = node.open(transfer, len(parts.each))
        self._detector = SlowRelayDetector(attempt.op.stall_timeout / 3, time.monotonic())
        # Whether the relay being followed has said anything, and whether it is sending a part.
        self._is_answered = self._is_in_part = False

    @cached_property
    def _private(self) -> torch.Tensor:
        return staging_buffer()

    def run(self) -> State:
        try:
            return self._follow_relays() or super().run()
        finally:
            self._buffer.end()

    def _follow_relays(self) -> State | None:
        """Give the holder's state once relays have sent all parts, or None if some are left."""
        state, source = self._find_source()
        # Relays that deliver nothing get this long, all together.
        patience = 2 * self._attempt.op.stall_timeout
        while source is not None and patience > 0 and not self._node.is_cut_off_from(source):
            started, first = time.monotonic(), self._next
            if self._node.is_blocklisted(source):
                self._node.note_source(source, "it could not be reached in the last minute")
            else:
                self._follow(source)
            if self._next == len(self._parts.each):
                return self._find_source(state)[0] if self._live else state
            if not self._attempt.op.remaining():
                raise PeerUnavailableError(f"the time ran out on its relay at {source.address}")
            state, source = self._find_source(state, failed=source.buffer_id)
            if self._next == first:
                patience -= time.monotonic() - started
        return None

    def _find_source(
        self, last: State | None = None, failed: int = 0
    ) -> tuple[State, Relay | None]:
        """Ask the holder whom to follow. `failed` is the id of a buffer that was of no use."""
        attempt, reader = self._attempt, self._node.relay._replace(buffer_id=self._buffer.id)
        request = pb.RelayRequest(
            key=self._key,
            pieces=set(self._piece_ids),
            old=attempt.old,
            reader=pb.Relay(**reader._asdict()),
            failed=failed,
            version=None if last is None else last.version,
        )
        reply = self._route.directory.call(self._route.peer, "FindRelay", request, attempt.op)
        state = decode_state(reply.state)
        if self._live:
            attempt.saw(state.version)
        return state, decode_relay(reply.source) if reply.HasField("source") else None

    def _follow(self, source: Relay) -> None:
        """Take parts from a relay until all have arrived, or it fails or is too slow."""
        attempt, started = self._attempt, time.monotonic()
        self._detector.restart(started)
        self._is_answered = False
        self._node.note_source(source)
        request = Frame({"buffer_id": source.buffer_id, "first": self._next})
        receiver = Receiver(self._receive_relayed, self._moved_by_relay, live=False)
        with closing(port_of(source, self._route.peer.channel.credentials)) as port:
            try:
                port.exchange(request, receiver, attempt)
            except (PeerUnavailableError, ProtocolError) as error:
                attempt.check()
                is_silent = time.monotonic() - started >= attempt.op.stall_timeout
                cause = port.refusal or error
                self._node.note_source(source, str(cause))
                if port.refusal or (is_silent and not self._is_answered):
                    self._node.blocklist(source)
                    _log.warning("Cannot reach the relay at %s: %s.", source.address, cause)
                else:
                    _log.debug("Leaving the relay at %s: %s.", source.address, cause)

    def _receive(self, index: int, fill: Fill, expected: int | None = None) -> None:
        """Take a part from the holder, or from a relay that has sent the `expected` checksum."""
        checksum = 0

        def fill_and_sum(vectors: Vectors) -> None:
            nonlocal checksum
            fill(vectors)
            for address, size in vectors.array.tolist():
                checksum = crc32(libc.memory_at(address, size), checksum)

        def through_private(vectors: Vectors) -> None:
            # The user may write the destinations, so the first checksum is of a private copy.
            private = self._private.data_ptr()
            while True:
                first = vectors.before(self._private.nbytes)
                fill_and_sum(Vectors.one(private, first.nbytes))
                libc.scatter(private, first)
                if first is vectors:
                    return
                vectors = vectors.after(first.nbytes)

        super()._receive(index, through_private if expected is None else fill_and_sum)
        if expected not in (None, checksum):
            raise PeerUnavailableError("its tensors have changed")
        self._buffer.add(index, checksum, self._parts.contents(index, self._attempt))

    def _receive_relayed(self, fill: Fill) -> None:
        """Each header announces either a part or, as a heartbeat, that none has arrived yet."""
        self._is_answered, header = True, bytearray(PART.size)
        vectors = libc.vectors_of(header)
        while self._next < len(self._parts.each):
            self._is_in_part = False
            fill(vectors)
            self._is_in_part, hops, checksum = PART.unpack(header)
            self._detector.heard(hops, time.monotonic())
            if self._is_in_part:
                self._receive(self._next, fill, checksum)
                filled = self._finish(self._next, _ROUTE_NAME)
                if self._parts.terms.base is not None:
                    # A delta is judged by the bytes that it stands for.
                    self._leave_if_slow(filled)

    def _moved(self, nbytes: int) -> None:
        self._buffer.mark_alive(0)
        super()._moved(nbytes)

    def _moved_by_relay(self, nbytes: int) -> None:
        # A heartbeat is no progress.
        if self._is_in_part:
            self._report(_ROUTE_NAME, nbytes, 0)
        self._buffer.mark_alive(self._detector.hops(time.monotonic()))
        self._leave_if_slow(nbytes)

    def _leave_if_slow(self, nbytes: int) -> None:
        verdict = self._detector.moved(nbytes, time.monotonic())
        if verdict is Verdict.SAMPLE:
            self._detector.sampled(self._holders_rate(), time.monotonic())
        elif verdict is Verdict.LEAVE:
            raise PeerUnavailableError("it is much slower than the holder")

    def _holders_rate(self) -> float:
        """Time a sample from the holder. Gives bytes a second, or 0 if it cannot deliver."""
        largest = max(self._parts.each, key=lambda part: part.nbytes)
        sample = next(largest.steps(lambda p: (p.nbytes, 1), (_SAMPLE_BYTES, MAX_VECTORS)))
        waste, started = bytearray(sample.nbytes), time.monotonic()
        terms = ReadTerms(dtype=self._parts.terms.dtype)
        try:
            self._ask([sample], terms, lambda fill: fill(libc.vectors_of(waste)))
        except (PeerUnavailableError, PieceGoneError):
            return 0.0
        return len(waste) / (time.monotonic() - started)


def _digest(*fields: object) -> bytes:
    return hashlib.blake2b(msgpack.packb(fields), digest_size=16).digest()

"""Takes a transfer's parts from another reader that wants the same, and passes them on.

No relay is trusted to hold still. The first reader computes each part's checksum as the owner's
bytes arrive. That travels down the chain apart from the bytes, which each relay sends from its
own destinations. So a relay whose tensors have changed fails the check, and its follower moves on.

The owner says whom to follow. It groups readers by the ids of the pieces, which fix the version of
a snapshot, and for live pieces by its version too. Those count only if it is still at that version
after the last part.
"""

from __future__ import annotations

import hashlib
import logging
import time
from contextlib import closing
from functools import cached_property

import msgpack
import torch
from zlib_ng.zlib_ng import crc32

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.routes.base import ByteCounts, ReadAttempt
from spaces_client.routes.network.parts import AskOwner, Delivery, Parts
from spaces_client.routes.network.scatter import Fill, Receiver
from spaces_client.routes.network.stream_connection import Frame, StreamConnections
from spaces_client.routes.relay.buffer import RelayBuffers
from spaces_client.routes.relay.slow_relays import SlowRelayDetector, Verdict
from spaces_core.device.staging import staging_buffer
from spaces_core.errors import PeerUnavailableError, PieceGoneError, ProtocolError
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_VECTORS, Vectors
from spaces_core.manifest import LAYOUT_ID, PIECE_ID, ReadTerms, Relay
from spaces_core.net import network
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_relay, decode_state
from spaces_protos.stream_frames import PART

_log = logging.getLogger("spaces.client")

_SAMPLE_BYTES = 1 << 20


class RelayedDelivery(Delivery):
    def __init__(
        self,
        parts: Parts,
        ask: AskOwner,
        attempt: ReadAttempt,
        tally: ByteCounts,
        directory: Directory,
        owner: Peer,
        offers: RelayBuffers,
    ) -> None:
        super().__init__(parts, ask, attempt, tally)
        self._directory, self._owner, self._offers = directory, owner, offers
        entries, self._ids = attempt.records[[LAYOUT_ID, PIECE_ID]][:, parts.copies.pieces].tolist()
        regions = [pattern.region for pattern, _ in parts.copies.listed()]
        place = _digest(owner.rank, entries, regions, parts.terms.dtype, parts.terms.base is None)
        self._key = _digest(place, self._ids, parts.terms.base, len(parts.each))
        self._offer = offers.open(place, len(parts.each))
        self._pace = SlowRelayDetector(attempt.op.stall_timeout / 3, time.monotonic())
        # Whether the relay that it follows has said anything yet, and is sending a part's bytes.
        self._is_answered = self._is_in_part = False

    @cached_property
    def _private(self) -> torch.Tensor:
        return staging_buffer()

    def run(self) -> State:
        try:
            return self._run()
        finally:
            self._offer.end()

    def _run(self) -> State:
        state, source = self._find_source()
        # Relays that cannot be reached get this long, all together.
        patience = 2 * self._attempt.op.stall_timeout
        while source is not None and patience > 0 and not self._offers.is_cut_off_from(source):
            started, first = time.monotonic(), self._next
            if self._follow(source):
                return self._find_source(state)[0] if self._live else state
            if not self._attempt.op.remaining():
                raise PeerUnavailableError(f"the time ran out on its relay at {source.address}")
            state, source = self._find_source(state, failed=source.offer)
            patience -= time.monotonic() - started if self._next == first else 0
        return super().run()

    def _find_source(
        self, last: State | None = None, failed: int = 0
    ) -> tuple[State, Relay | None]:
        attempt, reader = self._attempt, self._offers.relay._replace(offer=self._offer.id)
        request = pb.RelayRequest(
            key=self._key,
            pieces=set(self._ids),
            old=attempt.old,
            reader=pb.Relay(**reader._asdict()),
            failed=failed,
            version=None if last is None else last.version,
        )
        reply = self._directory.call(self._owner, "FindRelay", request, attempt.op)
        state = decode_state(reply.state)
        if self._live:
            attempt.saw(state.version)
        return state, decode_relay(reply.source) if reply.HasField("source") else None

    def _follow(self, source: Relay) -> bool:
        """Gives whether all the parts are there now."""
        if self._offers.is_blocklisted(source):
            return False
        attempt, started = self._attempt, time.monotonic()
        self._pace.restart(started)
        self._is_answered = False
        request = Frame({"offer": source.offer, "first": self._next})
        receiver = Receiver(self._receive_relayed, self._moved_by_relay, live=False)
        address = network.split_address(source.address)
        credentials = self._owner.channel.credentials
        with closing(StreamConnections(address, credentials, source.incarnation)) as port:
            try:
                port.exchange(request, receiver, attempt)
            except (PeerUnavailableError, ProtocolError) as error:
                attempt.check()
                is_silent = time.monotonic() - started >= attempt.op.stall_timeout
                if port.refusal or (is_silent and not self._is_answered):
                    self._offers.blocklist(source)
                    _log.warning(
                        "Cannot reach the relay at %s: %s.", source.address, port.refusal or error
                    )
                else:
                    _log.debug("Leaving the relay at %s: %s.", source.address, error)
        return self._next == len(self._parts.each)

    def _receive(self, index: int, fill: Fill) -> None:
        """From the owner. The checksum is of a private copy, as the destinations may be written."""
        checksum, private = 0, self._private.data_ptr()

        def fill_and_sum(vectors: Vectors) -> None:
            nonlocal checksum
            while True:
                first = vectors.before(self._private.nbytes)
                fill(landed := Vectors.one(private, first.nbytes))
                checksum = _crc_of(landed, checksum)
                libc.scatter(private, first)
                if first is vectors:
                    return
                vectors = vectors.after(first.nbytes)

        super()._receive(index, fill_and_sum)
        self._offer.add(index, checksum, self._parts.contents(index, self._attempt))

    def _receive_checked(self, index: int, fill: Fill, expected: int) -> None:
        checksum = 0

        def fill_and_sum(vectors: Vectors) -> None:
            nonlocal checksum
            fill(vectors)
            checksum = _crc_of(vectors, checksum)

        super()._receive(index, fill_and_sum)
        if checksum != expected:
            raise PeerUnavailableError("its tensors have changed")
        self._offer.add(index, checksum, self._parts.contents(index, self._attempt))

    def _receive_relayed(self, fill: Fill) -> None:
        self._is_answered, header = True, bytearray(PART.size)
        vectors = libc.vectors_of(header)
        while (index := self._next) < len(self._parts.each):
            self._is_in_part = False
            fill(vectors)
            self._is_in_part, hops, checksum = PART.unpack(header)
            self._pace.heard(hops, time.monotonic())
            if self._is_in_part:
                self._receive_checked(index, fill, checksum)
                self._tally.filled_by_relays += (filled := self._finish(index))
                if self._parts.terms.base is not None:
                    # A delta has to keep up with the bytes that it stands for.
                    self._keep_pace(filled)

    def _moved(self, nbytes: int) -> None:
        self._offer.mark_alive(0)
        super()._moved(nbytes)

    def _moved_by_relay(self, nbytes: int) -> None:
        # A heartbeat is no progress.
        if self._is_in_part:
            self._tally.from_relays += nbytes
            self._attempt.progress(nbytes, 0)
        self._offer.mark_alive(self._pace.hops(time.monotonic()))
        self._keep_pace(nbytes)

    def _keep_pace(self, nbytes: int) -> None:
        verdict = self._pace.moved(nbytes, time.monotonic())
        if verdict is Verdict.SAMPLE:
            self._pace.sampled(self._owners_rate(), time.monotonic())
        elif verdict is Verdict.LEAVE:
            raise PeerUnavailableError("it is much slower than the owner")

    def _owners_rate(self) -> float:
        """In bytes a second, or 0 if it cannot deliver any more."""
        limits = _SAMPLE_BYTES, MAX_VECTORS
        largest = max(self._parts.each, key=lambda part: part.nbytes)
        sample = next(largest.steps(lambda pattern: (pattern.nbytes, 1), limits))
        waste, started = bytearray(sample.nbytes), time.monotonic()
        receiver = Receiver(lambda fill: fill(libc.vectors_of(waste)), self._moved, self._live)
        try:
            self._ask([sample], ReadTerms(dtype=self._parts.terms.dtype), receiver, self._attempt)
        except (PeerUnavailableError, PieceGoneError):
            return 0.0
        return len(waste) / (time.monotonic() - started)


def _crc_of(vectors: Vectors, checksum: int) -> int:
    for address, size in vectors.array.tolist():
        checksum = crc32(libc.memory_at(address, size), checksum)
    return checksum


def _digest(*fields: object) -> bytes:
    return hashlib.blake2b(msgpack.packb(fields), digest_size=16).digest()

"""What the routes have in common on which the owner sends the bytes that it is asked for.

Only these take deltas and use relays.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Generic, TypeVar

import numpy as np

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ByteCounts, IdentityCache, ReadAttempt, Route, TransferFn
from spaces_client.routes.network.deltas import DeltaParts, takes_delta
from spaces_client.routes.network.parts import Delivery, Parts, WholeParts
from spaces_client.routes.network.scatter import Receiver, Scatter, wire_dtype
from spaces_client.routes.relay.buffer import RelayBuffers
from spaces_client.routes.relay.route import RelayedDelivery
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import LAYOUT_ID, PieceRegion, ReadTerms
from spaces_core.seqlock import State
from spaces_protos.deltas import MAX_REGION_BYTES

Request = TypeVar("Request")

# Fewer bytes are not worth the call that finds a relay.
_RELAYED_FROM = 16 << 10
_RELAYED_TASK_BYTES = 256 << 20
# Cut into parts, a longer task could pass the limit on a request's regions.
_MAX_TASK_BYTES = 64 << 30


class NetworkRoute(Route, Generic[Request]):
    """A reader that is a relay has `offers`."""

    def __init__(self, peer: Peer, directory: Directory, offers: RelayBuffers | None) -> None:
        super().__init__(peer)
        self.directory = directory
        self.offers = offers

    @abstractmethod
    def connection_count(self, nbytes: int) -> int: ...

    @abstractmethod
    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> Request: ...

    @abstractmethod
    def exchange(self, request: Request, receiver: Receiver, attempt: ReadAttempt) -> State: ...

    def ask(
        self, copies: Sequence[Copies], terms: ReadTerms, receiver: Receiver, attempt: ReadAttempt
    ) -> State:
        regions = [region for some in copies for region in some.regions(attempt.records)]
        return self.exchange(
            self.encode(regions, terms._replace(old=attempt.old)), receiver, attempt
        )

    def task_count(self, nbytes: int) -> int:
        # Relays share only equal tasks, so theirs must not depend on the machine.
        relayed = min(1 + nbytes // _RELAYED_TASK_BYTES, 4)
        count = self.connection_count(nbytes) if self.offers is None else relayed
        return count + nbytes // _MAX_TASK_BYTES

    def groups(self, copies: Copies) -> Iterable[Copies]:
        groups = [some.narrowed() for some in copies.grouped(lambda p: p.narrowed)]
        if self.offers is None:
            return groups
        return [some for group in groups for some in group.grouped(lambda p: p.exact)]

    def split(self, copies: Copies, parts: int, records: Ints) -> Iterable[Copies]:
        if self.offers is None:
            return super().split(copies, parts, records)
        return copies.sorted(records[LAYOUT_ID, copies.pieces]).divide(parts)

    def prepare(self, copies: Copies) -> TransferFn:
        return _NetworkTransfer(self, copies)


class _NetworkTransfer(Generic[Request]):
    def __init__(self, route: NetworkRoute[Request], copies: Copies) -> None:
        self._route, self._copies = route, copies
        self._requests = [IdentityCache(partial(self._encode, old)) for old in (False, True)]
        self._scatter, self._live = Scatter(copies), copies.has_live
        self._has_deltas = any(map(takes_delta, copies.patterns))

    def __call__(self, attempt: ReadAttempt) -> State:
        if attempt.base is not None and self._has_deltas and self._route.peer.access.makes_deltas:
            return self._with_deltas(attempt, attempt.base)
        if self._is_relayed(self._copies, attempt):
            return self._deliver(self._whole, attempt)
        receiver = Receiver(partial(self._scatter.receive, attempt), attempt.progress, self._live)
        request = self._requests[attempt.old].of(attempt.records)
        return self._route.exchange(request, receiver, attempt)

    @cached_property
    def _whole(self) -> WholeParts:
        return WholeParts(self._copies)

    @cached_property
    def _blocks(self) -> Copies:
        return self._copies.cut(MAX_REGION_BYTES)

    def _encode(self, old: bool, records: Ints) -> Request:
        terms = ReadTerms(old, wire_dtype(self._copies))
        return self._route.encode(self._copies.regions(records), terms)

    def _with_deltas(self, attempt: ReadAttempt, base: int) -> State:
        """Then the bytes of the blocks that got no delta, or did not hold its base."""
        blocks = self._blocks
        filled, tried = np.zeros(len(blocks), bool), blocks.each(takes_delta) > 0
        state = self._deliver(deltas := DeltaParts(blocks[tried], base), attempt)
        filled[tried] = deltas.filled
        if filled.all():
            return state
        return self._deliver(WholeParts(blocks[~filled]) if filled.any() else self._whole, attempt)

    def _is_relayed(self, copies: Copies, attempt: ReadAttempt) -> bool:
        """A destination that converts what it gets has nothing to pass on."""
        wanted = self._route.offers is not None and attempt.is_pull
        return wanted and copies.nbytes >= _RELAYED_FROM and copies.patterns[0].exact

    def _deliver(self, parts: Parts, attempt: ReadAttempt) -> State:
        route, tally = self._route, attempt.tallies.setdefault(self, ByteCounts())
        if route.offers is None or not self._is_relayed(parts.copies, attempt):
            return Delivery(parts, route.ask, attempt, tally).run()
        return RelayedDelivery(
            parts, route.ask, attempt, tally, route.directory, route.peer, route.offers
        ).run()

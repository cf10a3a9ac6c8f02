"""What the stream and grpc routes share: the holder packs and sends the requested bytes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.lowering import STEP_BYTES, IdentityCache, Limit, lower
from spaces_client.routes.staged import Fill, UnpackBatch, staged_bytes
from spaces_core.device.staging import SOCKET_STAGING_BYTES, STAGING_BYTES
from spaces_core.geometry.arrays import Ints
from spaces_core.host.iovec import MAX_VECTORS, MIN_RUN, Ranges
from spaces_core.manifest import PieceRegion, ReadTerms
from spaces_core.seqlock import State

Request = TypeVar("Request")
# Takes the next packed bytes from the `Fill`, and puts them into the attempt's destinations.
Scatter = Callable[[Fill, ReadAttempt], None]


class Receiver(NamedTuple):
    """Takes the bytes of one answer."""

    receive: Callable[[Fill], None]
    # Called with the number of bytes as they arrive, and with 0 while none do.
    moved: Callable[[int], object]
    # Whether the bytes are those of live pieces.
    live: bool


def wire_dtype(copies: Copies) -> str:
    """The dtype to which the holder is to convert a task's pieces, or "" for none."""
    return next((p.narrowed for p in copies.patterns if p.exact), "")


def _vectored(copies: Copies) -> Scatter:
    ranges = Ranges.of([pattern.target_runs for pattern in copies.patterns], copies.which)
    vectors = IdentityCache(ranges.of_items(copies.dest_indices).at)
    return lambda fill, attempt: fill(vectors.of(attempt.addresses))


def _staged(copies: Copies) -> Scatter:
    return UnpackBatch(copies, [pattern.source.packed() for pattern in copies.patterns]).receive


def _staged_cost(pattern: CopyPattern) -> tuple[int, int]:
    return staged_bytes(pattern.nbytes), 1


_LIMITS = [
    Limit(
        _vectored,
        (STEP_BYTES, MAX_VECTORS),
        cost=lambda pattern: (pattern.nbytes, pattern.target_runs.number),
        takes=lambda pattern: pattern.raw and pattern.target_runs.reach(MIN_RUN),
    ),
    Limit(_staged, (STAGING_BYTES, MAX_VECTORS), _staged_cost, lambda pattern: pattern.device < 0),
    Limit(_staged, (SOCKET_STAGING_BYTES, MAX_VECTORS), _staged_cost),
]


def scatter_of(copies: Copies) -> Scatter:
    steps = lower(copies, _LIMITS, in_order=True)

    def scatter(fill: Fill, attempt: ReadAttempt) -> None:
        for step, _ in steps:
            step(fill, attempt)

    return scatter


class NetworkRoute(Route, Generic[Request]):
    """A subclass says how a request is encoded, and how it and its answer travel."""

    @abstractmethod
    def encode(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> Request: ...

    @abstractmethod
    def exchange(self, request: Request, receiver: Receiver, attempt: ReadAttempt) -> State:
        """Send a request, hand the answer's bytes to the receiver, and give the closing state."""

    def groups(self, copies: Copies) -> Iterable[Copies]:
        # A request can ask for only one conversion.
        return [group.narrowed() for _, group in copies.grouped(lambda p: p.narrowed)]

    def prepare(self, copies: Copies) -> TransferFn:
        def encode(old: bool, records: Ints) -> Request:
            return self.encode(copies.regions(records), ReadTerms(old, wire_dtype(copies)))

        requests = {old: IdentityCache(partial(encode, old)) for old in (False, True)}
        scatter, live, nbytes = scatter_of(copies), copies.has_live, copies.nbytes

        def transfer(attempt: ReadAttempt) -> State:
            receiver = Receiver(lambda fill: scatter(fill, attempt), attempt.progress, live)
            state = self.exchange(requests[attempt.old].of(attempt.records), receiver, attempt)
            attempt.count(self, nbytes)
            return state

        return transfer

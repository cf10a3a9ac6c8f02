"""A route that writes nothing. It compares the destinations with checksums from their holder.

A checksum covers one region of a piece, in the piece's memory order and after the cast that a copy
would make. The reader brings its own elements into that order, so the layouts need not be alike.

The requests go over gRPC. A rank answers all of those on one thread, so any number of readers
that verify at once take no more than that thread from it.
"""

from __future__ import annotations

import numpy as np
import torch

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.network.grpc import GrpcRoute
from spaces_client.routes.network.route import Receiver
from spaces_client.routes.staged import Fill, target_of, with_flags
from spaces_core import limits
from spaces_core.device.checksums import crc_at, crcs_of
from spaces_core.dtypes import dtype_name
from spaces_core.geometry.arrays import Ints
from spaces_core.host import libc
from spaces_core.manifest import ReadTerms
from spaces_core.seqlock import State

_REGION_BYTES = 8 << 20
# The most bytes and regions in a request. Between two requests, the read's pins are renewed.
_REQUEST = limits.MAX_CHECKSUM_BYTES // 2, 4096


class ChecksumRoute(Route):
    name = "checksums"
    interruptible = GrpcRoute.interruptible
    max_threads = 8

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        self._grpc = GrpcRoute(peer, directory)

    def prepare(self, copies: Copies) -> TransferFn:
        blocks = copies.cut(_REGION_BYTES)

        def transfer(attempt: ReadAttempt) -> State:
            # A request can ask for only one cast.
            for cast, alike in _by_cast(blocks, attempt):
                for step in alike.steps(lambda p: (p.nbytes, 1), _REQUEST):
                    state = self._compare(step, cast, attempt)
            return state

        return transfer

    def _compare(self, step: Copies, cast: str, attempt: ReadAttempt) -> State:
        assert attempt.destinations.differing is not None
        differing = attempt.destinations.differing.setdefault(attempt, set())

        def receive(fill: Fill) -> None:
            # The holder is at work on its own checksums meanwhile.
            crcs, theirs = _own_crcs(step, bool(cast), attempt), bytearray(4 * len(step))
            fill(libc.vectors_of(theirs))
            differing.update(step.dest_indices[np.frombuffer(theirs, "<u4") != crcs].tolist())

        terms = ReadTerms(attempt.old, cast, checksums=True)
        request = self._grpc.encode(step.regions(attempt.records), terms)
        receiver = Receiver(receive, lambda nbytes: attempt.progress(nbytes, 0), step.has_live)
        state = self._grpc.exchange(request, receiver, attempt)
        attempt.count(self._grpc, 4 * len(step))
        return state


def _by_cast(copies: Copies, attempt: ReadAttempt) -> list[tuple[str, Copies]]:
    """The copies with each dtype to which they cast, or "" for none."""
    if all(pattern.exact for pattern in copies.patterns):
        return [("", copies)]
    dtypes = np.array([dtype_name(attempt.tensors[at].dtype) for at in copies.dest_indices])
    own = np.array([pattern.geometry.dtype for pattern in copies.patterns])[copies.which]
    casts = np.where(dtypes == own, "", dtypes)
    return [(cast, copies[casts == cast]) for cast in np.unique(casts).tolist()]


def _own_crcs(step: Copies, were_cast: bool, attempt: ReadAttempt) -> Ints:
    """A run of host memory is read by its address, as a view of it would cost more than its CRC."""
    is_run = step.each(lambda pattern: pattern.raw and pattern.target_runs.number == 1) > 0
    starts = attempt.addresses[step.dest_indices] + step.each(lambda p: p.target.offset)
    views = [_as_stored(pattern, attempt.tensors[at]) for pattern, at in step[~is_run].listed()]
    crcs = np.empty(len(step), np.int64)
    crcs[is_run] = list(map(crc_at, starts[is_run].tolist(), step.sizes[is_run].tolist()))
    crcs[~is_run] = crcs_of(views, were_cast=were_cast)
    return crcs


def _as_stored(pattern: CopyPattern, destination: torch.Tensor) -> torch.Tensor:
    """The elements that a copy would write, as the holder stores them."""
    return with_flags(target_of(pattern, destination), pattern.geometry)

"""The direct route: the kernel copies from the holder's memory.

Within one process, the same copy is reported as the local route. The mapped route uses
`VectoredRead` and `StagedRead` too, for many short copies out of its mappings.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from google.protobuf.message import DecodeError

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.board import BoardReader
from spaces_client.routes.lowering import STEP_BYTES, IdentityCache, Limit, lower
from spaces_client.routes.one_sided import OTHER_HOST, OneSidedRoute, OneSidedTransfer, Sources
from spaces_client.routes.staged import spanned_batch, spanned_cost
from spaces_core.board import MANIFEST_SLOT
from spaces_core.device.staging import STAGING_BYTES
from spaces_core.errors import PeerUnavailableError, SpacesError, storage_moved
from spaces_core.geometry.arrays import Ints
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_GAP, MAX_VECTORS, MIN_RUN, Ranges, Vectors
from spaces_core.manifest import ADDRESS, Geometry
from spaces_core.net import network
from spaces_core.net.obstacles import NO_PROCESS_VM_READV, NOT_SERVED, Obstacle
from spaces_core.seqlock import WORDS, State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest

# Receives the gaps that are read along with their neighbours. Nothing reads it.
_waste = bytearray(MAX_GAP)
_WASTE_ADDRESS = libc.address_of(_waste)

# Each copy is charged a local vector for the gap before it, which a step's first copy never has.
VECTORED_BUDGET = STEP_BYTES, MAX_VECTORS, MAX_VECTORS + 1
STAGED_BUDGET = STAGING_BYTES, MAX_VECTORS


def vectored_cost(pattern: CopyPattern) -> tuple[int, int, int]:
    """A copy's bytes, remote vectors and local vectors."""
    return pattern.nbytes, pattern.source_runs.number, pattern.target_runs.number + 1


class VectoredRead:
    """One call of process_vm_readv. It keeps its vectors for the last `kept` sets of records."""

    def __init__(self, copies: Copies, kept: int = 1) -> None:
        there = Ranges.of([pattern.source_runs for pattern in copies.patterns], copies.which)
        here = Ranges.of([pattern.target_runs for pattern in copies.patterns], copies.which)
        local_of = None
        if len(copies) > 1:
            local_of = here.items.searchsorted(there.items)
            local_of[1:][there.items[1:] == there.items[:-1]] = 0
        there, here = there.of_items(copies.pieces), here.of_items(copies.dest_indices)
        self._vectors = IdentityCache(partial(_vectors, there, here, local_of), kept)

    def __call__(self, pid: int, attempt: ReadAttempt, records: Ints | None = None) -> None:
        """Read the pieces at the addresses in `records`, which by default are the attempt's."""
        local, remote = self._vectors.of(attempt.records if records is None else records)
        libc.read_process(pid, local.of(attempt.addresses), remote)


def _vectors(
    there: Ranges, here: Ranges, local_of: Ints | None, records: Ints
) -> tuple[IdentityCache[Vectors], Vectors]:
    """Give the local vectors, as a function of the destinations' addresses, and the remote ones.

    Copies that are neighbours in the holder's memory share a remote vector, and the gap between two
    gets a local vector of its own. For each remote run, `local_of` has the local run that begins
    the same copy, or 0 if the remote run does not begin a copy.
    """
    if local_of is None:
        return IdentityCache(here.at), there.at(records[ADDRESS])
    starts = records[ADDRESS][there.items] + there.offsets
    ends, gaps = starts + there.sizes, starts.copy()
    gaps[1:] -= ends[:-1]
    # As unsigned numbers, negative gaps are too long.
    joins = (gaps.view(np.uint64) <= MAX_GAP) & (local_of > 0)
    (firsts,), (wasted,) = (~joins).nonzero(), (gaps * joins).nonzero()
    remote = Vectors.of(starts[firsts], np.maximum.reduceat(ends, firsts) - starts[firsts])
    blank = np.zeros((len(here.items) + len(wasted), 2), np.int64)
    blank[:, 0] = _WASTE_ADDRESS
    blank[local_of[wasted] + np.arange(len(wasted)), 1] = gaps[wasted]
    (useful,) = (blank[:, 1] == 0).nonzero()
    blank[useful, 1] = here.sizes

    def local(addresses: Ints) -> Vectors:
        array = blank.copy()
        array[useful, 0] = addresses[here.items] + here.offsets
        return Vectors(array, remote.nbytes)

    return IdentityCache(local), remote


class StagedRead:
    """Like `VectoredRead`, but the bytes go into a buffer, and torch copies them out of it."""

    def __init__(self, copies: Copies, kept: int = 1) -> None:
        self._batch, spans = spanned_batch(copies)
        there = spans.of_items(copies.pieces)
        self._remote = IdentityCache(lambda records: there.at(records[ADDRESS]), kept)

    def __call__(self, pid: int, attempt: ReadAttempt, records: Ints | None = None) -> None:
        there = self._remote.of(attempt.records if records is None else records)
        self._batch.receive(lambda here: libc.read_process(pid, here, there), attempt)


# A remote vector costs about fifteen local ones, so shorter runs are read with their gaps.
_MIN_REMOTE_RUN = 2048

_FIX = "Check that the rank runs, and share the PID and network namespaces of its container."
_OTHER_NAMESPACE = Obstacle(
    "it is in another PID namespace",
    "Share the PID and network namespaces of the rank's container, as its user.",
)
_OTHER_PROCESS = Obstacle("it has closed, or its PID belongs to another process", _FIX)
_BY_ERRNO = {
    errno.EPERM: Obstacle(
        "the kernel does not let this process read that one (Yama, seccomp or another user); "
        "SPACES_ALLOW_PTRACE=1 on the holder lifts Yama's part",
        "Run as the rank's user, and start the rank with SPACES_ALLOW_PTRACE=1.",
    ),
    errno.ENOSYS: NO_PROCESS_VM_READV,
    errno.ESRCH: Obstacle("its process is gone", _FIX),
}

# Copies from the process with this PID.
_Step = Callable[[int, ReadAttempt], None]


def _has_long_runs(pattern: CopyPattern) -> bool:
    if not pattern.raw or pattern.most_runs == 1:
        return pattern.raw
    return pattern.source_runs.reach(_MIN_REMOTE_RUN) and pattern.target_runs.reach(MIN_RUN)


_LIMITS: list[Limit[_Step]] = [
    Limit(VectoredRead, VECTORED_BUDGET, vectored_cost, _has_long_runs),
    Limit(StagedRead, STAGED_BUDGET, spanned_cost),
]


class DirectRoute(OneSidedRoute):
    """It also serves as the peer's `memory`, through which others look at the rank with no call."""

    name, fix = "direct", _FIX
    restriction = "it carries only host memory"

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        self.name = "direct" if peer.own is None else "local"
        self.pid, self.board = peer.access.pid, BoardReader(peer)
        self._seqlock = Vectors.one(peer.access.words, WORDS.size)

    @classmethod
    def probe(cls, peer: Peer, directory: Directory) -> Route | Obstacle:
        if peer.own is None and peer.member.host != directory.host:
            return OTHER_HOST
        if not peer.access.pid:
            return NOT_SERVED
        if peer.access.pid_namespace != network.pid_namespace():
            return _OTHER_NAMESPACE
        route = cls(peer, directory)
        if route.peek_state() is not None:
            peer.memory = route
        return route.closed or route

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        return self.closed is None and geometry.direct

    def prepare(self, copies: Copies) -> TransferFn:
        return _DirectTransfer(self, copies)

    def peek_state(self) -> State | None:
        """Read the holder's seqlock. If that fails, the route closes for good."""
        if self.closed is not None:
            return None
        try:
            raw = libc.peek(self.pid, self._seqlock)
        except OSError as error:
            self.closed = _BY_ERRNO.get(error.errno or 0, _OTHER_PROCESS)
            return None
        incarnation, sequence, free_count, manifest_version = WORDS.unpack(raw)
        if incarnation != self.peer.member.incarnation:
            self.closed = _OTHER_PROCESS
            return None
        return State(sequence, free_count, manifest_version)

    def read_news(self) -> None:
        """Take in the changes to its manifest that the rank has posted, such as a new snapshot."""
        peer = self.peer
        state = self.peek_state() if peer.own is None else None
        if state is None or state.free_count <= peer.state.free_count:
            return
        # A bad post is left to a call, whose answer is checked too and has a way to be reported.
        with suppress(OSError, DecodeError, SpacesError):
            post = self.board.read(MANIFEST_SLOT)
            if post is not None and post.key <= peer.state.manifest_version:
                changes = decode_manifest(pb.Manifest.FromString(bytes(post.message)))
                self.directory.take_records(peer, changes)


def open_direct_route(peer: Peer) -> DirectRoute | None:
    """The direct route to a peer whose routes have been probed, if it is allowed and open."""
    route = peer.memory
    return route if isinstance(route, DirectRoute) and route.closed is None else None


class _DirectTransfer(OneSidedTransfer[DirectRoute]):
    def __init__(self, route: DirectRoute, copies: Copies) -> None:
        super().__init__(route, copies)
        self._steps = lower(copies, _LIMITS)

    def _state(self, attempt: ReadAttempt) -> State:
        state = self._route.peek_state()
        if state is None:
            raise PeerUnavailableError((self._route.closed or _OTHER_PROCESS).reason)
        return state

    def _copy(self, attempt: ReadAttempt, sources: Sources) -> SpacesError | None:
        route, fault = self._route, None
        try:
            for step, nbytes in self._steps:
                attempt.check()
                step(route.pid, attempt)
                attempt.progress(nbytes)
        except SpacesError:
            # Some of these are OSErrors too, but none is the kernel's.
            raise
        except OSError as error:
            fault = PeerUnavailableError(f"the kernel could not copy its memory ({error.strerror})")
        moved = sources.storages.moved(route.pid)
        if moved is not None:
            return storage_moved(self._copies.name(sources.movable[moved]), route.peer.rank)
        return fault

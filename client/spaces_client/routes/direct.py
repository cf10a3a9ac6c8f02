"""The direct route: the kernel copies from the holder's memory.

Within one process, the same copy is reported as the local route.
"""

from __future__ import annotations

import errno
from collections.abc import Callable
from contextlib import suppress

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.board import BoardReader
from spaces_client.routes.lowering import IdentityCache, Limit, lower
from spaces_client.routes.one_sided import OTHER_HOST, OneSidedRoute, OneSidedTransfer, Sources
from spaces_client.routes.staged import spanned_batch, spanned_cost
from spaces_client.routes.vectored import VECTORED_BUDGET, VectoredRead, vectored_cost
from spaces_core.board import MANIFEST_SLOT
from spaces_core.device.staging import STAGING_BYTES
from spaces_core.errors import PeerUnavailableError, SpacesError, storage_moved
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_VECTORS, MIN_RUN, Vectors
from spaces_core.manifest import ADDRESS, Geometry
from spaces_core.net import network
from spaces_core.net.obstacles import NO_PROCESS_VM_READV, NOT_SERVED, Obstacle
from spaces_core.seqlock import WORDS, State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest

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
    source, target = pattern.source_runs, pattern.target_runs
    return pattern.raw and source.reach(_MIN_REMOTE_RUN) and target.reach(MIN_RUN)


def _staged_read(copies: Copies) -> _Step:
    batch, spans = spanned_batch(copies)
    remote = IdentityCache(lambda records: spans.at(records[ADDRESS, copies.pieces]))

    def step(pid: int, attempt: ReadAttempt) -> None:
        there = remote.of(attempt.records)
        batch.receive(lambda here: libc.read_process(pid, here, there), attempt)

    return step


_LIMITS: list[Limit[_Step]] = [
    Limit(VectoredRead, VECTORED_BUDGET, vectored_cost, _has_long_runs),
    Limit(_staged_read, (STAGING_BYTES, MAX_VECTORS), spanned_cost),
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
        with suppress(OSError):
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

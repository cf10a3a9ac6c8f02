"""The direct route: the kernel copies from the owner's memory.

The local route is the same copy within one process.
"""

from __future__ import annotations

import errno
from contextlib import suppress
from functools import partial

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import STEPS_KEPT, ReadAttempt, TransferFn
from spaces_client.routes.board import BoardReader
from spaces_client.routes.direct_steps import steps_of
from spaces_client.routes.one_sided import OneSidedRoute, OneSidedTransfer, Sources
from spaces_core.board import MANIFEST_SLOT
from spaces_core.errors import PeerUnavailableError, SpacesError, storage_moved
from spaces_core.host import libc
from spaces_core.host.iovec import StepCache, Vectors
from spaces_core.manifest import Geometry
from spaces_core.net import network
from spaces_core.seqlock import WORDS, State
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest

_ADVICE = {
    errno.EPERM: "the kernel does not let this process read that one (Yama, seccomp or another "
    "user); SPACES_ALLOW_PTRACE=1 on the owner lifts Yama's part",
    errno.ENOSYS: "this system has no process_vm_readv",
    errno.ESRCH: "its process is gone",
}


class DirectRoute(OneSidedRoute):
    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        self.name = "direct" if peer.own is None else "local"
        self.pid, self.board = peer.access.pid, BoardReader(peer)
        self._seqlock = Vectors.one(peer.access.words, WORDS.size)
        if self.closed is not None:
            return
        if not self.pid:
            self.closed = "the rank does not offer it"
        elif peer.access.pid_namespace != network.pid_namespace():
            self.closed = "it is in another PID namespace"
        elif self.peek_state() is not None:
            peer.peek_state, peer.read_news = self.peek_state, self._read_news

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        return self.closed is None and geometry.direct

    def prepare(self, copies: Copies) -> TransferFn:
        return _DirectTransfer(self, copies)

    def _read_news(self) -> None:
        peer = self.peer
        with suppress(OSError):
            state = self.peek_state() if peer.own is None else None
            if state is not None and state.free_count > peer.state.free_count:
                post = self.board.read(MANIFEST_SLOT)
                if post is not None and post.key <= peer.state.manifest_version:
                    changes = decode_manifest(pb.Manifest.FromString(bytes(post.message)))
                    self.directory.take_records(peer, changes)

    def peek_state(self) -> State | None:
        """The owner's state. If it cannot be read, the route closes for good."""
        if self.closed is not None:
            return None
        try:
            raw = libc.peek(self.pid, self._seqlock)
        except OSError as error:
            self.closed = _ADVICE.get(error.errno or 0, "its PID belongs to another process")
            return None
        incarnation, sequence, free_count, manifest_version = WORDS.unpack(raw)
        if incarnation != self.peer.member.incarnation:
            self.closed = "it has closed, or its PID belongs to another process"
            return None
        return State(sequence, free_count, manifest_version)


class _DirectTransfer(OneSidedTransfer[DirectRoute]):
    def __init__(self, route: DirectRoute, copies: Copies) -> None:
        super().__init__(route, copies)
        self._steps = StepCache(partial(steps_of, copies), STEPS_KEPT)

    def _state(self, attempt: ReadAttempt) -> State:
        if (state := self._route.peek_state()) is None:
            raise PeerUnavailableError(self._route.closed)
        return state

    def _copy(self, attempt: ReadAttempt, sources: Sources) -> SpacesError | None:
        route, fault = self._route, None
        try:
            for step in self._steps:
                attempt.check()
                attempt.progress(step(route.pid, attempt))
        except OSError as error:
            fault = error.strerror
        if (moved := sources.storages.moved(route.pid)) is not None:
            return storage_moved(self._copies.name(sources.movable[moved]), route.peer.rank)
        if fault is None:
            return None
        return PeerUnavailableError(f"the kernel could not copy its memory ({fault})")

"""The direct route: the kernel copies from the owner's memory, and the owner runs no code.

The local route is the same copy within one process. spaces_core.seqlock says why the checks
around the copy make it safe.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from spaces_client.locate.directory import Directory
from spaces_client.locate.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import STEPS_KEPT, Derived, ReadAttempt, Route, TransferFn
from spaces_client.routes.board import BoardReader
from spaces_client.routes.direct_steps import steps_of
from spaces_client.routes.storage_checks import StorageChecks
from spaces_core.arrays import Ints
from spaces_core.board import MANIFEST_SLOT
from spaces_core.errors import PeerUnavailableError, PieceGoneError, RacedError, storage_moved
from spaces_core.manifest import ADDRESS, ENTRY, FROZEN_VERSION, ID
from spaces_core.seqlock import WORDS, State, undisturbed
from spaces_core.system import libc, network
from spaces_core.system.iovec import Program, Vectors
from spaces_core.system.settings import CORES
from spaces_protos import spaces_pb2 as pb
from spaces_protos.codec import decode_manifest

_TASK_BYTES = 2 << 20
_LONG_COPY_BYTES = 64 << 20
_ADVICE = {
    errno.EPERM: "the kernel does not let this process read that one (Yama, seccomp or another "
    "user); SPACES_ALLOW_PTRACE=1 on the owner lifts Yama's part",
    errno.ENOSYS: "this system has no process_vm_readv",
    errno.ESRCH: "its process is gone",
}


class DirectRoute(Route):
    waits = False

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer)
        self.name = "direct" if peer.own is None else "local"
        self.directory = directory
        self.pid, self.size_word = peer.access.pid, peer.access.size_word
        self.board = BoardReader(peer)
        self._seqlock = Vectors.one(peer.access.words, WORDS.size)
        if peer.own is None and peer.member.host != directory.host:
            self.closed = "it is on another host"
        elif not self.pid:
            self.closed = "the rank does not offer it"
        elif peer.access.pid_namespace != network.pid_namespace():
            self.closed = "it is in another PID namespace"
        elif self.peek_state() is not None:
            peer.peek_state, peer.read_news = self.peek_state, self._read_news

    def carries(self, direct: bool) -> bool:
        return self.closed is None and direct

    @staticmethod
    def threads(nbytes: int) -> int:
        # A busy core is shared out by thread, so on a small host a long copy takes several.
        return min(CORES * (3 if nbytes >= _LONG_COPY_BYTES else 1), 8)

    def task_count(self, nbytes: int) -> int:
        # More tasks than cores, so that a thread that shares its core can take fewer.
        return max(1, min(nbytes // _TASK_BYTES, 4 * min(CORES, 4)))

    def split(self, copies: Copies, parts: int, records: Ints) -> Iterator[Copies]:
        if len(copies) > 1:
            # By address, so that neighbours in the owner's memory share a vector.
            offsets = copies.each(lambda pattern: pattern.source.offset)
            copies = copies.sorted(records[ADDRESS, copies.pieces] + offsets)
        long = parts >= 4 and copies.nbytes >= _LONG_COPY_BYTES
        for turn, part in enumerate(copies.divide(parts)):
            # Its last tasks are short, so that the threads of a long copy end together.
            yield from part.divide((1, 1, 2, 4)[min(4 * turn // parts, 3)]) if long else [part]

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


class _Sources:
    """The pieces that a transfer reads, until any of them is replaced."""

    def __init__(self, copies: Copies, size_word: int, records: Ints) -> None:
        self.records = records = records[:, copies.pieces]
        # Only a snapshot is frozen above version 0, and no user has a tensor that could move it.
        (self.movable,) = (records[FROZEN_VERSION] == 0).nonzero()
        self.storages = StorageChecks(records[:, self.movable], size_word)
        # The last free count at which all of them were known to be registered.
        self.free_count = -1


class _DirectTransfer:
    def __init__(self, route: DirectRoute, copies: Copies) -> None:
        self._route, self._copies = route, copies
        self._steps = Program(partial(steps_of, copies), STEPS_KEPT)
        self._live = not all(pattern.geometry.frozen for pattern in copies.patterns)
        self._sources = Derived(partial(_Sources, copies, route.size_word))

    def __call__(self, attempt: ReadAttempt) -> State:
        route, sources, fault = self._route, self._sources.of(attempt.records), None
        before = self._look(attempt, sources, None)
        try:
            for step in self._steps:
                attempt.check()
                step(route.pid, attempt)
                attempt.progress()
        except OSError as error:
            fault = error.strerror
        # Before the last look at the seqlock: only that shows that the storages were still there.
        moved = sources.storages.moved(route.pid)
        after = self._look(attempt, sources, before)
        if moved is not None:
            raise storage_moved(self._copies.name(sources.movable[moved]), route.peer.rank)
        if fault is not None:
            route.closed = f"the kernel could not copy its memory ({fault})"
            raise PeerUnavailableError(route.closed)
        return after

    def _look(self, attempt: ReadAttempt, sources: _Sources, before: State | None) -> State:
        route, peer = self._route, self._route.peer
        state = route.peek_state()
        if state is None:
            raise PeerUnavailableError(route.closed)
        if self._live and not undisturbed(before or state, state):
            raise RacedError
        if state.free_count != sources.free_count and len(self._copies):
            if state.free_count > peer.state.free_count:
                route.directory.catch_up(peer, state.free_count, attempt.op)
            if state.free_count > peer.state.free_count:
                raise peer.last_error or PeerUnavailableError("it did not answer in time")
            if route.directory.revision != attempt.revision:
                now = route.directory.records(peer, sources.records[ENTRY])
                if now is None or now[ID].tobytes() != sources.records[ID].tobytes():
                    raise PieceGoneError
            sources.free_count = state.free_count
        return state

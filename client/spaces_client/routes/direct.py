"""The direct route: the kernel copies from the owner's memory, and the owner runs no code.

The local route is the same copy within one process. spaces_core.seqlock says why the checks
around the copy make it safe.
"""

from __future__ import annotations

import errno
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from spaces_client.locate.directory import Directory
from spaces_client.locate.peer import Peer
from spaces_client.plan.moves import ByteCopy, divide
from spaces_client.routes.base import (
    STEP_BYTES,
    STEPS_KEPT,
    ReadAttempt,
    Route,
    TargetList,
    TargetVectors,
    TransferFn,
)
from spaces_client.routes.staged import UnpackBatch
from spaces_client.routes.storage_checks import StorageChecks
from spaces_core.errors import PeerUnavailableError, PieceGoneError, RacedError, storage_moved
from spaces_core.manifest import Piece
from spaces_core.seqlock import WORDS, State, undisturbed
from spaces_core.system import libc, network
from spaces_core.system.iovec import MIN_RUN, Program, VectorList, Vectors, vectored_blocks
from spaces_core.system.settings import CORES
from spaces_core.system.staging import STAGING_BYTES, spans_of, stageable_blocks

# A remote vector costs about fifteen local ones, so shorter runs are read with their gaps.
_MIN_REMOTE_RUN = 2048
_TASK_BYTES = 2 << 20
_LONG_COPY_BYTES = 64 << 20
_ADVICE = {
    errno.EPERM: "the kernel does not let this process read that one (Yama, seccomp or another "
    "user); SPACES_ALLOW_PTRACE=1 on the owner lifts Yama's part",
    errno.ENOSYS: "this system has no process_vm_readv",
    errno.ESRCH: "its process is gone",
}


class _Vectored(NamedTuple):
    local: TargetVectors
    remote: Vectors


class _Staged(NamedTuple):
    batch: UnpackBatch
    remote: Vectors


def _steps(copies: Sequence[ByteCopy]) -> Iterator[_Vectored | _Staged]:
    def has_long_runs(copy: ByteCopy) -> bool:
        return copy.source.has_runs_of(_MIN_REMOTE_RUN) and copy.target.has_runs_of(MIN_RUN)

    vectored = [copy.raw and has_long_runs(copy) for copy in copies]
    yield from _vectored(copy for copy, yes in zip(copies, vectored) if yes)
    yield from _staged(copy for copy, yes in zip(copies, vectored) if not yes)


def _staged(copies: Iterable[ByteCopy]) -> Iterator[_Staged]:
    batch, remote = UnpackBatch(), VectorList()
    for copy in copies:
        for block in map(copy.block, stageable_blocks(copy.source)):
            spans, layout = spans_of(block.source)
            if not (remote.has_room(spans, STAGING_BYTES) and batch.has_room(layout.extent)):
                yield _Staged(batch, remote.build())
                batch, remote = UnpackBatch(), VectorList()
            remote.add(spans, copy.piece.address)
            batch.add(block, layout)
    if remote.nbytes:
        yield _Staged(batch, remote.build())


def _vectored(copies: Iterable[ByteCopy]) -> Iterator[_Vectored]:
    local, remote = TargetList(), VectorList()
    for copy in copies:
        source, target = copy.source, copy.target
        for box in vectored_blocks((source, target), STEP_BYTES):
            there, here = source.block(box).runs(), target.block(box).runs()
            fits = remote.has_room(there, STEP_BYTES) and local.has_room(here, STEP_BYTES, spare=1)
            if remote.nbytes and not fits:
                yield _Vectored(local.finish(), remote.build())
                local, remote = TargetList(), VectorList()
            local.skip(remote.bridge(there, copy.piece.address))
            local.add_to(copy.slot, here)
    if remote.nbytes:
        yield _Vectored(local.finish(), remote.build())


class DirectRoute(Route):
    waits = False

    def __init__(self, peer: Peer, directory: Directory, host: str) -> None:
        super().__init__(peer)
        self.name = "direct" if peer.own is None else "local"
        self.directory = directory
        self.pid, self.size_word = peer.access.pid, peer.access.size_word
        self._seqlock = Vectors.one(peer.access.words, WORDS.size)
        if peer.member.host != host:
            self.closed = "it is on another host"
        elif not self.pid:
            self.closed = "the rank does not offer it"
        elif peer.access.pid_namespace != network.pid_namespace():
            self.closed = "it is in another PID namespace"
        elif self.peek_state() is not None:
            peer.peek_state = self.peek_state

    def carries(self, piece: Piece) -> bool:
        return self.closed is None and piece.address != 0

    @staticmethod
    def threads(nbytes: int) -> int:
        # A busy core is shared out by thread, so on a small host a long copy takes several.
        return min(CORES * (3 if nbytes >= _LONG_COPY_BYTES else 1), 8)

    def task_count(self, nbytes: int) -> int:
        # More tasks than cores, so that a thread that shares its core can take fewer.
        return max(1, min(nbytes // _TASK_BYTES, 4 * min(CORES, 4)))

    def split(self, copies: list[ByteCopy], parts: int) -> Iterator[list[ByteCopy]]:
        # By address, so that neighbours in the owner's memory share a vector.
        copies = sorted(copies, key=lambda copy: copy.piece.address + copy.source.offset)
        long = parts >= 4 and sum(copy.source.nbytes for copy in copies) >= _LONG_COPY_BYTES
        for turn, part in enumerate(divide(copies, parts)):
            # Its last tasks are short, so that the threads of a long copy end together.
            yield from divide(part, (1, 1, 2, 4)[min(4 * turn // parts, 3)]) if long else [part]

    def prepare(self, copies: Sequence[ByteCopy]) -> TransferFn:
        return _DirectTransfer(self, copies)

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


class _DirectTransfer:
    def __init__(self, route: DirectRoute, copies: Sequence[ByteCopy]) -> None:
        self._route = route
        self._steps = Program(lambda: _steps(copies), STEPS_KEPT)
        self._ids = {copy.piece.id for copy in copies}
        self._live = any(copy.piece.frozen_version is None for copy in copies)
        # The last free count at which all the pieces were known to be registered.
        self._free_count = -1
        self._storages = list(StorageChecks.of((copy.piece for copy in copies), route.size_word))

    def __call__(self, attempt: ReadAttempt) -> State:
        route, fault = self._route, None
        before = self._look(attempt, None)
        try:
            for step in self._steps:
                attempt.check()
                if isinstance(step, _Vectored):
                    libc.read_process(route.pid, step.local.resolve(attempt), step.remote)
                else:
                    libc.read_process(route.pid, step.batch.vectors(), step.remote)
                    step.batch.unpack(attempt.tensors)
                attempt.progress()
        except OSError as error:
            fault = error.strerror
        # Before the last look at the seqlock: only that shows that the storages were still there.
        moved = next(filter(None, (checks.moved(route.pid) for checks in self._storages)), None)
        after = self._look(attempt, before)
        if moved is not None:
            raise storage_moved(moved.info.name, route.peer.rank)
        if fault is not None:
            route.closed = f"the kernel could not copy its memory ({fault})"
            raise PeerUnavailableError(route.closed)
        return after

    def _look(self, attempt: ReadAttempt, before: State | None) -> State:
        route, peer = self._route, self._route.peer
        state = route.peek_state()
        if state is None:
            raise PeerUnavailableError(route.closed)
        if self._live and not undisturbed(before or state, state):
            raise RacedError
        if state.free_count != self._free_count:
            if state.free_count > peer.state.free_count:
                route.directory.refresh([peer], attempt.op)
            if state.free_count > peer.state.free_count:
                raise peer.last_error or PeerUnavailableError("it did not answer in time")
            if not self._ids <= peer.pieces.keys():
                raise PieceGoneError
            self._free_count = state.free_count
        return state

"""What every route offers to the engine, and what the engine hands it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError

import numpy as np
import torch

from spaces_client.locate.peer import Peer
from spaces_client.plan.moves import ByteCopy, divide
from spaces_client.runtime.operation import Operation
from spaces_core.manifest import Piece
from spaces_core.seqlock import State
from spaces_core.strided import Runs
from spaces_core.system import libc
from spaces_core.system.iovec import MAX_GAP, VectorList, Vectors

# A step is the unit of progress: cancellation and lease renewal happen between two.
STEP_BYTES = 32 << 20
STEPS_KEPT = 16

_MAX_REST_SECONDS = 600.0

# The last destination of every attempt takes the gaps that are read along. Nothing reads it.
_WASTE_SLOT, _waste = -1, bytearray(MAX_GAP)
_WASTE_ADDRESS = libc.address_of(_waste)


class ReadAttempt:
    """One attempt at a plan: its destinations, and the signal to give up."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], op: Operation, progress: Callable[[], None]
    ) -> None:
        self.tensors, self.op, self.progress = tensors, op, progress
        self.addresses = [*map(torch.Tensor.data_ptr, tensors), _WASTE_ADDRESS]
        self._aborted = False
        self.on_abort: list[Callable[[], object]] = []

    def abort(self) -> None:
        self._aborted = True
        for stop in list(self.on_abort):
            stop()

    def check(self) -> None:
        self.op.check()
        if self._aborted:
            raise CancelledError


class TargetVectors:
    """Ranges of the destinations, counted from their addresses so that a plan can be reused."""

    def __init__(self, vectors: Vectors, slots: list[int]) -> None:
        self._relative = vectors
        self._slots = sorted(set(slots))
        self._places = np.searchsorted(self._slots, slots)
        self._last: tuple[list[int], Vectors] = ([], vectors)

    def resolve(self, attempt: ReadAttempt) -> Vectors:
        addresses = attempt.addresses
        bases, (last_bases, vectors) = [addresses[slot] for slot in self._slots], self._last
        if bases != last_bases:
            array = self._relative.array.copy()
            array[:, 0] += bases[0] if len(bases) == 1 else np.array(bases)[self._places]
            vectors = Vectors(array, vectors.nbytes)
            self._last = bases, vectors
        return vectors


class TargetList(VectorList):
    def __init__(self) -> None:
        super().__init__()
        self._slots: list[int] = []

    def add_to(self, slot: int, runs: Runs) -> None:
        self.add(runs)
        self._slots += [slot] * runs.number

    def skip(self, nbytes: int) -> None:
        if nbytes:
            self.add_to(_WASTE_SLOT, Runs(0, (), (), nbytes))

    def finish(self) -> TargetVectors:
        return TargetVectors(self.build(), self._slots)


# Carries out some copies, and gives the holder's state, which vouches for what was written.
TransferFn = Callable[[ReadAttempt], State]


class Route(ABC):
    """One way to one peer. Its counters are hints, so races on them do no harm."""

    name: str
    # Whether a task spends its time waiting for the peer, rather than copying.
    waits = True
    # Whether a task may run on the main thread, which is the one that gets signals.
    interruptible = True

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        # Why the route cannot be used at all.
        self.closed: str | None = None
        self.rests_until = 0.0
        self._failures = 0

    def carries(self, piece: Piece) -> bool:
        return self.closed is None

    @staticmethod
    def threads(nbytes: int) -> int:
        """How many tasks run at once in a read that takes so many bytes by this kind of route."""
        return 16

    def split(self, copies: list[ByteCopy], parts: int) -> Iterable[list[ByteCopy]]:
        """About so many tasks. Copies that either side must stage come together, to share that."""
        return divide(sorted(copies, key=lambda copy: (copy.raw, copy.piece.address != 0)), parts)

    @abstractmethod
    def task_count(self, nbytes: int) -> int:
        """Into how many tasks so many bytes are best divided."""

    @abstractmethod
    def prepare(self, copies: Sequence[ByteCopy]) -> TransferFn: ...

    def failed(self) -> None:
        """From the second failure in a row, leave the work to the next route for a while."""
        self._failures += 1
        if self._failures > 1:
            rest = min(2.0 ** min(self._failures, 16), _MAX_REST_SECONDS)
            self.rests_until = time.monotonic() + rest

    def worked(self) -> None:
        self._failures = 0

    def close(self) -> None:
        self.closed = "the space is closed"

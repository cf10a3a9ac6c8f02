"""What every route offers to the engine, and what the engine hands it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_core.device.copy_threads import Pipeline
from spaces_core.errors import RacedError
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import Geometry
from spaces_core.seqlock import State
from spaces_core.threads.operation import Operation

Value = TypeVar("Value")

# A step is the unit of progress: cancellation and lease renewal happen between two.
STEP_BYTES = 32 << 20
STEPS_KEPT = 16

_MAX_REST_SECONDS = 600.0


@dataclass
class ByteCounts:
    """The bytes of a transfer that does not just take all of its own from their owner."""

    from_owner: int = 0
    from_relays: int = 0
    # Of the destinations.
    filled_by_relays: int = 0


class ReadAttempt:
    """One attempt at a plan: the memory at both ends, and the signal to give up.

    `addresses` are those of the destinations, and `records` those of the plan's pieces. Each is the
    same object as in the attempt before, unless it has changed. The records were current at the
    directory's `revision`. Copies that a device makes go through `pipeline`.
    """

    # Whether its pieces may be those of old snapshots, as they are if it has chosen their version.
    old = False
    # Whether the destinations are a pull's target, and so outlast the read.
    is_pull = False
    # The dest_indices of those among them that are only the pull's own buffers.
    buffers: Container[int] = ()
    # The version that they are said to hold.
    base: int | None = None

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        addresses: Ints,
        records: Ints,
        op: Operation,
        progress: Callable[[ReadAttempt, int, int], None] = lambda *_: None,
        revision: int = 0,
    ) -> None:
        self.tensors, self.addresses, self.records = tensors, addresses, records
        self.op, self._progress, self.revision = op, progress, revision
        self.pipeline = Pipeline(op.device_timeout, op.check)
        # Those that its holders have been seen at. It is spoiled once there are two.
        self.versions: set[int] = set()
        self.tallies: dict[TransferFn, ByteCounts] = {}
        self._aborted = False
        self.on_abort: list[Callable[[], object]] = []

    def progress(self, nbytes: int, filled: int | None = None) -> None:
        """So many more bytes have arrived. They have `filled` as many, unless they are a delta.

        It may raise, and so end the attempt.
        """
        if nbytes or filled:
            self._progress(self, nbytes, nbytes if filled is None else filled)

    def saw(self, version: int) -> None:
        """Live pieces are about to be read at this version."""
        self.versions.add(version)
        if len(self.versions) > 1:
            raise RacedError

    def abort(self) -> None:
        self._aborted = True
        for stop in list(self.on_abort):
            stop()

    def check(self) -> None:
        self.op.check()
        if self._aborted:
            raise CancelledError


class IdentityCache(Generic[Value]):
    """What follows from an attempt's addresses or records. It is kept for the last few."""

    def __init__(self, derive: Callable[[Ints], Value], kept: int = 1) -> None:
        self._derive, self._kept = derive, kept
        self._known: list[tuple[Ints, Value]] = []

    def of(self, numbers: Ints) -> Value:
        for known, value in self._known:
            if known is numbers:
                return value
        value = self._derive(numbers)
        self._known = [(numbers, value), *self._known][: self._kept]
        return value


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

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        return self.closed is None

    @staticmethod
    def threads(nbytes: int) -> int:
        """How many tasks run at once in a read that takes so many bytes by this kind of route."""
        return 16

    def groups(self, copies: Copies) -> Iterable[Copies]:
        """The copies as they will travel, in groups that no task may mix."""
        return [copies]

    def split(self, copies: Copies, parts: int, records: Ints) -> Iterable[Copies]:
        """About so many tasks. Copies that either side must stage come together, to share that."""
        return copies.sorted(copies.each(lambda p: 2 * p.raw + p.geometry.direct)).divide(parts)

    @abstractmethod
    def task_count(self, nbytes: int) -> int:
        """Into how many tasks so many bytes are best divided."""

    @abstractmethod
    def prepare(self, copies: Copies) -> TransferFn: ...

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

"""What a route gives the engine, and what the engine hands a route for each attempt."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import NamedTuple

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import NO_COPIES, NO_RECORDS, Copies
from spaces_client.routes.destinations import Destinations
from spaces_core.device.copy_threads import Pipeline
from spaces_core.device.staging import Stage
from spaces_core.errors import RacedError
from spaces_core.geometry.arrays import NO_INTS, Ints
from spaces_core.manifest import Geometry
from spaces_core.net.obstacles import NETWORK_FIX, Obstacle
from spaces_core.seqlock import State
from spaces_core.threads.operation import Operation

_MAX_REST_SECONDS = 600.0


class ByteCounts(NamedTuple):
    """Bytes from one rank that were `received` on a route, and bytes that they have `filled`."""

    route: str
    rank: int
    received: int
    filled: int


@dataclass(eq=False)
class ReadAttempt:
    """One attempt at a plan: the memory at both ends, and the signal to give up.

    `addresses` and `records` are the same objects as in the attempt before unless their values have
    changed, so a route can cache what it derives from them by identity.
    """

    op: Operation
    destinations: Destinations
    # The address of each destination.
    addresses: Ints
    # The records of the plan's pieces, as of this revision of the directory, in this run.
    records: Ints
    revision: int = 0
    run_id: str = ""
    on_progress: Callable[[ReadAttempt, int, int], None] = lambda *_: None
    # Whether pieces of old snapshots will do, as they will once the read has chosen its version.
    old: bool = False
    # The versions at which holders have been seen. The attempt is spoiled once there are two.
    versions: set[int] = field(default_factory=set)
    counts: list[ByteCounts] = field(default_factory=list)
    on_abort: list[Callable[[], object]] = field(default_factory=list)
    _aborted: bool = False

    def __post_init__(self) -> None:
        self.tensors = self.destinations.tensors
        # Every copy that a device makes goes through this.
        self.pipeline = Pipeline(self.op.device_timeout, self.op.check)
        self._stages: dict[int, Stage] = {}

    def stage(self) -> Stage:
        """The calling thread's buffer for bytes on their way to host memory."""
        thread = threading.get_ident()
        if thread not in self._stages:
            self._stages[thread] = Stage()
        return self._stages[thread]

    def progress(self, nbytes: int, filled: int | None = None) -> None:
        """Report bytes that have arrived, and how many they have `filled` if that differs.

        This may raise, which ends the attempt.
        """
        if nbytes or filled:
            self.on_progress(self, nbytes, nbytes if filled is None else filled)

    def count(self, route: Route, nbytes: int) -> None:
        """Note for the reports that a route has delivered this many bytes as they are."""
        self.counts.append(ByteCounts(route.name, route.peer.rank, nbytes, nbytes))

    def saw(self, version: int) -> None:
        """Note that live pieces are about to be read at this version."""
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


# Carries out some copies and counts their bytes. It gives the holder's state after the last byte,
# which says what version was written.
TransferFn = Callable[[ReadAttempt], State]


class Route(ABC):
    """One way to read from one peer. To add a transport, subclass this and list it in router.py.

    The count of failures is only a hint, so threads may race on it.
    """

    name: str
    # Whether a task spends its time waiting for the peer, rather than copying.
    waits = True
    # Whether a task may run on the main thread, which is the one that gets signals.
    interruptible = True
    # How many tasks of one read may run at once on routes of this kind.
    max_threads = 16
    # What to tell a user who has a piece that `carries` refuses.
    restriction = ""

    def __init__(self, peer: Peer, directory: Directory) -> None:
        self.peer, self.directory = peer, directory
        # Set when a route that was open has to be given up for good.
        self.closed: Obstacle | None = None
        self.rests_until = 0.0
        self._failures = 0

    @classmethod
    def probe(cls, peer: Peer, directory: Directory) -> Route | Obstacle:
        """Give a route to a peer whose manifest is known, or the reason why there is none."""
        return cls(peer, directory)

    @property
    def fix(self) -> str:
        """What a user can do if requests on this route fail."""
        return NETWORK_FIX.format(self.peer.channel.address)

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        return self.closed is None

    def thread_count(self, uncast_bytes: int) -> int:
        """How many tasks run at once if routes of this kind carry this much without a cast."""
        return self.max_threads

    def task_count(self, nbytes: int) -> int:
        """Into how many tasks this many bytes are best divided."""
        return 1

    def groups(self, copies: Copies) -> Iterable[Copies]:
        """The copies as they will travel, in groups that no task may mix."""
        return [copies]

    def split(self, copies: Copies, count: int, records: Ints) -> Iterable[Copies]:
        """Divide into about `count` tasks.

        Staged copies stay together, to share their buffers. Copies with one pattern stay together,
        to share an entry of the request.
        """
        kinds = copies.each(lambda pattern: 2 * pattern.raw + pattern.geometry.direct)
        return copies.sorted(kinds * len(copies.patterns) + copies.which).divide(count)

    @abstractmethod
    def prepare(self, copies: Copies) -> TransferFn:
        """Make the transfer of one task. Attempts on several threads may share it."""

    def examine(self, op: Operation) -> list[Obstacle]:
        """Make a real request, which may raise, and say why some memory takes another route."""
        # A request for nothing goes all the way, and cannot lose a race with an update.
        self.prepare(NO_COPIES)(ReadAttempt(op, Destinations(), NO_INTS, NO_RECORDS))
        return []

    def failed(self) -> None:
        """From the second failure in a row, leave the work to the next route for a while."""
        self._failures += 1
        if self._failures > 1:
            rest = min(2.0 ** min(self._failures, 16), _MAX_REST_SECONDS)
            self.rests_until = time.monotonic() + rest

    def worked(self) -> None:
        self._failures = 0

    def close(self) -> None:
        self.closed = Obstacle("the space is closed", "Connect again.")

"""What the direct and mapped routes share: the reader copies, and the holder runs no code.

spaces_core.seqlock says why the checks around such a copy make it safe.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Generic, TypeVar

from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ReadAttempt, Route
from spaces_client.routes.lowering import IdentityCache
from spaces_client.routes.storage_checks import StorageChecks
from spaces_core.errors import PeerUnavailableError, PieceGoneError, RacedError, SpacesError
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import ADDRESS, FROZEN_VERSION, LAYOUT_ID, PIECE_ID
from spaces_core.net.obstacles import Obstacle
from spaces_core.seqlock import State, undisturbed
from spaces_core.settings import CORES

OTHER_HOST = Obstacle(
    "it is on another host", "None is needed: between hosts, stream is the fastest route."
)

_TASK_BYTES = 2 << 20
_LONG_COPY_BYTES = 64 << 20
# How much further each quarter of a long copy's tasks is divided. The last tasks are the shortest,
# so that the threads end together.
_TAPER = 1, 1, 2, 4


class OneSidedRoute(Route):
    waits = False
    max_threads = 8

    def thread_count(self, uncast_bytes: int) -> int:
        # A busy core is shared out by thread, so on a small host a long copy takes several. Threads
        # that cast would only push each other's buffers out of the cache, and wait for the GIL.
        return min(CORES * (3 if uncast_bytes >= _LONG_COPY_BYTES else 1), self.max_threads)

    def task_count(self, nbytes: int) -> int:
        # There are more tasks than cores, so that a thread that shares its core can take fewer.
        return max(1, min(nbytes // _TASK_BYTES, 4 * min(CORES, 4)))

    def split(self, copies: Copies, count: int, records: Ints) -> Iterator[Copies]:
        if len(copies) > 1:
            # In the order of their addresses, neighbours in the holder's memory share a vector.
            offsets = copies.each(lambda pattern: pattern.source.offset)
            copies = copies.sorted(records[ADDRESS, copies.pieces] + offsets)
        is_long = count >= 4 and copies.nbytes >= _LONG_COPY_BYTES
        for turn, task in enumerate(copies.divide(count)):
            quarter = min(4 * turn // count, 3)
            yield from task.divide(_TAPER[quarter]) if is_long else [task]


class Sources:
    """The pieces that a transfer reads. It is made anew when any of them is replaced."""

    def __init__(self, copies: Copies, size_word: int, records: Ints) -> None:
        self.records = records = records[:, copies.pieces]
        # Only a snapshot is frozen above version 0, and no user has a tensor that could move it.
        (self.movable,) = (records[FROZEN_VERSION] == 0).nonzero()
        self.storages = StorageChecks(records[:, self.movable], size_word)
        # The last free count at which all the pieces were known to be registered.
        self.free_count = -1


RouteType = TypeVar("RouteType", bound=OneSidedRoute)


class OneSidedTransfer(ABC, Generic[RouteType]):
    """A copy between two looks at the holder's seqlock."""

    def __init__(self, route: RouteType, copies: Copies) -> None:
        self._route, self._copies = route, copies
        self._live, self._nbytes = copies.has_live, copies.nbytes
        self._sources = IdentityCache(partial(Sources, copies, route.peer.access.size_word))

    def __call__(self, attempt: ReadAttempt) -> State:
        sources = self._sources.of(attempt.records)
        before = self._look(attempt, sources, None)
        problem = self._copy(attempt, sources)
        after = self._look(attempt, sources, before)
        if problem is None:
            attempt.count(self._route, self._nbytes)
            return after
        if isinstance(problem, PeerUnavailableError):
            self._route.closed = Obstacle(str(problem), self._route.fix)
        try:
            raise problem
        finally:
            # The traceback holds this frame, so the name would make a cycle with the destinations.
            del problem

    @abstractmethod
    def _state(self, attempt: ReadAttempt) -> State:
        """Give the holder's state as it is now, or raise if the holder has gone."""

    @abstractmethod
    def _copy(self, attempt: ReadAttempt, sources: Sources) -> SpacesError | None:
        """Move the bytes, and then check that the storages are still in place.

        An error is returned and not raised, as it counts only if no update or withdrawal explains
        it. A PeerUnavailableError that counts closes the route.
        """

    def _look(self, attempt: ReadAttempt, sources: Sources, before: State | None) -> State:
        """Give the holder's state, or raise if the pieces have been updated or withdrawn."""
        state, directory, peer = self._state(attempt), self._route.directory, self._route.peer
        if self._live:
            if not undisturbed(before or state, state):
                raise RacedError
            attempt.saw(state.version)
        if state.free_count == sources.free_count or not len(self._copies):
            return state
        if state.free_count > peer.state.free_count:
            directory.catch_up(peer, state.free_count, attempt.op)
        if state.free_count > peer.state.free_count:
            raise peer.last_error or PeerUnavailableError("it did not answer in time")
        if directory.revision != attempt.revision:
            ids = sources.records[PIECE_ID]
            now = directory.records(peer, sources.records[LAYOUT_ID])
            replaced = ids if now is None else ids[now[PIECE_ID] != ids]
            # A snapshot that was the newest when the copy began may have become an old one.
            may_be_old = before is not None or attempt.old
            if len(replaced) and not (may_be_old and peer.still_has(replaced).all()):
                raise PieceGoneError
        sources.free_count = state.free_count
        return state

"""What the routes have in common on which the reader copies, and the owner runs no code.

spaces_core.seqlock says why the checks around such a copy make it safe.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Generic, TypeVar

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import IdentityCache, ReadAttempt, Route
from spaces_client.routes.storage_checks import StorageChecks
from spaces_core.errors import PeerUnavailableError, PieceGoneError, RacedError, SpacesError
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import ADDRESS, FROZEN_VERSION, LAYOUT_ID, PIECE_ID
from spaces_core.seqlock import State, undisturbed
from spaces_core.settings import CORES

_TASK_BYTES = 2 << 20
_LONG_COPY_BYTES = 64 << 20


class OneSidedRoute(Route):
    waits = False

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer)
        self.directory = directory
        if peer.own is None and peer.member.host != directory.host:
            self.closed = "it is on another host"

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


class Sources:
    """The pieces that a transfer reads, until any of them is replaced."""

    def __init__(self, copies: Copies, size_word: int, records: Ints) -> None:
        self.records = records = records[:, copies.pieces]
        # Only a snapshot is frozen above version 0, and no user has a tensor that could move it.
        (self.movable,) = (records[FROZEN_VERSION] == 0).nonzero()
        self.storages = StorageChecks(records[:, self.movable], size_word)
        # The last free count at which all of them were known to be registered.
        self.free_count = -1


SomeRoute = TypeVar("SomeRoute", bound=OneSidedRoute)


class OneSidedTransfer(ABC, Generic[SomeRoute]):
    def __init__(self, route: SomeRoute, copies: Copies) -> None:
        self._route, self._copies = route, copies
        self._live = copies.has_live
        self._sources = IdentityCache(partial(Sources, copies, route.peer.access.size_word))

    def __call__(self, attempt: ReadAttempt) -> State:
        sources = self._sources.of(attempt.records)
        before = self._look(attempt, sources, None)
        problem = self._copy(attempt, sources)
        after = self._look(attempt, sources, before)
        if problem is None:
            return after
        if isinstance(problem, PeerUnavailableError):
            self._route.closed = str(problem)
        try:
            raise problem
        finally:
            del problem

    @abstractmethod
    def _state(self, attempt: ReadAttempt) -> State:
        """The owner's, as it is now. Raises if the owner has gone."""

    @abstractmethod
    def _copy(self, attempt: ReadAttempt, sources: Sources) -> SpacesError | None:
        """Move the bytes, and then see that the storages are in place.

        What is wrong is given back, as it counts only if no update or withdrawal explains it.
        A PeerUnavailableError then closes the route.
        """

    def _look(self, attempt: ReadAttempt, sources: Sources, before: State | None) -> State:
        state, directory, peer = self._state(attempt), self._route.directory, self._route.peer
        if self._live and not undisturbed(before or state, state):
            raise RacedError
        if self._live:
            attempt.saw(state.version)
        if state.free_count != sources.free_count and len(self._copies):
            if state.free_count > peer.state.free_count:
                directory.catch_up(peer, state.free_count, attempt.op)
            if state.free_count > peer.state.free_count:
                raise peer.last_error or PeerUnavailableError("it did not answer in time")
            if directory.revision != attempt.revision:
                ids, now = (
                    sources.records[PIECE_ID],
                    directory.records(peer, sources.records[LAYOUT_ID]),
                )
                replaced = ids if now is None else ids[now[PIECE_ID] != ids]
                # What was the newest when the copy began may have become an old snapshot.
                if len(replaced) and not (
                    (before or attempt.old) and peer.still_has(replaced).all()
                ):
                    raise PieceGoneError
            sources.free_count = state.free_count
        return state

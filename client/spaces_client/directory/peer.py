"""One rank, as a reader knows it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from spaces_client.directory.channel import RankChannel
from spaces_core.errors import PeerUnavailableError, SpacesError, WrongPeerError
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import (
    Manifest,
    Member,
    OldSnapshot,
    PieceRegion,
    PinTerms,
    ReadTerms,
    RouteInfo,
)
from spaces_core.numbering import Numbering
from spaces_core.seqlock import State
from spaces_protos import spaces_pb2 as pb


class OwnRequest(Protocol):
    """A checked request to this process's own rank. A region is named by its index in it."""

    def check(self, before: State | None = None) -> State: ...

    def device_of(self, region: int) -> Any: ...

    def with_views(self, regions: Sequence[int], copy: Callable[[Sequence[Any]], None]) -> None: ...


class OwnUsage(Protocol):
    def take_report(self, report: pb.ReaderReport) -> None: ...


class OwnRank(Protocol):
    """The store of the rank in the client's own process, which the client uses with no call."""

    @property
    def usage(self) -> OwnUsage: ...

    def state(self) -> State: ...

    def manifest(self, since: int) -> Manifest: ...

    def old_records(self, version: int) -> Ints: ...

    def check_request(self, regions: Sequence[PieceRegion], terms: ReadTerms) -> OwnRequest: ...

    def pin(self, terms: PinTerms) -> int: ...

    def why_ended(self, pin_id: int) -> str: ...

    def updating_here(self, thread: int | None = None) -> bool: ...

    def subscribe(self, listener: Callable[[], None]) -> None: ...


class PeerMemory(Protocol):
    """Looks into the memory of a rank on this host, which costs that rank nothing."""

    def peek_state(self) -> State | None:
        """Give the rank's state as it is now, or None if its memory cannot be read."""

    def read_news(self) -> None:
        """Take in the manifest changes that the rank has posted, such as a new snapshot."""


@dataclass(eq=False)
class Peer:
    """A rank of the space. Only its directory changes it, under the directory's lock."""

    member: Member
    channel: RankChannel
    own: OwnRank | None = None
    access: RouteInfo = field(default_factory=RouteInfo)
    numbering: Numbering = field(default_factory=Numbering)
    old_snapshots: tuple[OldSnapshot, ...] = ()
    # The state of its cached manifest, except that the sequence is the highest seen anywhere.
    state: State = field(default_factory=State)
    # The highest manifest version that has come with a read or a pin.
    newest_manifest: int = 0
    # Why the last contact failed, until one succeeds.
    last_error: SpacesError | None = None
    # When the newest GetManifest call was sent, and when the newest that has ended was sent.
    asked: float = float("-inf")
    answered: float = float("-inf")
    # A call that reports the rank's next change is under way until this time, unless it is lost.
    watched_until: float = float("-inf")
    # Limits the calls that watch pins, as a connection carries only so many at once.
    watches: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(64))
    # The direct route sets this once it has found that it can read the rank's memory.
    memory: PeerMemory | None = None

    @property
    def rank(self) -> int:
        return self.member.rank

    @property
    def is_dead(self) -> bool:
        """Whether its process is known to be gone. A silent one may only have paused."""
        return isinstance(self.last_error, WrongPeerError)

    @property
    def kept_for_slow_readers(self) -> list[int]:
        """The version of the one extra snapshot that the rank has room for, if it keeps one."""
        if self.last_error is not None:
            return []
        return [old.version for old in self.old_snapshots if old.pinned]

    def peek_state(self) -> State | None:
        """The rank's state as it is now, if that can be had without a call."""
        return None if self.memory is None else self.memory.peek_state()

    def read_news(self) -> None:
        if self.memory is not None:
            self.memory.read_news()

    def still_has(self, piece_ids: Ints) -> NDArray[np.bool_]:
        """Whether each of these pieces belongs to one of the rank's old snapshots."""
        found = np.zeros(len(piece_ids), bool)
        for old in self.old_snapshots:
            found |= (old.first_id <= piece_ids) & (piece_ids <= old.last_id)
        return found

    def has_answered(self, since: float) -> bool:
        """Whether a GetManifest call sent at `since` or later has had an answer, or has failed."""
        return self.own is not None or self.answered >= since

    def unavailable(self, cause: object, needed_for: str) -> PeerUnavailableError:
        return PeerUnavailableError(
            f"Rank {self.rank} at {self.channel.address} is unavailable: {cause}. {needed_for} "
            "Check that the rank is running and can be reached, or allow a longer timeout."
        )


class PeerFailedError(Exception):
    """Carries a failure to the read loop together with the peer that it came from."""

    def __init__(self, peer: Peer, cause: SpacesError, name: str | None = None) -> None:
        self.peer, self.cause, self.name = peer, cause, name

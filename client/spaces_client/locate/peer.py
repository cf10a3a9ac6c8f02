"""One rank, as a reader knows it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from spaces_client.locate.channel import RankChannel
from spaces_core.errors import PeerUnavailableError, SpacesError, WrongPeerError
from spaces_core.manifest import Manifest, Member, Numbering, PieceRegion, RouteInfo
from spaces_core.seqlock import State


class OwnRequest(Protocol):
    """Regions of this process's own pieces, which it keeps alive. They go by their places."""

    def check(self, before: State | None = None) -> State: ...

    def device_of(self, region: int) -> Any: ...

    def with_views(self, regions: Sequence[int], copy: Callable[[Sequence[Any]], None]) -> None: ...


class OwnRank(Protocol):
    """The server in the client's own process."""

    def state(self) -> State: ...

    def manifest(self, since: int) -> Manifest: ...

    def check_request(self, regions: Sequence[PieceRegion]) -> OwnRequest: ...

    def pin(self, lease: int, version: int, seconds: float, renew: bool) -> int: ...

    def unpin(self, lease: int) -> None: ...

    def updating_here(self) -> bool: ...

    def subscribe(self, listener: Callable[[], None]) -> None: ...


@dataclass(eq=False)
class Peer:
    """Changed only by its directory, under that one's lock."""

    member: Member
    channel: RankChannel
    own: OwnRank | None = None
    access: RouteInfo = field(default_factory=RouteInfo)
    numbering: Numbering = field(default_factory=Numbering)
    # As of its cached manifest, except for the sequence, which is the highest seen anywhere.
    state: State = field(default_factory=State)
    # Why the last contact failed, until one succeeds.
    last_error: SpacesError | None = None
    # When the newest manifest call was sent, and the newest that has ended, well or badly.
    asked: float = float("-inf")
    answered: float = float("-inf")
    # Until when a call that reports its next change is under way, unless that call is lost.
    watched_until: float = float("-inf")
    # Reads the rank's seqlock with no help from it, where the direct route is open.
    peek_state: Callable[[], State | None] = lambda: None
    # Likewise takes in the changes to its manifest that it has posted, such as a new snapshot.
    read_news: Callable[[], None] = lambda: None

    @property
    def rank(self) -> int:
        return self.member.rank

    @property
    def is_dead(self) -> bool:
        """Whether its process is known to be gone. A silent one may only have paused."""
        return isinstance(self.last_error, WrongPeerError)

    def has_answered(self, since: float) -> bool:
        """Whether a call that was sent no earlier than `since` has ended, well or badly."""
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

"""The reader's half of the version protocol: a state machine with no I/O, threads or clocks.

Each method takes one event of a read and gives the next step. Peers and plans are only looked at.

    PLAN -> [PIN ...] -> [CATCH_UP] -> COPY -> DONE
      ^------------------ a race, a rank that stays behind, REFRESH or FAIL_OVER

- A result is one version. Each holder's seqlock vouches for the version of its bytes, and a copy
  counts only if all those are equal, and at least the floor. Nothing else is needed for that.
- The first copy disturbs nobody. If it races an update or meets two versions, the reader pins its
  holders at the highest version that it has seen, which is its target.
- All of a read's pins move to the target together, also those from an earlier plan. One that was
  left behind could hold a rank back from the collective in which another holder waits for it.
- Leases are renewed only while bytes move. A reader that waits for a rank that never catches up
  therefore holds the others back once, for one lease.
- The target falls back to the floor when a rank fails or returns, since the rank or the job that
  had the higher version may be gone.
- Every way back to PLAN checks the deadline, so every read ends.

The owner's half, spaces_server.store.version_rules, says why pins neither deadlock nor starve.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto

from spaces_client.locate.peer import Peer
from spaces_client.read.schedule import PlanOptions, ReadPlan
from spaces_core.errors import PeerUnavailableError, PieceGoneError, SpacesError, WrongPeerError


class Step(Enum):
    """What the driver does next, and the event with which it reports back."""

    PLAN = auto()  # Plan with `plan_options`: `planned`.
    PIN = auto()  # Pin the peers that `start_pinning` gives at `target`: `pinned`.
    CATCH_UP = auto()  # Wait a moment for the peers that are `behind`: `waited`.
    COPY = auto()  # Move all the bytes once: `copied`, `raced` or `failed`.
    REFRESH = auto()  # Fetch the manifest of `suspect`: `refreshed`.
    FAIL_OVER = auto()  # Report `suspect`, and ask all ranks for replicas. Then plan.
    TIME_OUT = auto()  # Raise an error that says who is at which version.
    DONE = auto()


class ReadRules:
    """`members` are the ranks of the reader's own job, if it has one.

    With `hold` nothing is copied, and the read is done once all its holders are pinned.
    """

    plan: ReadPlan
    # The peer that failed last, what it failed with, and whether it had failed before.
    suspect: Peer
    complaint: str
    failed_before: bool

    def __init__(
        self,
        floor: int,
        options: PlanOptions,
        deadline: float,
        lease_seconds: float,
        members: Sequence[Peer] = (),
        hold: bool = False,
    ) -> None:
        self.floor = self.target = floor
        self._options, self._deadline, self.lease_seconds = options, deadline, lease_seconds
        self._members, self._hold = members, hold
        self.pinning = False
        # Every peer that may hold a pin, and the pin's version if that is sure.
        self.pins: dict[Peer, int | None] = {}
        self._renew_at = float("inf")
        self._route_generation: int | None = None
        self._replacements = 0
        self._first_failures: dict[Peer, float] = {}

    def plan_options(self, route_generation: int) -> PlanOptions:
        if self._route_generation not in (None, route_generation):
            self.target, self.pins = self.floor, dict.fromkeys(self.pins)
            self._options = self._options._replace(version=0)
        self._route_generation = route_generation
        return self._options

    def planned(self, plan: ReadPlan, now: float) -> Step:
        self.plan = plan
        if plan.frozen:
            self.target = max(self.target, *plan.frozen)
        # No pin brings an old snapshot up to the target, so it would only hold the others back.
        if self.pinning and min(plan.frozen, default=self.target) == self.target and self._due():
            return Step.PIN
        return Step.CATCH_UP if self.target and self.behind() else self._level(now)

    def start_pinning(self, now: float) -> list[Peer]:
        earlier = [peer for peer in self.pins if peer not in self.plan.live]
        peers = self._due() + [peer for peer in earlier if peer.last_error is None]
        self.pins = self.pins | dict.fromkeys(peers + earlier)
        self._renew_at = min(self._renew_at, now + self.lease_seconds / 3)
        return peers

    def pinned(self, answers: Mapping[Peer, int | SpacesError], now: float) -> Step:
        for peer, answer in answers.items():
            if isinstance(answer, int):
                self.pins[peer] = answer
                self.target = max(self.target, answer)
            elif peer in self.plan.live:
                return self.failed(peer, answer, None, now)
        left_behind = set(self.pins.values()) - {None, self.target}
        if (self._due() or left_behind) and now < self._deadline:
            return Step.PIN
        return Step.CATCH_UP if self.behind() else self._level(now)

    def behind(self) -> list[Peer]:
        """The plan's holders that are not known to have reached the target."""
        behind = [peer for peer in self.plan.live if peer.state.version < self.target]
        for version, peers in self.plan.frozen.items():
            if version < self.target:
                behind += peers
        return behind

    def waited(self, now: float) -> Step:
        if not self.behind():
            return self._level(now)
        self._options = self._options._replace(version=self.target)
        return self._again(now)

    def progressed(self, now: float) -> list[Peer]:
        """Bytes have moved, on any thread. Gives the peers whose leases are to be renewed."""
        if now <= self._renew_at:
            return []
        self._renew_at = now + self.lease_seconds / 3
        return list(self.pins)

    def copied(self, versions: Collection[int], now: float) -> Step:
        if len(versions) > 1 or min(versions, default=self.floor) < self.floor:
            return self.raced(now)
        self.target = max(versions, default=self.target)
        return Step.DONE

    def raced(self, now: float) -> Step:
        self._pin_afresh()
        return self._again(now)

    def failed(self, peer: Peer, cause: SpacesError, name: str | None, now: float) -> Step:
        """A peer did not deliver its part of `name`. Raises if no better plan can come."""
        self.suspect, self._name = peer, name or next(iter(self.plan.holders))
        if not isinstance(cause, PieceGoneError):
            return self._fail_over(cause, now)
        # Once is a stale manifest. Twice is an owner that outruns this reader.
        self._replacements += 1
        served = self._replacements > 1 and bool(self.plan.frozen)
        self._options = self._options._replace(served=served)
        if self._replacements == 2 and self.plan.live:
            self._pin_afresh()
        return Step.REFRESH

    def refreshed(self, now: float) -> Step:
        if now < self._deadline and self.suspect.last_error is None:
            return Step.PLAN
        outrun = PeerUnavailableError("it kept replacing its pieces")
        return self._fail_over(self.suspect.last_error or outrun, now)

    def _fail_over(self, cause: SpacesError, now: float) -> Step:
        if not isinstance(cause, PeerUnavailableError):
            raise cause from None
        peer = self.suspect
        self.complaint, self.failed_before = str(cause), peer in self._first_failures
        since = self._first_failures.setdefault(peer, now)
        # A member's peers never come back. The others have been asked for a late replica.
        hopeless = (
            self.failed_before
            and self._members
            and (peer.is_dead or isinstance(cause, WrongPeerError))
            and all(member.has_answered(since) for member in self._members)
        )
        if hopeless or now >= self._deadline:
            needed_for = f"No other rank offers its part of {self._name!r}."
            raise peer.unavailable(cause, needed_for) from None
        return Step.FAIL_OVER

    def _due(self) -> list[Peer]:
        return [peer for peer in self.plan.live if self.pins.get(peer) != self.target]

    def _level(self, now: float) -> Step:
        """No holder is behind."""
        if not self._hold:
            return Step.COPY
        if self._due() or any(peer.state.version != self.target for peer in self.plan.live):
            return self.raced(now)
        return Step.DONE

    def _pin_afresh(self) -> None:
        self.pinning, self.pins = True, dict.fromkeys(self.pins)
        self.target = max([self.target, *(peer.state.version for peer in self.plan.live)])

    def _again(self, now: float) -> Step:
        return Step.PLAN if now < self._deadline else Step.TIME_OUT

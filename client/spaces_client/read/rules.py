"""The reader's half of the version protocol: a state machine with no I/O, threads or clocks.

Each method takes one event of a read and gives the next step. It only looks at peers and plans.

    PLAN -> [PIN ...] -> [CATCH_UP] -> COPY -> DONE
      ^------------------ a race, a rank that stays behind, REFRESH or FAIL_OVER

A read's *floor* is the lowest version that will do. Its *target* is the version that it is trying
to read, which is the highest that it has seen.

- A result is one version. Each holder's seqlock shows which version its bytes have. A copy counts
  only if all those versions are equal, and at least the floor. Nothing else is needed for that.
- A short first copy disturbs nobody. If it races an update or meets two versions, the reader pins
  its holders at the target. A long copy pins them as it goes, since an update in the middle would
  waste it, and the trainer would then have to wait for a whole second copy.
- A pin on a snapshot delays nothing. It makes the holder keep that version once it is replaced.
- A read whose snapshot was dropped may `join` an old one that is kept for others: see turns.py.
- All of a read's pins move to the target together, even those from an earlier plan. A pin that was
  left behind could keep a rank from the collective in which another holder waits for that rank.
- Pins are renewed only while bytes move. A reader that waits for a rank that never catches up
  therefore delays the other ranks only once, for one ttl.
- The target falls back to the floor when a rank fails or returns, since the rank or the job that
  had the higher version may be gone.
- A read of one exact version pins first, and ends with GONE once a holder is past that version.
- Every way back to PLAN checks the deadline, so every read ends.

The holder's half, spaces_server.store.version_rules, says why pins neither deadlock nor starve.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto

from spaces_client.directory.peer import Peer
from spaces_client.read.batch import VersionConstraint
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
    GONE = auto()  # Raise, as a holder is past the one version that will do.
    DONE = auto()


class Goal(Enum):
    """When a read is done."""

    PINNED = auto()  # Its holders will stop at the target.
    HELD = auto()  # Its holders are at the target, and pinned there.
    COPIED = auto()  # Its destinations have one version.


# A copy that has lasted this long pins its holders.
_LONG_SECONDS = 0.1


class ReadRules:
    """The state of one read. `members` are the ranks of the reader's own job, if it has one."""

    plan: ReadPlan
    # The peer that failed last, what it failed with, and whether it had failed before.
    suspect: Peer
    complaint: str
    failed_before: bool

    def __init__(
        self,
        wanted: VersionConstraint,
        options: PlanOptions,
        deadline: float,
        pin_ttl: float,
        members: Sequence[Peer] = (),
        goal: Goal = Goal.COPIED,
    ) -> None:
        self.wanted, self.goal, self._members = wanted, goal, members
        self.floor = self.target = wanted.least
        self._options, self.deadline, self.pin_ttl = options, deadline, pin_ttl
        # A read inside a `VersionPin` places no pins of its own.
        self._held = options.pinned is not None
        self.pinning = wanted.exact and not self._held
        # Every peer that may have a pin of this read, with the pin's version if that is known.
        self.pins: dict[Peer, int | None] = {}
        self._renew_at = self._pin_at = float("inf")
        self._route_generation: int | None = None
        self._replacements = 0
        self._joined: int | None = None
        self._first_failures: dict[Peer, float] = {}

    @property
    def has_chosen(self) -> bool:
        """Whether the read has settled on its target, so that an old snapshot of that will do."""
        is_pinned = any(pin is not None for pin in self.pins.values())
        return self.wanted.exact or is_pinned or self._joined == self.target

    def join(self, version: int | None) -> None:
        """Have a read without pins try the old snapshot of this version, if one is given."""
        if version is not None and version >= self.floor:
            self.target = self._joined = version

    def retarget(self, wanted: VersionConstraint, goal: Goal) -> None:
        """Give a read that has reached its goal a new one. It keeps its pins."""
        self.wanted, self.goal = wanted, goal
        self.floor = wanted.floor_in(self.plan.run_id)
        self.target = self.floor if wanted.exact else max(self.target, self.floor)

    def plan_options(self, route_generation: int) -> PlanOptions:
        if self._route_generation not in (None, route_generation):
            self.target, self.pins = self.floor, dict.fromkeys(self.pins)
            self._options = self._options._replace(version=0)
        self._route_generation = route_generation
        return self._options

    def planned(self, plan: ReadPlan, now: float) -> Step:
        self.plan = plan
        if (floor := self.wanted.floor_in(plan.run_id)) != self.floor:
            self.floor = self.target = floor
        if plan.frozen:
            self.target = max(self.target, *plan.frozen)
        if self._is_past():
            return Step.GONE
        # No pin brings a snapshot up to the target. Until it is there, pins would only delay the
        # live holders.
        level = not plan.live or min(plan.frozen, default=self.target) == self.target
        if self.pinning and level and self._due():
            return Step.PIN
        if self.pinning and level and self.goal is Goal.PINNED:
            return Step.DONE
        return Step.CATCH_UP if self.target and self.behind() else self._level(now)

    def start_pinning(self, now: float) -> list[Peer]:
        """Give the peers whose pins must be placed or moved, and note that they may have one."""
        holders = self._holders()
        earlier = [peer for peer in self.pins if peer not in holders]
        peers = self._due() + [peer for peer in earlier if peer.last_error is None]
        self.pins = self.pins | dict.fromkeys(peers + earlier)
        self._renew_at = min(self._renew_at, now + self.pin_ttl / 3)
        return peers

    def pinned(self, answers: Mapping[Peer, int | SpacesError], now: float) -> Step:
        holders = self._holders()
        for peer, answer in answers.items():
            if isinstance(answer, int):
                self.pins[peer] = answer
                self.target = max(self.target, answer)
            elif peer in holders:
                return self.failed(peer, answer, None, now)
        if self._is_past():
            return Step.GONE
        left_behind = set(self.pins.values()) - {None, self.target}
        if (self._due() or left_behind) and now < self.deadline:
            return Step.PIN
        if self.goal is Goal.PINNED:
            return Step.DONE
        return Step.CATCH_UP if self.behind() else self._level(now)

    def behind(self) -> list[Peer]:
        """The plan's holders that are not known to have reached the target."""
        return self.plan.behind(self.target)

    def waited(self, now: float) -> Step:
        behind = self.behind()
        if not behind:
            return self._level(now)
        if self.wanted.exact and self.pinning and now > self._renew_at:
            # The pins on these peers delay nobody yet, so place them again before they run out.
            # Otherwise the version could slip past.
            self.pins, self._renew_at = self.pins | dict.fromkeys(behind), float("inf")
        self._options = self._options._replace(version=self.target)
        return self._again(now)

    def progressed(self, now: float) -> tuple[list[Peer], bool]:
        """Note that bytes have moved. Any thread may call this.

        Gives the peers to send a pin to, and whether those are renewals.
        """
        if now > self._pin_at:
            self._pin_at, self._renew_at = float("inf"), now + self.pin_ttl / 3
            self.pinning, self.pins = True, dict.fromkeys(self._holders())
            return list(self.pins), False
        if now <= self._renew_at:
            return [], True
        self._renew_at = now + self.pin_ttl / 3
        return list(self.pins), True

    def copied(self, versions: Collection[int], now: float) -> Step:
        if len(versions) > 1 or min(versions, default=self.floor) < self.floor:
            return self.raced(now)
        self.target = max(versions, default=self.target)
        return Step.GONE if self._is_past() else Step.DONE

    def raced(self, now: float) -> Step:
        self._pin_afresh()
        return self._again(now)

    def failed(self, peer: Peer, cause: SpacesError, name: str | None, now: float) -> Step:
        """A peer did not deliver its part of `name`. Raises if no better plan can come."""
        self.suspect, self._name = peer, name or next(iter(self.plan.holders))
        if not isinstance(cause, PieceGoneError):
            return self._fail_over(cause, now)
        # The first time, the manifest was stale. The second time, the holder outruns this reader.
        self._replacements += 1
        pins_help = self.plan.snapshot_holders or (self._replacements == 2 and self.plan.live)
        if self._replacements > 1 and pins_help:
            self._pin_afresh()
        return Step.REFRESH

    def refreshed(self, now: float) -> Step:
        if now < self.deadline and self.suspect.last_error is None:
            return Step.PLAN
        outrun = PeerUnavailableError("it kept replacing its pieces")
        return self._fail_over(self.suspect.last_error or outrun, now)

    def _fail_over(self, cause: SpacesError, now: float) -> Step:
        if not isinstance(cause, PeerUnavailableError):
            raise cause from None
        peer = self.suspect
        self.complaint, self.failed_before = str(cause), peer in self._first_failures
        since = self._first_failures.setdefault(peer, now)
        # A dead rank of the reader's own job never comes back. So there is no hope once all the
        # others have been asked whether they have registered a replica.
        is_gone = bool(self._members) and (peer.is_dead or isinstance(cause, WrongPeerError))
        all_asked = all(member.has_answered(since) for member in self._members)
        hopeless = self.failed_before and is_gone and all_asked
        if hopeless or now >= self.deadline:
            needed_for = f"No other rank offers its part of {self._name!r}."
            raise peer.unavailable(cause, needed_for) from None
        return Step.FAIL_OVER

    def _holders(self) -> list[Peer]:
        """The plan's peers that can be pinned."""
        return list(self.plan.live.union(self.plan.snapshot_holders))

    def _due(self) -> list[Peer]:
        """The holders that are not known to be pinned at the target."""
        return [peer for peer in self._holders() if self.pins.get(peer) != self.target]

    def _is_past(self) -> bool:
        wanted = self.wanted
        restarted = bool(self.plan.shares) and wanted.run_id not in ("", self.plan.run_id)
        return wanted.exact and (restarted or self.target > wanted.least)

    def _level(self, now: float) -> Step:
        """The next step once no holder is behind the target."""
        if self.goal is Goal.COPIED:
            unhurried = self.pinning or self._held or self._options.once
            self._pin_at = float("inf") if unhurried else now + _LONG_SECONDS
            return Step.COPY
        if self._due() or any(peer.state.version != self.target for peer in self.plan.live):
            return self.raced(now)
        return Step.DONE

    def _pin_afresh(self) -> None:
        self.pinning, self.pins = True, dict.fromkeys(self.pins)
        self.target = max([self.target, *(peer.state.version for peer in self.plan.live)])

    def _again(self, now: float) -> Step:
        return Step.PLAN if now < self.deadline else Step.TIME_OUT

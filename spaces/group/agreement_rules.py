"""How the members of a group choose one version: a state machine with no I/O, threads or clocks.

    ready -> met -> pinned -> compared -> read -> DONE
      ^                ^---------'          |
      '----- any member has lost its version'

- The members meet before any of them pins, so a member that is late holds up no trainer.
- Each then pins, and proposes the version at which its holders will stop. It does not wait for them
  to get there, because another member's older pin may be what they are waiting for.
- All move to the highest proposal, and compare again until the proposals are equal.
- Of snapshots they first try the lowest, because a holder that is short of room keeps the oldest.
- Every message names its stage. If the stages of a round differ, all go back to the meeting.

Every member sees the same messages in each round, and so makes the same move. A member sends DONE
only after it has read the version of a round with equal proposals. The call succeeds only if all
send DONE in one round, and then all of them have come from the same comparison.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from spaces_client.readable import VersionConstraint
from spaces_core.errors import SettingError, VersionGoneError

_READY, _PINNED = "ready", "pinned"


class Proposal(NamedTuple):
    """The version that one member has pinned."""

    version: int
    run_id: str
    # The lowest version that will do for the member.
    floor: int
    # Whether it reads only snapshots, whose holders may still have an older version.
    may_fall_back: bool
    # Whether it reads nothing, so that any version suits it.
    is_empty: bool


class Move(Enum):
    """What every member does with the version that a comparison gives."""

    READ = auto()
    FALL_BACK = auto()  # Pin exactly that older version, and propose again.
    CATCH_UP = auto()  # Pin that version or a later one, and propose again.


class AgreementRules:
    """One member in one call. Each message that it gives goes to all members, itself included."""

    def __init__(self) -> None:
        self._meetings = 0
        self._tries_lowest = False

    def ready(self, wanted: VersionConstraint) -> Any:
        return _READY, wanted._replace(after=dict(wanted.after))

    def met(self, messages: Sequence[Any]) -> VersionConstraint | None:
        """The versions that will do for all members. None if all must send `ready` again."""
        if any(message[0] != _READY for message in messages):
            return None
        wishes = [VersionConstraint(*fields) for _, fields in messages]
        exact = {wish.least if wish.exact else None for wish in wishes}
        if len(exact) > 1:
            asked = ", ".join(sorted(map(str, exact)))
            raise SettingError(f"The members of the group pass different `version`s: {asked}.")
        # The lowest snapshot may be kept only by ranks that some members do not read. So the
        # attempts take turns between the lowest and the highest.
        self._meetings += 1
        self._tries_lowest = self._meetings % 2 == 1
        # The members may have made their last pulls from different runs.
        runs = {run for wish in wishes for run in wish.after}
        after = {run: max(wish.after.get(run, 0) for wish in wishes) for run in runs}
        return VersionConstraint(max(wish.least for wish in wishes), wishes[0].exact, after)

    def pinned(self, proposal: Proposal) -> Any:
        return _PINNED, proposal

    def compared(self, messages: Sequence[Any], *, has_time: bool) -> tuple[Move, Proposal]:
        """Raises VersionGoneError if this member must release its pin and meet the others again."""
        if any(message[0] != _PINNED for message in messages):
            raise VersionGoneError("Another member of the group lost its version.")
        everyone = [Proposal(*fields) for _, fields in messages]
        proposals = [one for one in everyone if not one.is_empty] or everyone[:1]
        lowest, highest = min(proposals), max(proposals)
        if len({one.run_id for one in proposals}) > 1:
            raise VersionGoneError("The members of the group are connected to different spaces.")
        if lowest.version == highest.version:
            return Move.READ, lowest
        if not has_time:
            raise VersionGoneError("The members of the group did not meet at one version in time.")
        tries_lowest, self._tries_lowest = self._tries_lowest, False
        suits_all = all(one.may_fall_back and one.floor <= lowest.version for one in proposals)
        if tries_lowest and suits_all:
            return Move.FALL_BACK, lowest
        return Move.CATCH_UP, highest

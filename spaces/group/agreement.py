"""How the members of a group come to hold one version.

They meet before anyone pins, so a member that is late holds up no trainer. Then each pins, and all
move to the highest version that any was given. They say so before their holders have got there,
since another member's older pin may be what those are waiting for.

Of snapshots, they first try the lowest, since holders that are short of room keep the oldest.
"""

from __future__ import annotations

from typing import NamedTuple

from spaces.group.store import GroupCall
from spaces_client.read.engine import Outcome
from spaces_client.read.hold import Hold
from spaces_client.read.rules import VersionConstraint
from spaces_core.errors import SettingError, VersionGoneError
from spaces_core.threads.operation import Operation


class _Offer(NamedTuple):
    version: int
    run_id: str
    floor: int
    may_fall_back: bool


def meet(call: GroupCall, wanted: VersionConstraint, op: Operation) -> VersionConstraint:
    """Wait for all members. Gives the versions that will do for all of them."""
    while (bodies := call.exchange("ready", wanted._replace(after=dict(wanted.after)), op)) is None:
        pass
    call.meetings += 1
    everyone = [VersionConstraint(*body) for body in bodies]
    if len(versions := {one.least if one.exact else None for one in everyone}) > 1:
        asked = ", ".join(sorted(map(str, versions)))
        raise SettingError(f"The members of the group pass different `version`s: {asked}.")
    # Members may have last pulled from different runs.
    after = {
        run: max(one.after.get(run, 0) for one in everyone) for o in everyone for run in o.after
    }
    return VersionConstraint(max(one.least for one in everyone), wanted.exact, after)


def agree(call: GroupCall, hold: Hold, op: Operation) -> Outcome:
    """Raises VersionGoneError if all must start again."""
    # The lowest snapshot may be held only on ranks that others do not read, so take turns.
    least, lowest = 0, call.meetings % 2 == 1
    while True:
        own = hold.propose(least)
        body = None if hold.is_empty else _Offer(*own, hold.floor, lowest and not hold.is_live)
        if (bodies := call.exchange("pinned", body, op)) is None:
            raise VersionGoneError("Another member of the group lost its version.")
        offers = [_Offer(*body) for body in bodies if body] or [_Offer(*own, 0, False)]
        low, high = min(offers), max(offers)
        if len({offer.run_id for offer in offers}) > 1:
            raise VersionGoneError("The members of the group are connected to different spaces.")
        if low.version == high.version:
            return Outcome(low.version, low.run_id)
        if not op.remaining():
            raise VersionGoneError("The members of the group did not meet at one version in time.")
        if all(offer.may_fall_back and offer.floor <= low.version for offer in offers):
            hold.fall_back(low.version)
        else:
            least = high.version
        lowest = False

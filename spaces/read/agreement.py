"""How the members of a group come to hold one version.

They meet before anyone pins, so a member that is late holds up no trainer. Then each pins, and all
move to the highest version that any was given. They say so before their holders have got there,
since another member's older pin may be what those are waiting for.

Of snapshots, they first try the lowest, since holders that are short of room keep the oldest.
"""

from __future__ import annotations

from spaces.read.group import GroupCall
from spaces_client.read.engine import Outcome
from spaces_client.read.hold import Hold
from spaces_client.read.rules import Wanted
from spaces_client.runtime.operation import Operation
from spaces_core.errors import SettingError, VersionGoneError


def meet(call: GroupCall, wanted: Wanted, run_id: str, op: Operation) -> Wanted:
    """Wait for all members. Gives the versions that will do for all of them."""
    while (bodies := call.exchange("ready", wanted, op)) is None:
        pass
    everyone = [Wanted(least, exact, (run, after)) for least, exact, (run, after) in bodies]
    if len(versions := {one.least if one.exact else None for one in everyone}) > 1:
        asked = ", ".join(sorted(map(str, versions)))
        raise SettingError(f"The members of the group pass different `version`s: {asked}.")
    afters = (one.after for one in everyone if one.after[0] == run_id)
    least = max(one.least for one in everyone)
    return Wanted(least, wanted.exact, max(afters, default=wanted.after))


def agree(call: GroupCall, hold: Hold, op: Operation, *, lowest: bool) -> Outcome:
    """Raises VersionGoneError if all must start again.

    The `lowest` snapshot may be held only on ranks that others do not read, so vary that.
    """
    least = 0
    while True:
        own = hold.propose(least)
        body = None if hold.is_empty else (*own, lowest and not hold.is_live)
        if (bodies := call.exchange("pinned", body, op)) is None:
            raise VersionGoneError("Another member of the group lost its version.")
        offers = {Outcome(*body[:2]) for body in bodies if body} or {Outcome(0, "")}
        if len({offer.run_id for offer in offers}) > 1:
            raise VersionGoneError("The members of the group are connected to different spaces.")
        if len(offers) == 1:
            return offers.pop()
        if not op.remaining():
            raise VersionGoneError("The members of the group did not meet at one version in time.")
        if all(body[2] for body in bodies if body):
            hold.fall_back(min(offers).version)
        else:
            least = max(offers).version
        lowest = False

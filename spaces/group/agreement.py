"""`Agreement`: lets the members of a group read one version, or else has all of them raise.

It carries out what `agreement_rules.py` decides, with a pin.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import TYPE_CHECKING, Any, TypeVar

from spaces.group.agreement_rules import AgreementRules, Move, Proposal
from spaces.group.spec import GroupSpec
from spaces.group.store_group import Seat, StoreGroup, seat_in
from spaces.group.verdict_rules import DONE
from spaces_client.readable import Outcome, VersionConstraint
from spaces_core.faults import fault_point
from spaces_core.threads.operation import Operation

if TYPE_CHECKING:
    from spaces_client.client import VersionPin


Result = TypeVar("Result")


class Agreement(StoreGroup):
    """One member's side of one call: `meet`, pin, `choose`, read, and `finish`.

    After a VersionGoneError, or if `finish` gives False, release the pin and `meet` again. Make
    `check` the operation's `check_cancelled`, since it raises once any member has failed.
    """

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._choice = AgreementRules()

    def meet(self, wanted: VersionConstraint, op: Operation) -> VersionConstraint:
        """Wait for all members. Gives the versions that will do for all of them."""
        common = None
        while common is None:
            common = self._choice.met(self._exchange(self._choice.ready(wanted), op))
        fault_point("agreement.met")
        return common

    def choose(self, pin: VersionPin, op: Operation) -> Outcome:
        """Move the pin until all members have pinned one version, and give that version."""
        least = 0
        while True:
            own = Proposal(*pin.propose(least), pin.floor, not pin.is_live, pin.is_empty)
            fault_point("agreement.proposed", own.version)
            messages = self._exchange(self._choice.pinned(own), op)
            move, chosen = self._choice.compared(messages, has_time=op.remaining() > 0)
            if move is Move.READ:
                fault_point("agreement.chosen", op)
                return Outcome(chosen.version, chosen.run_id)
            if move is Move.FALL_BACK:
                pin.fall_back(chosen.version)
            else:
                least = chosen.version

    def finish(self, op: Operation) -> bool:
        """Say that this member has its part. Gives False if another member has lost the version."""
        return self.exchange(DONE, op) is None

    def follow(self, future: Future[Any]) -> None:
        """Tell the other members if work that was left to the background has failed."""
        error = CancelledError() if future.cancelled() else future.exception()
        if error is not None:
            self.fail(error)

    def _exchange(self, message: Any, op: Operation) -> list[Any]:
        messages = self.exchange(message, op)
        assert messages is not None, "Only a round in which all members are done ends the call."
        return messages


def in_group(spec: GroupSpec | None, work: Callable[[Agreement | None], Result]) -> Result:
    """Make this process's next call in a group. Whatever `work` raises, the other members hear."""
    seat = None if spec is None else seat_in(spec)
    if seat is None or seat.size == 1:
        return work(None)
    group = Agreement(seat)
    try:
        group.start()
        return work(group)
    except BaseException as error:
        group.start()
        group.fail(error)
        raise

"""How the ranks of a collective meet in the mailbox, and what it means if one of them does not.

A rank greets the others with its contribution, which is its data under a label that spells out all
that the ranks must agree on. So a rank that is here without the expected contribution has made
another call, and a rank whose contribution has gone too early has given up.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError

from spaces.collectives.state import CollectiveState
from spaces.group.base import IsReady
from spaces.group.mailbox_group import POLL_SECONDS, MailboxGroup, MemberLostError
from spaces.publish.position import Position
from spaces_client.plan.views import View
from spaces_core import errors
from spaces_core.threads.operation import Operation

_CONTRIBUTION = "="


class Meeting(MailboxGroup):
    """Every rank reads from every other."""

    consequence = "A collective needs every rank."

    def __init__(
        self,
        state: CollectiveState,
        kind: str,
        number: int,
        position: Position,
        suffix: str,
        pause: Callable[[], float],
    ) -> None:
        self._state, self._kind = state, kind
        super().__init__(state.log, number, position, suffix, pause)
        self.senders = state.others
        # The label of the contributions, once the call's terms are known.
        self.label = ""
        # Whether the call depends on the others' contributions now, and whether it has ended badly.
        self.needs_contributions = self.is_given_up = False

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self.subject = f"collective {self.mailbox.number} ({self._kind})"
        # The ranks whose contributions have been seen.
        self._arrived: set[int] = set()
        # The directory's count of events when `check` last looked at all ranks.
        self._checked_at = -1
        self._look_up_at = 0.0

    def set_terms(self, terms: str) -> None:
        self.label = f"{_CONTRIBUTION}{self._kind}({terms})"

    def has_arrived(self, rank: int) -> bool:
        """Raises if the rank's contribution will never come, or has gone too early."""
        # In this order, because the greeting comes no earlier than the contribution.
        is_expected = rank in self._arrived or self.is_here(rank) or self.has_failed(rank)
        is_dead = self.peers[rank].is_dead
        if self.mailbox.has(rank, self.label) and not is_dead:
            self._arrived.add(rank)
            return True
        if is_expected or is_dead:
            raise MemberLostError(rank)
        return False

    def check(self) -> None:
        """Ends the call's waits and reads as soon as it cannot succeed."""
        if self.is_given_up:
            raise CancelledError
        event_count = self._directory.event_count
        if self.needs_contributions and event_count != self._checked_at:
            for rank in self.senders:
                self.has_arrived(rank)
            self._checked_at = event_count

    def require(self, ranks: Iterable[int], is_ready: IsReady, op: Operation, action: str) -> None:
        """`wait_for`, which raises unless all come in time. `action` is as for `too_late`."""
        with self.explaining():
            missing = self.wait_for(ranks, is_ready, op)
        if missing:
            raise self.too_late(missing, op, action)

    def views(self, label: str, ranks: Iterable[int]) -> list[View]:
        """The tensors that these ranks have been seen to post under a label."""
        self._directory.sync_own()
        views = []
        for rank in ranks:
            view = self.mailbox.view(rank, label)
            if view is None:
                raise self.explain(rank)
            views.append(view)
        return views

    def check_in_step(self, op: Operation) -> None:
        """Raise if the contributions may belong to different steps of the job."""
        spread = self.spread()
        if self.position.is_past(spread.earliest):
            # The contributions may be cached ones, of a call that the others have given up since.
            with self.explaining():
                self._directory.refresh([self.peers[rank] for rank in self.senders], op)
                self.check()
        clocks = self.position.parted_by(spread)
        if clocks:
            raise errors.VersionConflictError(
                f"The ranks would mix two steps in {self.subject}: they differ in {clocks}, so one "
                "of them has missed a call. All ranks must make the same updates and collectives."
            )

    def stop_reading(self, sources: Iterable[int], op: Operation) -> None:
        """Make sure of the bytes that were read from these ranks, and let them release those."""
        # A rank that gives up lets its caller change the buffer. So the bytes count only if the
        # contribution is still there after the read, and the network routes do not check that.
        doubtful = [rank for rank in sources if rank != self.rank and self._may_have_let_go(rank)]
        since = time.monotonic()

        def has_answered(rank: int) -> bool:
            return self.peers[rank].answered >= since and not self.peers[rank].last_error

        with self.explaining():
            if doubtful:
                self._directory.ask([self.peers[rank] for rank in doubtful], since)
                self.require(doubtful, has_answered, op, "to answer in")
            self.check()
        self.needs_contributions = False
        self.say_done()

    def explain(self, rank: int) -> errors.SpacesError:
        theirs = self.mailbox.find(rank, _CONTRIBUTION)
        ours = self.label.removeprefix(_CONTRIBUTION)
        if theirs not in (None, ours) and not self.has_failed(rank):
            return self.disagreement(self.rank, f"called {ours}", rank, f"called {theirs}")
        error = super().explain(rank)
        if isinstance(error, errors.SettingError):
            # Another rank's bad timeout is no fault in this rank's arguments.
            return errors.PeerUnavailableError(str(error))
        return error

    def disagreement(self, rank: int, did: str, other: int, other_did: str) -> errors.SpacesError:
        return errors.LayoutError(
            f"The ranks disagree in {self.subject}: rank {rank} {did}, but rank {other} "
            f"{other_did}. All ranks must make the same calls in the same order, on tensors that "
            "fit together."
        )

    def _may_have_let_go(self, rank: int) -> bool:
        state = self.peers[rank].peek_state()
        return state is None or state.free_count != self.peers[rank].state.free_count

    def _sleep(self, missing: list[int], is_ready: IsReady, op: Operation, waited: float) -> None:
        if waited >= POLL_SECONDS and time.monotonic() >= self._look_up_at:
            self._look_up_at = time.monotonic() + POLL_SECONDS
            self.client.locator.raise_refusal()
            for rank in missing:
                self._check_not_closing(rank, op)
        super()._sleep(missing, is_ready, op, waited)

    def _check_not_closing(self, rank: int, op: Operation) -> None:
        """That a rank is closing its space does not show in its manifest."""
        if rank in self._arrived or not self._state.has_heard_leave(rank):
            return
        # The rank may have opened this call just before it began to close, so ask it afresh.
        peer = self.peers[rank]
        has_answered = self._directory.refresh([peer], op) and peer.last_error is None
        if has_answered and not self.has_arrived(rank):
            raise errors.PeerUnavailableError(
                f"Rank {rank} is closing its space, and never made {self.subject}. All ranks must "
                "make the same number of calls."
            )

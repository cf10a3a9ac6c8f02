"""One collective call on one rank: `open`, `meet`, `read`, and then `finish`.

A small call first tries the eager protocol of `eager.py`. The ranks turn to the mailbox, in
`meeting.py`, only if that does not end the call at once. There a call takes two one-way signals:
each rank's contribution, and its word that it has read the others'.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from spaces.adapters.shards import LocalShards
from spaces.collectives.eager import EagerCall
from spaces.collectives.meeting import Meeting
from spaces.collectives.state import state_of
from spaces.group.base import counted, this_thread
from spaces.group.mailbox_group import POLL_SECONDS
from spaces.publish.mailbox import Message
from spaces.publish.position import CounterRange, Position, read_clocks
from spaces.space import Spaces
from spaces_client.plan.views import View
from spaces_core.device import devices
from spaces_core.errors import SettingError, SpacesError
from spaces_core.faults import fault_point
from spaces_core.settings import CORES
from spaces_core.threads.future import SpacesFuture

Result = TypeVar("Result")

# About what it costs to hand a call to another thread and take its result back.
_HANDOVER_SECONDS = 0.0005


# Decorates a function that makes a CollectiveCall. Whatever it raises, the other ranks hear.
collective = counted(lambda space, **_: CollectiveCall(space, "a collective", None))


class CollectiveCall:
    """Make it inside a `collective` function. One thread uses it at a time.

    `number` and `suffix` are as for a `Mailbox`. By default the call gets the next number.
    """

    def __init__(
        self, space: Spaces, kind: str, timeout: float | None, number: int = 0, suffix: str = ""
    ) -> None:
        if not isinstance(space, Spaces):
            raise SettingError(
                f"{kind} takes a Spaces first, not a {type(space).__name__}. Only the ranks of a "
                "space take part in its collectives."
            )
        self.space, self.timeout, self.state = space, timeout, state_of(space)
        self.allocate = self.state.pool.allocate
        self._kind, self._first_number, self._suffix = kind, number, suffix
        self._meeting: Meeting | None = None
        self._eager: EagerCall | None = None
        # The messages with which this rank greets the others, until the ranks have met.
        self._opening: dict[str, Message] = {}
        # The ranks from which this rank has read.
        self._sources: set[int] = set()
        this_thread.call = self
        self._op = self.meeting.client.begin(timeout, self.meeting.check)

    @property
    def meeting(self) -> Meeting:
        """It is made on first use, so that `give_up` can complete what an interrupt cut short."""
        if self._meeting is None:
            state, position = self.state, Position({})
            if not self._first_number:
                # No call comes between the two assignments, so no interrupt can.
                self._first_number = state.log.count = state.log.count + 1
            if not self._suffix:
                position = state.positions.advance(read_clocks(self.space.version))
            number, suffix = self._first_number, self._suffix
            self._meeting = Meeting(state, self._kind, number, position, suffix, self._pause)
        return self._meeting

    def open(self, terms: str, data: LocalShards | None = None, flag: str | None = None) -> None:
        """Contribute data on terms that all ranks must share. A flag goes along, for `flagged`."""
        meeting = self.meeting
        meeting.set_terms(terms)
        self._opening = {meeting.label: data}
        if flag:
            self._opening[flag] = None
        if not self._suffix:
            agreed = meeting.label, meeting.position.counters
            self._eager = self.state.eager.open(self._first_number, agreed, data, flag)
        if self._eager is None:
            self._await_writes(data)
            meeting.greet(self._opening)

    def meet(self, check: Callable[[list[View]], object] = lambda _: None) -> list[View]:
        """Wait for all ranks, and give their contributions by rank. `check` may refuse those."""
        meeting, eager = self.meeting, self._eager
        if eager is not None:
            eager.wait(eager.poll, self._op.remaining())
            if not eager.met:
                meeting.greet(self._opening)
        while not self._met_eagerly():
            meeting.needs_contributions = True
            try:
                contributions = self._meet_in_mailbox(check)
                if contributions is not None:
                    return self._met(contributions, meeting.spread())
            except SpacesError as error:
                # A rank that has met the others eagerly withdraws its greeting, which is no error.
                if not self._met_eagerly():
                    self._leave_board()
                    if not meeting.rejoin(error):
                        raise
                    meeting.greet(self._opening)
        assert eager is not None
        meeting.needs_contributions = False
        contributions = eager.views()
        check(contributions)
        return self._met(contributions, CounterRange.of([meeting.position.counters]))

    def flagged(self, flag: str) -> bool:
        """Whether any rank has opened the call with this flag."""
        if self._eager is not None:
            return self._eager.flagged(flag)
        return any(self.meeting.mailbox.has(rank, flag) for rank in range(self.meeting.size))

    def contribute(self, stage: str, data: LocalShards) -> None:
        """Post the data of a later stage, which stays until the call ends."""
        self._await_writes(data)
        self.meeting.mailbox.post({stage: data})

    def await_stage(self, stage: str, ranks: Sequence[int]) -> list[View]:
        """Wait for what these ranks `contribute` in a later stage."""
        meeting = self.meeting
        meeting.require(ranks, lambda r: meeting.mailbox.has(r, stage), self._op, "to go on in")
        return meeting.views(stage, ranks)

    def read(self, reads: Sequence[tuple[int, View, torch.Tensor]]) -> None:
        """Fill each tensor from a view of that rank's data, all in one batch."""
        reads = [read for read in reads if read[1].numel]
        if not reads:
            return
        fault_point("collective.read")
        client = self.state.log.client
        if self._eager is not None:
            for rank, view, tensor in reads:
                self._eager.read(rank, view, tensor)
                client.engine.count("direct", rank, tensor.nbytes)
            return
        ranks, views, tensors = zip(*reads)
        self._sources.update(ranks)
        with self.meeting.explaining():
            # All ranks of this host are reading now, so they share its cores.
            client.read(views, tensors, self._op, cores=max(1, CORES // len(self.state.near)))

    def finish(self) -> None:
        """Wait until the others have read this rank's data, which the caller may then change."""
        if self._eager is None:
            self.meeting.stop_reading(self._sources, self._op)
        self._release()

    def finish_in_background(self, work: Callable[[], Result]) -> SpacesFuture[Result]:
        """Carry out the rest of an open call on another thread.

        The result does not wait for the others' reads, so the contribution must be a private copy.
        """

        def run() -> Result:
            try:
                result = work()
                if self._eager is None:
                    self.meeting.stop_reading(self._sources, self._op)
                    self.state.releases.add(release)
                else:
                    self.meeting.mailbox.close(succeeded=True)
                return result
            except BaseException as error:
                self.give_up(error)
                raise

        def release() -> None:
            try:
                self._release()
            except Exception as error:
                self.give_up(error)

        eager = self._eager
        if eager is not None and eager.wait(eager.poll, _HANDOVER_SECONDS) and eager.met:
            # All that is left is a few small copies, which take less than a change of threads.
            future = SpacesFuture[Result]()
            try:
                future.set_result(run())
            except Exception as error:
                future.set_exception(error)
            return future
        streams = devices.CallerStreams()

        def run_aside() -> Result:
            streams.adopt()
            return run()

        return self.state.reads.add(run_aside)

    def give_up(self, error: BaseException) -> None:
        """Count the call and tell the others. This also ends any part of it in the background."""
        meeting = self.meeting
        meeting.is_given_up, self._opening = True, {}
        self._leave_board()
        try:
            meeting.fail(error)
        finally:
            meeting.mailbox.close()

    def _met_eagerly(self) -> bool:
        eager = self._eager
        if eager is not None and eager.poll() and eager.is_off:
            self._eager = None
        return eager is not None and eager.met

    def _meet_in_mailbox(self, check: Callable[[list[View]], object]) -> list[View] | None:
        """Gives None if the ranks have met eagerly meanwhile."""
        meeting = self.meeting

        def is_ready(rank: int) -> bool:
            return self._met_eagerly() or meeting.has_arrived(rank)

        meeting.require(meeting.senders, is_ready, self._op, "to join")
        # A rank posts on its board before it greets, so what is not there by now never will be.
        if self._met_eagerly():
            return None
        self._leave_board()
        contributions = meeting.views(meeting.label, range(meeting.size))
        check(contributions)
        meeting.check_in_step(self._op)
        return contributions

    def _met(self, contributions: list[View], spread: CounterRange) -> list[View]:
        # This object lasts until the collector runs, and a pooled buffer must come back sooner.
        self._opening = {}
        self.state.positions.succeeded(spread)
        return contributions

    def _release(self) -> None:
        meeting, eager = self.meeting, self._eager
        is_done: Callable[[int], bool] = meeting.is_done
        if eager is not None:
            # This process may exit once the call returns, and its board would go with it.
            is_done = eager.has_been_read_by
            eager.wait(lambda: all(map(is_done, meeting.senders)), self._op.remaining())
        meeting.require(meeting.senders, is_done, self._op, "to finish reading in")
        meeting.mailbox.close(succeeded=True)

    def _pause(self) -> float:
        """Nothing wakes a wait when a board changes, so an eager call has to poll."""
        eager = self._eager
        return POLL_SECONDS if eager is None else eager.pause()

    def _await_writes(self, data: LocalShards | None) -> None:
        found = devices.devices_of(tensor for _, tensor in data.boxes) if data else ()
        devices.wait(devices.record(found, all_streams=True), self._op.remaining())

    def _leave_board(self) -> None:
        if not self._suffix:
            self.state.eager.decline(self.meeting.mailbox.number)
            self._eager = None

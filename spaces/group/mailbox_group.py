"""`MailboxGroup`: a call whose members are the ranks of a space, as in a save or a collective.

A rank greets the others when it comes to the call. The greeting stays until the call ends, and
carries the rank's position in its job, by which `publish/position.py` tells when a rank has missed
a call. Such a rank has met the others under a number that is too low, and `rejoin`s under the next.

A rank says that it is done once it needs nothing more from the others. It withdraws its messages
when each rank that reads them is done too, has left or is dead. So a message outlasts all of its
readers, and nothing is left of a call that has succeeded.
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from spaces.group.base import FAILURE_FORM, Failure, Group, IsReady
from spaces.publish.mailbox import GREETING, NOTE, CallLog, Mailbox, Message
from spaces.publish.messages import pack
from spaces.publish.position import CounterRange, Counters, Position
from spaces_core.documents import check_form
from spaces_core.errors import SpacesError
from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.operation import Operation

# Gives an answer for each rank, from the messages of all ranks.
Decide = Callable[[list[Any]], Sequence[Any]]

# A wait looks up this often, and counts as long once it has lasted so long.
POLL_SECONDS = 0.25
# The longest wait for a greeting or a note that its sender is known to have published.
_READ_SECONDS = 2 * STALL_SECONDS
_DONE = "done"


class MemberLostError(Exception):
    """Ends a read that needs a rank which has left the call. `explaining` then finds out why.

    Finding out takes another read, which must not begin in the middle of the first.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank


class MailboxGroup(Group):
    """One thread uses it at a time. In `exchange`, rank 0 hears all others, and they hear it.

    `number` and `suffix` are as for a `Mailbox`. `pause` says how long a wait may sleep at a time.
    """

    # A sentence for errors, on what it means for the call that a rank is missing.
    consequence: str

    def __init__(
        self,
        log: CallLog,
        number: int,
        position: Position,
        suffix: str = "",
        pause: Callable[[], float] = lambda: POLL_SECONDS,
    ) -> None:
        self.client, self._directory = log.client, log.client.directory
        self._log, self.position, self._pause = log, position, pause
        self.peers = self._directory.peers
        super().__init__(self._directory.roster.rank, len(self.peers))
        # The ranks whose messages this rank reads.
        self.senders: Sequence[int] = [0] if self.rank else range(1, self.size)
        self.mailbox = Mailbox(log, number, suffix)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._failure = None
        self._round = 0
        # The senders that have spoken in the last round.
        self.heard: list[int] = []
        # Since when each sender has not been answering.
        self._silent_since: dict[int, float] = {}
        # The greetings and notes that have been read, by sender and label. None if that failed.
        self._received: dict[tuple[int, str], Any] = {}
        # All that is known of the ranks' positions.
        self._counters: list[Counters] = [self.position.counters]

    def greet(self, messages: Mapping[str, Message]) -> None:
        """Post the call's first messages. From now on until `close`, this rank `is_here`."""
        counters = pack(self.position.counters)
        self.mailbox.post({GREETING: counters, self._position_label(): None, **messages})

    def is_here(self, rank: int) -> bool:
        return self.mailbox.has(rank, GREETING)

    def has_failed(self, rank: int) -> bool:
        return self.mailbox.has(rank, NOTE)

    def exchange(self, message: Any, op: Operation, decide: Decide) -> Any:
        """Send this rank's message of the next round. Gives its answer from rank 0's `decide`."""
        if self.rank:
            self.mailbox.post({f"{self._round + 1}/0": pack((self.position.counters, message))})
            ((spread, answer),) = self._collect(op)
            self._counters += spread
            return answer
        messages = [message]
        for counters, theirs in self._collect(op):
            self._counters.append(counters)
            messages.append(theirs)
        answers, spread = decide(messages), self.known_spread()
        self.mailbox.post({f"{self._round}/{r}": pack((spread, answers[r])) for r in self.senders})
        return answers[0]

    def await_round(self, op: Operation) -> list[int]:
        """Wait until each sender has spoken in the next round, or is lost. Gives the late ones.

        This goes on after one of them has failed, because the others may still be at work.
        """
        self._round += 1
        label = f"{self._round}/{self.rank}"

        def has_spoken(rank: int) -> bool:
            return self.mailbox.has(rank, label) or self.has_failed(rank)

        late = self.wait_for(self.senders, lambda rank: has_spoken(rank) or self._is_lost(rank), op)
        self.heard = list(filter(has_spoken, self.senders))
        return late

    def _collect(self, op: Operation) -> list[Any]:
        late = self.await_round(op)
        label, messages = f"{self._round}/{self.rank}", []
        for rank in self.senders:
            if rank in late and self.peers[rank].last_error is None:
                continue
            message = None
            if not self.has_failed(rank):
                message = self.mailbox.receive(rank, label, None, op.check_cancelled)
            if message is None:
                raise self.explain(rank)
            form = ([dict] if self.rank else dict, object)
            messages.append(check_form(message, form, f"Rank {rank}'s message"))
            # The message tells the sender's position, so its greeting need not be read.
            self._received[rank, GREETING] = None
        if late:
            raise self.too_late(late, op, "to join" if self._round == 1 else "to finish")
        return messages

    def _is_lost(self, rank: int) -> bool:
        peer, now = self.peers[rank], time.monotonic()
        if peer.last_error is None:
            self._silent_since.pop(rank, None)
            return False
        return peer.is_dead or now - self._silent_since.setdefault(rank, now) > self.client.timeout

    def explain(self, rank: int) -> SpacesError:
        """The error for a rank that does not have the message that was expected of it."""
        failure = self._failure_of(rank)
        if failure is None:
            peer = self.peers[rank]
            return peer.unavailable(peer.last_error or "it has given up", self.consequence)
        self.pass_on(failure)
        return failure.as_error()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except MemberLostError as lost:
            raise self.explain(lost.rank) from None

    def spread(self) -> CounterRange:
        """How far apart the ranks are that this rank has heard of."""
        same_position = self._position_label()
        for rank in self.senders:
            # The label spares a read of the greeting in the usual case.
            if self.is_here(rank) and not self.mailbox.has(rank, same_position):
                self._read_once(rank, GREETING)
            self._failure_of(rank)
        return self.known_spread()

    def known_spread(self) -> CounterRange:
        """`spread`, from what has been read so far. After an `exchange`, it covers all ranks."""
        return CounterRange.of(self._counters)

    def rejoin(self, error: BaseException) -> bool:
        """After an error, take the next number if this one is of a call that this rank missed."""
        if not self.position.is_past(self.spread().earliest):
            return False
        self.fail(error)
        self.mailbox.close()
        number = self.mailbox.number
        following = Mailbox(self._log, number + 1)
        if self._log.count != number:
            # A later call of this rank has that number already.
            return False
        # No call comes between these assignments, so no interrupt can.
        self._log.count, self.mailbox = number + 1, following
        self._start_afresh()
        return True

    def fail(self, error: BaseException) -> None:
        # The note passes on the earliest position, for ranks that do not hear it themselves.
        # After an interrupt there is no time to read any.
        if isinstance(error, SpacesError):
            with suppress(SpacesError):
                self.spread()
        super().fail(error)

    def say_done(self) -> None:
        """Tell the others that this rank reads no more of their messages."""
        self.mailbox.post({_DONE: None})

    def is_done(self, rank: int) -> bool:
        return not self.is_here(rank) or self.mailbox.has(rank, _DONE) or self.peers[rank].is_dead

    def _announce_failure(self) -> None:
        self.mailbox.leave_note(pack((self.known_spread().earliest, self._failure)))

    def _failure_of(self, rank: int) -> Failure | None:
        note = self._read_once(rank, NOTE) if self.has_failed(rank) else None
        return None if note is None else Failure(*note[1])

    def _read_once(self, rank: int, label: str) -> Any:
        if (rank, label) not in self._received:
            value = self.mailbox.receive(rank, label, _READ_SECONDS, None)
            self._received[rank, label] = None
            if value is not None:
                form = (dict, FAILURE_FORM) if label == NOTE else dict
                self._received[rank, label] = check_form(value, form, f"Rank {rank}'s message")
                self._counters.append(value[0] if label == NOTE else value)
        return self._received[rank, label]

    def _position_label(self) -> str:
        counters = pack(sorted(self.position.counters.items()))
        return "at " + hashlib.blake2b(counters, digest_size=8).hexdigest()

    def _sleep(self, missing: list[int], is_ready: IsReady, op: Operation, waited: float) -> None:
        # In a long wait, a rank that has already come may know why another never will.
        watched = [
            self.peers[rank] for rank in (missing if waited < POLL_SECONDS else self.senders)
        ]
        self._directory.wait_for(lambda: any(map(is_ready, missing)), op, self._pause(), watched)

"""`StoreGroup`: a call whose members talk through a torch.distributed store, as in a group pull.

The members may belong to no space. A process group lends only its store, because its collectives
cannot be given up and may be in use on another thread. `verdict_rules.py` has the protocol.
"""

from __future__ import annotations

import json
import threading
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from spaces.group.base import Failure, Group, IsReady
from spaces.group.spec import GroupSpec
from spaces.group.verdict_rules import (
    BEAT_SECONDS,
    DONE,
    SILENT_SECONDS,
    CallCount,
    GroupVerdict,
    MemberPost,
    VerdictRules,
    parse_post,
    parse_verdict,
)
from spaces_core.arguments import integer
from spaces_core.errors import ArgumentError, SettingError, SpacesError
from spaces_core.faults import fault_point
from spaces_core.threads import workers
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups

# Between two polls, the thread sleeps for a share of the time that the round has lasted so far.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 8, 0.0002, 0.02


class Seat:
    """This process's place in a group, which lasts from call to call. Its calls use it in turn."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.store: dist.Store = dist.PrefixStore(f"spaces/pull/{size}", store)
        self.rank, self.size = rank, size
        self.last_call: StoreGroup | None = None
        self._keys = [*map(str, range(size)), "verdict"]
        # The posts as this process first saw them. One that stays so may be a dead process's.
        self._found: list[bytes] = [b""] * size
        self._count: CallCount | None = None

    def next_number(self) -> int:
        if self._count is None:
            # A store's client does one thing at a time, and the job's own waits may be long.
            self.store = self.store.clone()  # type: ignore[attr-defined]
            for key in self._keys:
                self.store.compare_set(key, "", "[]")
            *self._found, verdict = self.store.multi_get(self._keys)
            posts = list(map(parse_post, self._found))
            self._count = CallCount(self.rank, posts, parse_verdict(verdict))
        return self._count.next(parse_verdict(self.store.get("verdict")))

    def read(self) -> tuple[list[MemberPost], bytes]:
        """The members' posts, and the text of the verdict."""
        *texts, verdict = self.store.multi_get(self._keys)
        fresh = (b"[]" if text == old else text for text, old in zip(texts, self._found))
        return list(map(parse_post, fresh)), verdict


_seats: WeakKeyDictionary[object, dict[tuple[int, int], Seat]] = WeakKeyDictionary()
_queueing = threading.Lock()


def seat_in(group: GroupSpec) -> Seat:
    if isinstance(group, dist.ProcessGroup):
        key: object = group
        store, rank, size = group.get_group_store(), group.rank(), group.size()
    elif isinstance(group, tuple) and len(group) == 3 and isinstance(group[0], dist.Store):
        key = store = group[0]
        rank, size = integer(group[1], "the rank"), integer(group[2], "the world size")
        if not 0 <= rank < size:
            raise SettingError(f"`group` gives rank {rank} of {size}. Ranks start at 0.")
    else:
        raise ArgumentError(
            "`group` must be a process group that this process is in, or (store, rank, "
            f"world_size), not {type(group).__name__}."
        )
    seats = _seats.setdefault(key, {})
    return seats.get((rank, size)) or seats.setdefault((rank, size), Seat(store, rank, size))


class StoreGroup(Group):
    """A thread of the call's own does all that touches the store, so a frozen store hangs nobody.

    The caller only sets `_sent`, `_failure` and `_has_timed_out`. That thread changes the rest.
    """

    subject = "the group's pull"
    advice = (
        "Check that all members are running and make the same pulls from the same space, or allow "
        "a longer timeout."
    )

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat.rank, seat.size)
        self._seat, self._wakeups = seat, Wakeups()
        self._sent: list[Any] = []
        self._has_timed_out = False
        # It is replaced once the call has its number.
        self._rules = VerdictRules(1, seat.size, 0)
        # The call before this one, until it has ended.
        self._earlier: StoreGroup | None = None
        # Empty while the call runs. Its first item is then the call's failure, or None.
        self._outcome: list[Failure | None] = []
        self._polled_at = time.monotonic()
        self._is_queued, self._started = False, threading.Lock()

    def start(self) -> None:
        """Take the next place in the order of calls. It does no harm to repeat this."""
        with _queueing:
            if not self._is_queued:
                # No call comes between these assignments, so no interrupt can.
                self._earlier, self._seat.last_call = self._seat.last_call, self
                self._is_queued = True
        start_thread_soon(self._run, "spaces-group", self._lose_store)

    def has_ended(self) -> bool:
        """A call also ends if its thread is stuck in the store."""
        if not self._outcome and time.monotonic() - self._polled_at > SILENT_SECONDS:
            self._lose_store(TimeoutError(f"it was silent for {SILENT_SECONDS:g} s"))
        return bool(self._outcome)

    def check(self) -> None:
        """Raise if the call has failed."""
        if self.has_ended() and self._outcome[0] is not None:
            raise self._outcome[0].as_error()

    def exchange(self, message: Any, op: Operation) -> list[Any] | None:
        """The message must survive a trip through JSON. Gives None if the call has succeeded."""
        self._sent.append(message)
        self._wakeups.notify()
        number = len(self._sent)

        def has_sent(rank: int) -> bool:
            return bool(self._outcome) or self._rules.has_sent(rank, number)

        messages = None
        # A member that has sent its message may be restarted, and then has to send it again.
        while messages is None and not self._outcome:
            missing = self.wait_for(range(self.size), has_sent, op)
            if missing:
                self._time_out(missing, op)
            messages = self._rules.messages(number)
        if messages == [DONE] * self.size:
            while not self._wakeups.wait_until(self.has_ended, BEAT_SECONDS):
                pass
        self.check()
        return None if self._outcome else messages

    def _time_out(self, missing: list[int], op: Operation) -> None:
        """Raises, unless the last member has sent DONE at this very moment."""
        absent = [rank for rank in self._rules.absent() if rank != self.rank]
        error = self.too_late(absent or missing, op, "to start" if absent else "to finish")
        self._has_timed_out = True
        self.fail(error)
        if self._outcome[:1] != [None]:
            raise error

    def _announce_failure(self) -> None:
        self._wakeups.notify()
        # The process may be about to end.
        self._wakeups.wait_until(lambda: self._outcome, 1)

    def _sleep(self, missing: list[int], is_ready: IsReady, op: Operation, waited: float) -> None:
        with op.interrupted_by(self._wakeups.notify), workers.parked():
            fault_point("group.waiting", missing, len(self._sent))
            seconds = min(op.remaining(), BEAT_SECONDS)
            self._wakeups.wait_until(lambda: op.cancelled or all(map(is_ready, missing)), seconds)
        op.check()
        self.check()
        if self._earlier is not None or not self._rules.absent():
            # An earlier call is at work, or the others are alive. Each has a timeout of its own.
            op.progressed()

    def _lose_store(self, error: Exception) -> None:
        failure = Failure.unavailable(
            f"The group's store does not answer ({error}). Its host, which is rank 0 of a process "
            "group, may have died or frozen. If so, make a new group."
        )
        self.pass_on(failure)
        self._outcome.append(failure)
        self._wakeups.notify()

    def _run(self) -> None:
        if not self._started.acquire(blocking=False):
            return
        while self._earlier is not None and not self._earlier.has_ended():
            time.sleep(10 * _SHORTEST_PAUSE)
            self._polled_at = time.monotonic()
        self._earlier = None
        try:
            self._rules = VerdictRules(self._seat.next_number(), self.size, time.time_ns())
            self._outcome.append(self._rules.failure_in(self._await_verdict()))
        except SpacesError as error:
            self._outcome.append(Failure.of(error))
        except Exception as error:
            self._lose_store(error)
        self._wakeups.notify()

    def _await_verdict(self) -> GroupVerdict:
        rules, store = self._rules, self._seat.store
        rounds, round_began = 0, time.monotonic()
        while True:
            count, now, sent = self._wakeups.count, time.monotonic(), list(self._sent)
            if len(sent) != rounds:
                rounds, round_began = len(sent), now
            post = rules.post_due(sent, now)
            if post is not None:
                store.set(str(self.rank), json.dumps(post))
            posts, text = self._seat.read()
            self._polled_at = time.monotonic()
            verdict = parse_verdict(text)
            if verdict.call >= rules.call:
                return verdict
            was_waiting = rules.messages(rounds) is None
            proposal = rules.observed(posts, verdict, self._failure, now, self._has_timed_out)
            if proposal is not None:
                proposed = json.dumps(proposal)
                if store.compare_set("verdict", text.decode(), proposed) == proposed.encode():
                    return proposal
            elif rounds and rules.messages(rounds) is None:
                pause = max((now - round_began) * _PAUSE_SHARE, _SHORTEST_PAUSE)
                self._wakeups.wait(count, min(pause, _LONGEST_PAUSE))
            else:
                if was_waiting:
                    # The caller has a round to take. This thread is not woken by its own news.
                    self._wakeups.notify()
                    count += 1
                self._wakeups.wait(count, BEAT_SECONDS)

"""How the processes of one `pull(group=)` talk: through a store, in rounds that end in a verdict.

Each member keeps one key up to date, with the number of its call, a heartbeat and its messages of
the last two rounds. Nobody is more than a round ahead, so those suffice. A call ends when a member
sets the verdict, by compare-and-set. All follow that one verdict, so they all return or all raise.

A process group lends only its store. Its collectives cannot be given up, and may be in use on
another thread.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from spaces_core.arguments import integer
from spaces_core.errors import (
    ArgumentError,
    PeerUnavailableError,
    SettingError,
    SpacesError,
    error_named,
)
from spaces_core.limits import STALL_SECONDS
from spaces_core.threads import workers
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups
from spaces_core.wording import list_ranks

Group = dist.ProcessGroup | tuple[dist.Store, int, int]
Result = TypeVar("Result")

_DONE = "done"
_BEAT_SECONDS = 0.25
_SILENT_SECONDS = 2 * STALL_SECONDS
# A wait sleeps for a share of the time that it has lasted, within limits.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 8, 0.0002, 0.02


class _Post(NamedTuple):
    call: int = 0
    beat: int = 0
    rounds: int = 0
    messages: Any = ()


class _Verdict(NamedTuple):
    call: int = 0
    last_success: int = 0
    error: str = ""
    message: str = ""


class _Member:
    """This process's place in a group. Its calls use the store in turn."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._shared = dist.PrefixStore(f"spaces/pull/{size}", store)
        self.store: dist.Store = self._shared
        self.rank, self.size, self.keys = rank, size, [*map(str, range(size)), "verdict"]
        self.last_call: GroupCall | None = None
        # The posts as this process first saw them. Those that stay so may be a dead process's.
        self.found: list[bytes] = []
        self._number: int | None = None

    def next_number(self) -> int:
        self._number = 1 + (self._last_number() if self._number is None else self._number)
        return self._number

    def _last_number(self) -> int:
        # A store's client does one thing at a time, and the job's own waits may be long.
        self.store = self._shared.clone()  # type: ignore[attr-defined]
        for key in self.keys:
            self.store.compare_set(key, "", "[]")
        *self.found, verdict = self.store.multi_get(self.keys)
        posts = [_Post(*json.loads(text)) for text in self.found]
        if not (last := posts[self.rank].call):
            return 0
        # One that has been restarted goes back into a call that never got under way, and skips
        # those that failed without it.
        unmet = all(post.rounds <= 1 for post in posts if post.call == last)
        return max(last - unmet, _Verdict(*json.loads(verdict)).call)


_members: WeakKeyDictionary[object, dict[tuple[int, int], _Member]] = WeakKeyDictionary()
_starting = threading.Lock()


def in_group(group: Group | None, work: Callable[[GroupCall | None], Result]) -> Result:
    """Make this process's next call in a group. Whatever `work` raises, the others hear of it."""
    if group is None or (member := _member_of(group)).size == 1:
        return work(None)
    call = GroupCall(member)
    try:
        call.start()
        return work(call)
    except BaseException as error:
        call.start()
        call.fail(error)
        raise


def _member_of(group: Group) -> _Member:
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
    members = _members.setdefault(key, {})
    return members.get((rank, size)) or members.setdefault((rank, size), _Member(store, rank, size))


class GroupCall:
    """A thread of its own does all that touches the store, so no wait depends on that."""

    def __init__(self, member: _Member) -> None:
        self._member, self._wakeups = member, Wakeups()
        # How often all have been ready to pin, which is the same on every member.
        self.meetings = 0
        # This member's messages so far, and the last round that is complete with all of its own.
        self._sent: list[tuple[str, Any]] = []
        self._received: tuple[int, list[Any]] = 0, []
        self._absent = [rank for rank in range(member.size) if rank != member.rank]
        self._failure: tuple[str, str] | None = None
        self._verdict: tuple[str, str] | None = None
        self._earlier: GroupCall | None = None
        self._polled = time.monotonic()
        self._is_queued, self._started = False, threading.Lock()

    def start(self) -> None:
        """It does no harm to repeat this."""
        with _starting:
            if not self._is_queued:
                # No call comes between these stores, so no interrupt can.
                self._earlier, self._member.last_call = self._member.last_call, self
                self._is_queued = True
        start_thread_soon(self._run, "spaces-group", self._lost)

    @property
    def has_ended(self) -> bool:
        """Also if its thread is stuck in the store."""
        if self._verdict is None and time.monotonic() - self._polled > _SILENT_SECONDS:
            self._lost(TimeoutError(f"it was silent for {_SILENT_SECONDS:g} s"))
        return self._verdict is not None

    def check(self) -> None:
        """Raise if the call has failed."""
        if self.has_ended and (verdict := self._verdict) and verdict[0]:
            raise error_named(*verdict)

    def exchange(self, kind: str, body: Any, op: Operation) -> list[Any] | None:
        """Everyone's body, or None if not all are at the same stage and so must start again."""
        number = self._send(kind, body)
        if not self._wait(lambda: self._received[0] == number, op):
            raise self._timed_out(op)
        kinds, bodies = zip(*self._received[1])
        return list(bodies) if set(kinds) == {kind} else None

    def finish(self, op: Operation) -> bool:
        """Say that this member has read its part. False if another has to start again."""
        number = self._send(_DONE, None)
        if not self._wait(lambda: bool(self._verdict) or self._received[0] == number, op):
            self.fail(error := self._timed_out(op))
            if self._verdict != ("", ""):
                raise error
        self.check()
        return self._verdict is not None

    def fail(self, error: BaseException) -> None:
        """Have the others raise. It waits a moment for that, as the process may be about to end."""
        kind = type(error) if isinstance(error, SpacesError) else PeerUnavailableError
        cause = str(error) if isinstance(error, SpacesError) else repr(error)
        message = f"Rank {self._member.rank} of the group has failed in this pull: {cause}"
        self._failure = self._failure or (kind.__name__, message)
        self._wakeups.notify()
        self._wakeups.wait_until(lambda: self._verdict is not None, 1)

    def follow(self, future: Future[Any]) -> None:
        """Call it when the work that was left to the background has ended."""
        if (error := CancelledError() if future.cancelled() else future.exception()) is not None:
            self.fail(error)

    def _send(self, kind: str, body: Any) -> int:
        self._sent.append((kind, body))
        self._wakeups.notify()
        return len(self._sent)

    def _wait(self, ready: Callable[[], bool], op: Operation) -> bool:
        with op.interrupted_by(self._wakeups.notify), workers.parked():
            while True:
                count = self._wakeups.count
                if ready():
                    return True
                op.check()
                self.check()
                if not self._absent or self._earlier is not None:
                    # The others are alive, or an earlier call is at work. Each has its own timeout.
                    op.progressed()
                if not op.remaining():
                    return False
                self._wakeups.wait(count, min(op.remaining(), _BEAT_SECONDS))

    def _timed_out(self, op: Operation) -> SpacesError:
        who = f"{list_ranks(self._absent)} to start" if self._absent else "the others to finish"
        return PeerUnavailableError(
            f"Rank {self._member.rank} of the group waited {op.timeout:g} s for {who} this pull. "
            "Check that all members are running and make the same pulls from the same space, or "
            "allow a longer timeout."
        )

    def _lost(self, error: Exception) -> None:
        message = (
            f"The group's store does not answer ({error}). Its host, which is rank 0 of a process "
            "group, may have died or frozen. If so, make a new group."
        )
        self._failure = self._failure or (PeerUnavailableError.__name__, message)
        self._verdict = self._verdict or (PeerUnavailableError.__name__, message)
        self._wakeups.notify()

    def _run(self) -> None:
        if not self._started.acquire(blocking=False):
            return
        while self._earlier is not None and not self._earlier.has_ended:
            time.sleep(10 * _SHORTEST_PAUSE)
            self._polled = time.monotonic()
        self._earlier = None
        try:
            number = self._member.next_number()
            verdict = self._take_part(number)
        except Exception as error:
            self._lost(error)
            return
        if verdict.last_success == number:
            self._verdict = "", ""
        elif verdict.call == number:
            self._verdict = verdict.error, verdict.message
        else:
            message = (
                "The rest of the group gave up on this pull before this rank came. Pull again."
            )
            self._verdict = PeerUnavailableError.__name__, message
        self._wakeups.notify()

    def _take_part(self, number: int) -> _Verdict:
        member, own, posted = self._member, _Post(beat=time.time_ns()), float("-inf")
        heard: dict[int, tuple[_Post, float]] = {}
        since = time.monotonic()
        while True:
            count, now, sent = self._wakeups.count, time.monotonic(), list(self._sent)
            if len(sent) != own.rounds or now - posted > _BEAT_SECONDS:
                since = now if len(sent) != own.rounds else since
                own, posted = _Post(number, own.beat + 1, len(sent), sent[-2:]), now
                member.store.set(str(member.rank), json.dumps(own))
            *texts, last = member.store.multi_get(member.keys)
            self._polled = time.monotonic()
            if (verdict := _Verdict(*json.loads(last))).call >= number:
                return verdict
            fresh = ("[]" if text == old else text for text, old in zip(texts, member.found))
            posts = [_Post(*json.loads(text)) for text in fresh]
            self._absent = [rank for rank, post in enumerate(posts) if post.call < number]
            for rank, post in enumerate(posts):
                if post.call >= number and heard.get(rank, (None,))[0] != post:
                    heard[rank] = post, now
            outcome = self._failure or _find_dead(heard, number, now) or self._collect(posts, own)
            if outcome is not None:
                success = verdict.last_success if outcome[0] else number
                decided = json.dumps(_Verdict(number, success, *outcome))
                if member.store.compare_set("verdict", last.decode(), decided) == decided.encode():
                    return _Verdict(number, success, *outcome)
                continue
            pause = min(max((now - since) * _PAUSE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._wakeups.wait(count, pause if self._received[0] < own.rounds else _BEAT_SECONDS)

    def _collect(self, posts: list[_Post], own: _Post) -> tuple[str, str] | None:
        """Hand over this round's messages once all are in. Gives a success if all are done."""
        arrived = all(post.call == own.call and post.rounds >= own.rounds for post in posts)
        if arrived and self._received[0] < own.rounds:
            messages = [post.messages[own.rounds - post.rounds - 1] for post in posts]
            if all(kind == _DONE for kind, _ in messages):
                return "", ""
            self._received = own.rounds, messages
            self._wakeups.notify()
        return None


def _find_dead(
    heard: dict[int, tuple[_Post, float]], call: int, now: float
) -> tuple[str, str] | None:
    dead = [r for r, (post, at) in heard.items() if post.call > call or now - at > _SILENT_SECONDS]
    if not dead:
        return None
    message = (
        f"In this pull, {list_ranks(dead)} of the group died or froze. Retry once all are back."
    )
    return PeerUnavailableError.__name__, message

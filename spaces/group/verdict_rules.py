"""How a call in a store ends alike for all members: a state machine with no I/O, threads or clocks.

Each member keeps one key up to date with a post: the number of its call, a heartbeat, and its
messages of the last two rounds. No member can be more than one round ahead, so two are enough.

One more key holds the verdict on the latest call, and changes only by compare-and-set. Any member
may propose a verdict: success once every member has sent `DONE` in one round, and failure once it
has failed itself or has found another member dead. The first proposal wins. Every member follows
the verdict and not what it has seen itself, so all members return or all raise.

A member that comes after the verdict on a later call can still learn the outcome of its own. A call
cannot succeed without it, so if its call succeeded, that is still the last call that did.

Such a member raises, like the others. Either it was late, and its next call meets theirs, or it has
skipped a call, and would be one behind for good. `CallCount` tells the two apart: if the others go
on to wait for the member in vain, its next call passes over all calls that have failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from spaces.group.base import FAILURE_FORM, Failure
from spaces_core.documents import check_form, malformed, parse_json
from spaces_core.errors import ProtocolError
from spaces_core.limits import STALL_SECONDS
from spaces_core.wording import list_ranks

# The message of a member that has done its part of the call.
DONE = "done"
BEAT_SECONDS = 0.25
# A member whose post has not changed for this long is taken for dead.
SILENT_SECONDS = 2 * STALL_SECONDS


class MemberPost(NamedTuple):
    call: int = 0
    beat: int = 0
    # How many messages the member has sent in this call, and the last two of them.
    rounds: int = 0
    messages: Any = ()


class GroupVerdict(NamedTuple):
    call: int = 0
    # The number of the latest call that has succeeded.
    last_success: int = 0
    # The fields of a Failure, unless `call` has succeeded.
    failure: Any = None
    # If the call has timed out, the members that never came to it.
    waited_for: Any = ()


def parse_post(text: bytes) -> MemberPost:
    what = "A member's post in the group's store"
    fields = parse_json(text, what, ProtocolError)
    if fields == []:
        return MemberPost()
    post = MemberPost(*check_form(fields, (int, int, int, list), what))
    if len(post.messages) != min(post.rounds, 2):
        raise malformed(what, "it lacks a message")
    return post


def parse_verdict(text: bytes) -> GroupVerdict:
    what = "The verdict in the group's store"
    fields = parse_json(text, what, ProtocolError)
    if fields == []:
        return GroupVerdict()
    verdict = GroupVerdict(*check_form(fields, (int, int, object, [int]), what))
    if verdict.last_success != verdict.call:
        check_form(verdict.failure, FAILURE_FORM, what)
    return verdict


class CallCount:
    """Numbers the calls of a process that finds these posts when it takes a rank's place.

    A restarted member goes back into a call that never got under way, and skips the calls that
    failed without it.
    """

    def __init__(self, rank: int, posts: Sequence[MemberPost], verdict: GroupVerdict) -> None:
        self._rank, self._number = rank, posts[rank].call
        if self._number:
            if all(post.rounds <= 1 for post in posts if post.call == self._number):
                self._number -= 1
            self._number = max(self._number, verdict.call)
        # If this member's last call came too late, the number of the verdict that it found.
        self._found_when_late: int | None = None

    def next(self, verdict: GroupVerdict) -> int:
        """The number of a call that begins while this is the latest verdict."""
        self._number += 1
        has_failed_since = self._found_when_late not in (None, verdict.call)
        if has_failed_since and self._rank in verdict.waited_for:
            self._number = max(self._number, verdict.call + 1)
        self._found_when_late = verdict.call if verdict.call >= self._number else None
        return self._number


class VerdictRules:
    """One member in one call. The first `beat` must differ from that of any earlier process."""

    def __init__(self, call: int, size: int, beat: int) -> None:
        self.call = call
        self._own, self._posted_at = MemberPost(call, beat), float("-inf")
        self._posts: Sequence[MemberPost] = [MemberPost()] * size
        # When the post of each member that has come to this call was last seen to change.
        self._changed_at: dict[int, float] = {}

    def post_due(self, sent: Sequence[Any], now: float) -> MemberPost | None:
        """What to write under this member's key, if there is a new message or a beat is due."""
        if len(sent) == self._own.rounds and now - self._posted_at <= BEAT_SECONDS:
            return None
        self._own = MemberPost(self.call, self._own.beat + 1, len(sent), sent[-2:])
        self._posted_at = now
        return self._own

    def observed(
        self,
        posts: Sequence[MemberPost],
        verdict: GroupVerdict,
        failure: Failure | None,
        now: float,
        has_timed_out: bool,
    ) -> GroupVerdict | None:
        """Take in the store's keys while the call has no verdict. Gives a verdict to propose."""
        for rank, post in enumerate(posts):
            if post.call >= self.call and post != self._posts[rank]:
                self._changed_at[rank] = now
        self._posts = posts
        failure = failure or self._find_dead(now)
        if failure is not None:
            waited_for = self.absent() if has_timed_out else []
            return GroupVerdict(self.call, verdict.last_success, failure, waited_for)
        if self.messages(self._own.rounds) == [DONE] * len(posts):
            return GroupVerdict(self.call, self.call)
        return None

    def absent(self) -> list[int]:
        """The members that have not come to this call."""
        return [rank for rank, post in enumerate(self._posts) if post.call < self.call]

    def has_sent(self, rank: int, round_number: int) -> bool:
        post = self._posts[rank]
        return post.call == self.call and post.rounds >= round_number

    def messages(self, round_number: int) -> list[Any] | None:
        """All members' messages of this member's current round, or None while some are missing."""
        posts = self._posts
        if not all(post.call == self.call and post.rounds >= round_number > 0 for post in posts):
            return None
        return [post.messages[round_number - post.rounds - 1] for post in posts]

    def failure_in(self, verdict: GroupVerdict) -> Failure | None:
        """How the call has ended, given the verdict on this call or on a later one."""
        if verdict.last_success == self.call:
            return None
        if verdict.call == self.call:
            return Failure(*verdict.failure)
        return Failure.unavailable(
            "The rest of the group gave up on this pull before this rank came. Pull again."
        )

    def _find_dead(self, now: float) -> Failure | None:
        # A member that is in a later call, although this one has no verdict, was restarted.
        dead = [
            rank
            for rank, changed_at in self._changed_at.items()
            if self._posts[rank].call > self.call or now - changed_at > SILENT_SECONDS
        ]
        if not dead:
            return None
        return Failure.unavailable(
            f"In this pull, {list_ranks(dead)} of the group died or froze. Retry once all are back."
        )

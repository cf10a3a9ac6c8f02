"""The rounds of a save or a restore by several ranks.

A rank whose work fails still waits out the round, since the others may be fetching from it and have
files open. Rank 0 passes the failure on once all have settled, so all ranks raise the same error.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgpack
import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint.save.rounds import Rounds
from spaces.checkpoint.save.task import SaveTask, Verb
from spaces.group.base import Failure
from spaces.group.mailbox_group import Decide, MailboxGroup, MemberLostError
from spaces.publish.mailbox import EVERYONE, CallLog
from spaces.publish.messages import unpack
from spaces.publish.position import Position
from spaces_client.plan.views import View
from spaces_core.errors import CheckpointError, LayoutError, PeerUnavailableError, SpacesError
from spaces_core.geometry.boxes import Box
from spaces_core.wording import abbreviate

Result = TypeVar("Result")

# The others wait this much longer than rank 0, to hear from it which rank was late.
_GRACE_SECONDS = 5.0
# Only a wait this long is worth a call from every rank to every other.
_LONG_WAIT_SECONDS = 0.5
_CONSEQUENCES = {
    "save": "The path holds what it held before, or else all of this save.",
    "restore": "The state may be partly loaded.",
}


def next_call(calls: CallLog, position: Position, verb: Verb) -> MailboxGroup:
    """This rank's part in the next call. Saves and restores are counted together."""
    calls.count += 1
    group = MailboxGroup(calls, calls.count, position)
    group.subject, group.consequence = f"the {verb}", _CONSEQUENCES[verb]
    group.advice = (
        f"{group.consequence} For a longer wait, pass a space with a longer timeout. Every rank "
        f"must make the same {verb}s in the same order."
    )
    if verb == "save":
        group.advice += " To recover from a skipped one, put the step in the path or the state."
    return group


class GroupRounds(Rounds):
    """The rounds of several ranks. All of them happen inside one call of `run`."""

    _explained = SpacesError, MemberLostError

    def __init__(self, task: SaveTask, group: MailboxGroup) -> None:
        self.task, self._group, self._client = task, group, group.client
        self.rank, self.size = group.rank, group.size
        task.begin(group.client.directory.wake)

    def run(self, work: Callable[[Rounds], Result]) -> Result:
        """Unless the task was stopped, this returns or raises once the others know the outcome."""
        group, has_succeeded = self._group, False
        try:
            self.task.check()
            group.greet({})
            result = work(self)
            self._release()
            has_succeeded = True
            return result
        except BaseException as error:
            group.fail(self.task.stopped_by or error)
            if isinstance(error, SpacesError) and self.task.stopped_by is None:
                self._release()
            raise
        finally:
            group.mailbox.close(succeeded=has_succeeded)
            # Drop the cached references to the shared tensors now, and not at the next read.
            self._client.directory.sync_own()

    def round(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        group = self._group
        seconds += self._client.timeout + (_GRACE_SECONDS if self.rank else 0)

        def decide_for_all(messages: list[bytes]) -> list[bytes]:
            try:
                return self._decide(decide, messages)
            except SpacesError as error:
                # The error concerns all ranks, so its text should not blame rank 0.
                if self.task.stopped_by is None:
                    group.pass_on(Failure.of(error))
                raise

        try:
            self._check_in_step()
            with group.explaining():
                message = self._attempt(lambda: msgpack.packb(work()))
            # After a stop, the state may have changed while it was read.
            self.task.check()
        except SpacesError as error:
            if self.rank:
                group.fail(self.task.stopped_by or error)
            group.await_round(self._client.begin(seconds, self.task.check))
            raise
        op = self._client.begin(seconds, self.task.check)
        return unpack(group.exchange(message, op, decide_for_all))

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        self._group.mailbox.post(tensors, EVERYONE)

    def fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        client, name = self._client, self._group.mailbox.name
        op = client.begin(None, self._check_present)
        try:
            infos = client.locator.describe_all([name(EVERYONE, key) for key, _, _ in wanted], op)
            views = [View.whole(info).crop(box) for info, (_, box, _) in zip(infos, wanted)]
            client.read(views, [into for _, _, into in wanted], op)
        except (LayoutError, LookupError, PeerUnavailableError) as error:
            # These errors name the tensors by their hidden names, which mean nothing to the user.
            for peer in self._group.peers:
                if peer.last_error is not None:
                    raise MemberLostError(peer.rank) from error
            keys = abbreviate(list(dict.fromkeys(repr(key) for key, _, _ in wanted)))
            raise type(error)(
                f"Rank {self.rank} cannot fetch the other ranks' parts of {keys}. Check that no "
                "thread changes the state during a save, and that no rank is stuck."
            ) from error

    def canceller(self) -> Callable[[], None]:
        long_from = time.monotonic() + _LONG_WAIT_SECONDS

        def check() -> None:
            if time.monotonic() > long_from:
                self._client.directory.watch(self._group.peers)
                self._check_present()

        return check

    def _explain(self, error: Exception) -> CheckpointError:
        explained = super()._explain(error)
        self._group.pass_on(Failure.of(explained))
        return explained

    def _release(self) -> None:
        with suppress(SpacesError):
            self._group.say_done()
            self._group.wait_for(self._group.heard, self._group.is_done, self._client.begin())

    def _check_in_step(self) -> None:
        clocks = self._group.position.parted_by(self._group.known_spread())
        if clocks:
            raise CheckpointError(
                f"The save to {self.task.path} would mix two steps: the ranks differ in {clocks}, "
                "so one of them has missed a save. The path holds what it held before. If they "
                "may differ in that, put the step in the path, or as an int in the state."
            )

    def _check_present(self) -> None:
        """A rank that has left has taken its tensors along, so no read should wait for them."""
        self.task.check()
        for rank in range(self.size):
            if self._group.has_failed(rank) and not self._group.is_here(rank):
                raise MemberLostError(rank)

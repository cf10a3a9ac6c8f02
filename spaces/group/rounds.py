"""How the ranks of one save talk: in rounds of messages through a mailbox.

A round gathers a msgpack message from each rank at rank 0, which answers each. A rank that fails
leaves a note in place of its message, and rank 0 passes that on, so all ranks raise the same error.

The others withdraw their messages once they have the last answer. Rank 0 takes that as their
receipt and withdraws its own, which they wait for: when a save returns, nothing is left of it.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import msgpack
import torch

from spaces.adapters.shards import LocalShards
from spaces.checkpoint.save.task import SaveTask
from spaces.publish.mailbox import Mailbox
from spaces.publish.position import CounterRange
from spaces_client.directory.peer import Peer
from spaces_core.errors import (
    CheckpointError,
    PeerUnavailableError,
    SpacesError,
    TensorNotFoundError,
)
from spaces_core.geometry.boxes import Box

# Gives an answer for each rank, from each rank's message.
Decide = Callable[[list[Any]], Sequence[Any]]

# The others wait this much longer than rank 0, to hear from it which rank was late.
_GRACE_SECONDS = 5.0
# Only a wait this long is worth a call from every rank to every other.
_LONG_WAIT_SECONDS = 0.5


def _unpack(data: Any) -> Any:
    return msgpack.unpackb(data, use_list=False)


class SingleRankGroup:
    """The exchange of a save that has one rank, and so needs no space."""

    rank, size = 0, 1

    def __init__(self, task: SaveTask) -> None:
        self._task = task
        task.begin()

    def round(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        """Run `work` on each rank and `decide` on rank 0. `seconds` is added to the timeout."""
        message = _unpack(self._step(lambda: msgpack.packb(work())))
        return _unpack(self._step(lambda: msgpack.packb(decide([message])[0])))

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        """Let the other ranks fetch these tensors, which stay unchanged until `leave`."""

    def fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        raise NotImplementedError("A single rank holds all of its own tensors.")

    def guard(self) -> Callable[[], None]:
        """For a wait that begins now: a check that raises once the save cannot succeed."""
        return self._task.check

    def leave(self, error: BaseException | None) -> None:
        """End the save. Unless it was stopped, the others get to hear its outcome first."""

    def _step(self, work: Callable[[], Any]) -> Any:
        self._task.check()
        try:
            return work()
        except SpacesError:
            raise
        except Exception as error:
            what = "the storage and the path" if isinstance(error, OSError) else "its state"
            explained = CheckpointError(
                f"Rank {self.rank} cannot save: {type(error).__name__}: {error}. Check {what}."
            )
            explained.errno = getattr(error, "errno", None)
            raise explained from error


class Exchange(SingleRankGroup):
    def __init__(self, task: SaveTask, mailbox: Mailbox) -> None:
        self._task, self._mailbox, self._timeout = task, mailbox, mailbox.timeout
        task.begin(mailbox.wake)
        # Of all ranks, from the end of the first round.
        self.spread = CounterRange({}, {})
        self.rank, self.size = self._mailbox.rank, len(self._mailbox.peers)
        # Rank 0 hears from all the others, and they from it.
        self._senders = self._mailbox.peers[:1] if self.rank else self._mailbox.peers[1:]
        self._round = 0
        # The ranks that were heard in the last round, and since when others have been failing.
        self._heard: list[Peer] = []
        self._failing: dict[Peer, float] = {}

    def round(self, work: Callable[[], Any], decide: Decide, seconds: float = 0.0) -> Any:
        self._round += 1
        self._heard, seconds = [], seconds + self._timeout
        if self._round == 1:
            self._mailbox.greet({})
        try:
            self._step(self._check_in_step)
            message = self._step(lambda: msgpack.packb(work()))
            # After a stop, the state may have changed while it was read.
            self._task.check()
        except SpacesError as error:
            if self.rank:
                self._fail(error)
            # Even so: the others may be fetching from this rank, and have files open.
            self._await(seconds)
            raise
        if self.rank:
            self._post({0: message})
            self._await(seconds)
            spread, answer = self._receive(self._senders[0], seconds)
            self.spread = CounterRange(*spread)
            return answer
        self._await(seconds)
        messages = [_unpack(message), *(self._receive(peer, seconds) for peer in self._senders)]
        self.spread = spread = self._mailbox.spread()
        own, *answers = self._step(lambda: [msgpack.packb((spread, a)) for a in decide(messages)])
        self._post(dict(enumerate(answers, 1)))
        return _unpack(own)[1]

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        self._mailbox.share(tensors)

    def fetch(self, wanted: Sequence[tuple[str, Box, torch.Tensor]]) -> None:
        guard = partial(self._check_present, self._mailbox.peers)
        self._mailbox.read_shared(wanted, self._mailbox.begin(None, guard))

    def guard(self) -> Callable[[], None]:
        long_from = time.monotonic() + _LONG_WAIT_SECONDS

        def check() -> None:
            if time.monotonic() > long_from:
                self._mailbox.watch(self._mailbox.peers)
                self._check_present(self._mailbox.peers)

        return check

    def leave(self, error: BaseException | None) -> None:
        def all_left() -> bool:
            return all(self._is_lost(p) or not self._mailbox.is_here(p) for p in self._heard)

        try:
            if error is not None:
                self._fail(error)
            if self.rank:
                self._mailbox.close()
            if error is None or (isinstance(error, SpacesError) and not self._task.stopped_by):
                with suppress(SpacesError):
                    self._mailbox.wait(all_left, self._mailbox.begin(None), self._heard)
        finally:
            self._mailbox.close(succeeded=error is None)
            self._mailbox.let_go()

    def _fail(self, error: BaseException) -> None:
        self._mailbox.fail(self._task.stopped_by or error)

    def _check_in_step(self) -> None:
        if clocks := self._mailbox.position.parted_by(self.spread):
            self._mailbox.hear_of(self.spread)
            raise CheckpointError(
                f"The save to {self._task.path} would mix two steps: the ranks differ in {clocks}, "
                "so one of them has missed a save. The path holds what it held before. If they "
                "may differ in that, put the step in the path, or as an int in the state."
            )

    def _label(self, receiver: int) -> str:
        return f"{self._round}/{receiver}"

    def _post(self, messages: Mapping[int, bytes]) -> None:
        tensors = {}
        for receiver, data in messages.items():
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            tensors[self._label(receiver)] = LocalShards(
                (len(data),), torch.uint8, [(Box.whole((len(data),)), tensor)]
            )
        self._mailbox.post(tensors)

    def _has_spoken(self, peer: Peer) -> bool:
        return self._mailbox.has(peer, self._label(self.rank)) or self._mailbox.has_failed(peer)

    def _is_lost(self, peer: Peer) -> bool:
        if peer.last_error is None:
            self._failing.pop(peer, None)
            return False
        silence = time.monotonic() - self._failing.setdefault(peer, time.monotonic())
        return peer.is_dead or silence > self._timeout

    def _await(self, seconds: float) -> None:
        def all_settled() -> bool:
            return all(self._has_spoken(peer) or self._is_lost(peer) for peer in self._senders)

        op = self._mailbox.begin(seconds + (_GRACE_SECONDS if self.rank else 0), self._task.check)
        self._mailbox.wait(all_settled, op, self._senders)
        self._heard = list(filter(self._has_spoken, self._senders))

    def _check_present(self, peers: Sequence[Peer]) -> None:
        """A rank that has left has taken its messages along, so no read should wait for them."""
        self._task.check()
        for peer in peers:
            if self._mailbox.has_failed(peer) and not self._mailbox.is_here(peer):
                self._raise_failure(peer)

    def _raise_failure(self, peer: Peer) -> None:
        def lead(text: str) -> str:
            named = not peer.rank or text.startswith(f"Rank {peer.rank} ")
            return text if named else f"On rank {peer.rank}: {text}"

        if failure := self._mailbox.failure(peer, lead):
            raise failure

    def _receive(self, peer: Peer, waited: float) -> Any:
        view = self._mailbox.view(peer, self._label(self.rank))
        self._raise_failure(peer)
        if view is not None:
            # It may have died since it was heard.
            with suppress(TensorNotFoundError, PeerUnavailableError):
                op = self._mailbox.begin(None, partial(self._check_present, [peer]))
                return _unpack(self._mailbox.read([view], None, op)[0].numpy().data)
            self._raise_failure(peer)
        unsure = ", or all of this save" if self.rank and self._round > 1 else ""
        outcome = f"The path holds what it held before{unsure}."
        if peer.last_error is not None:
            raise peer.unavailable(peer.last_error, outcome)
        # A rank that comes after the others have given up gets this text from them.
        raise PeerUnavailableError(
            f"Rank {peer.rank} did not {'finish' if self._round > 1 else 'join'} the save within "
            f"the {waited:.0f} s that rank {self.rank} waited. {outcome} For a longer wait, pass a "
            "space with a longer timeout. Every rank must make the same saves in the same order. "
            "To recover from a skipped one, have the step as an int in the path or the state."
        )

"""Messages between the ranks that make one call together, such as a save or a collective.

A message is a frozen piece under a name that no listing shows, `<call>/<sender>/<label>`. So it
needs no process group, and waiting for it is the directory's watch, which costs nothing and ends at
once if the sender dies. All have version 0: the ranks' own versions, updates and pins play no part.

Each rank numbers its calls. One whose call fails leaves a note, so that the others fail at once and
know why, also those that come later. A call that succeeds shows that all ranks have moved on, and
clears the notes before it. Greetings and notes carry the call's position, so that a rank can tell
when the numbers have slipped.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from spaces.adapters.shards import LocalShards
from spaces.publish.position import CounterRange, Position
from spaces.publish.publisher import shards_of
from spaces_client.client import Client
from spaces_client.directory.peer import Peer
from spaces_client.plan.views import View
from spaces_core.errors import PeerUnavailableError, SpacesError, error_named
from spaces_core.geometry.boxes import Box
from spaces_core.limits import INTERNAL_PREFIX
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation
from spaces_server.store.pieces import Shard
from spaces_server.store.table import Table

_NOTES_KEPT = 64
_NOTE_CHARACTERS = 4000
_HERE, _POSITION, _FAILED, _NOTE = "here", "@", "failed", "!"
_NOTHING = Box((0,), (0,)), torch.empty(0, dtype=torch.uint8, device="cpu")


class CallLog:
    """One rank's calls of one kind. The lock guards the notes."""

    def __init__(self, topic: str, client: Client, table: Table) -> None:
        self.topic, self.client, self.table = topic, client, table
        self.count = 0
        self._lock = threading.Lock()
        # The number of each call that failed here, and the names that it left published.
        self._notes: list[tuple[int, list[str]]] = []

    def next_number(self) -> int:
        self.count += 1
        return self.count

    def failed(self, number: int, names: list[str]) -> None:
        with self._lock:
            self._notes.append((number, names))
            self._clear(self._notes[:-_NOTES_KEPT])

    def succeeded(self, number: int) -> None:
        with self._lock:
            self._clear([note for note in self._notes if note[0] < number])

    def _clear(self, notes: list[tuple[int, list[str]]]) -> None:
        if notes:
            self.table.withdraw(name for _, names in notes for name in names)
            self._notes = [note for note in self._notes if note not in notes]


class Mailbox:
    """This rank's messages in one call, and its view of the others'.

    A call that follows from an earlier one, as a backward pass does, takes that one's number and a
    `suffix`. It then needs no place in the order of calls.
    """

    def __init__(self, log: CallLog, number: int, position: Position, suffix: str = "") -> None:
        self._log, self.number, self.position = log, number, position
        self._at = _POSITION + json.dumps(position.counters, sort_keys=True)
        self._earliest = position.counters
        self._client, self._directory = log.client, log.client.directory
        self.timeout = log.client.timeout
        self.wake, self.watch = self._directory.wake, self._directory.watch
        self.peers, self.rank = self._directory.peers, self._directory.roster.rank
        self._prefix = f"{INTERNAL_PREFIX}{log.topic}/{number}{suffix}/"
        self._posted: list[str] = []
        self._failed = False

    def begin(self, timeout: float | None, guard: Callable[[], None] | None = None) -> Operation:
        """An operation for `wait` and `read`, which `guard` ends by raising."""
        return self._client.begin(timeout, guard)

    def greet(self, messages: Mapping[str, LocalShards | None]) -> None:
        """Post the call's first messages. Until `close`, this rank `is_here`."""
        self.post({_HERE: None, self._at: None, **messages})

    def is_here(self, peer: Peer) -> bool:
        return self.has(peer, _HERE)

    def spread(self) -> CounterRange:
        """How far apart the ranks are that have been heard, in their greetings or their notes."""
        heard = [self._earliest, self.position.counters]
        for peer in self.peers:
            differs = self.is_here(peer) and not self.has(peer, self._at)
            if differs and (counters := self.find(peer, _POSITION)):
                heard.append(json.loads(counters))
            if (note := self._note(peer)) is not None:
                heard.append(note["earliest"])
        spread = CounterRange.of(heard)
        self._earliest = spread.earliest
        return spread

    def hear_of(self, spread: CounterRange) -> None:
        """Take in the spread of ranks that this one does not hear itself."""
        self._earliest = CounterRange.of([self._earliest, spread.earliest]).earliest

    def was_missed(self) -> bool:
        """Whether this number belongs to an earlier call of the others, which this rank missed."""
        return self.position.is_past(self.spread().earliest)

    def post(self, messages: Mapping[str, LocalShards | None]) -> None:
        """Publish messages by label, all in one step. With None, the label is the whole message."""
        self._publish({self._name(self.rank, label): data for label, data in messages.items()})

    def share(self, tensors: Mapping[str, LocalShards]) -> None:
        """Publish this rank's parts of tensors to which several ranks contribute."""
        self._publish({self._name("all", label): data for label, data in tensors.items()})

    def has(self, peer: Peer, label: str) -> bool:
        return bool(self._directory.holders(self._name(peer.rank, label)).entries)

    def view(self, peer: Peer, label: str) -> View | None:
        infos = self._directory.holders(self._name(peer.rank, label)).claims
        return View.whole(next(iter(infos))) if infos else None

    def find(self, peer: Peer, start: str) -> str | None:
        """The rest of a label that starts so. This looks through all that the peer holds."""
        stem = self._name(peer.rank, start)
        names = self._directory.names_of(peer)
        return next((name.removeprefix(stem) for name in names if name.startswith(stem)), None)

    def wait(
        self,
        ready: Callable[[], bool],
        op: Operation,
        watching: Iterable[Peer],
        seconds: float | None = None,
    ) -> bool:
        return self._directory.wait_for(ready, op, seconds, watching)

    def read(
        self,
        views: Sequence[View],
        out: Sequence[torch.Tensor] | None,
        op: Operation,
        cores: int = 0,
    ) -> Sequence[torch.Tensor]:
        return self._client.read(views, out, op, cores=cores).tensors

    def read_shared(self, wanted: Sequence[tuple[str, Box, torch.Tensor]], op: Operation) -> None:
        """Fill each tensor with that box of what the ranks share under that label."""
        stem, describe = self._name("all", ""), self._client.locator.describe
        try:
            views = [View.whole(describe(stem + label, op)).crop(box) for label, box, _ in wanted]
            self.read(views, [into for _, _, into in wanted], op)
        except SpacesError as error:
            error.args = (str(error).replace(repr(stem)[1:-1], ""),)
            raise

    def fail(self, error: BaseException) -> None:
        """Leave a note of the call's first error. It outlasts `close`."""
        if self._failed or self._client.lifetime.closed:
            return
        if not isinstance(error, SpacesError):
            error = PeerUnavailableError(f"Rank {self.rank} was stopped by {error!r}.")
        note = {
            "kind": type(error).__name__,
            "text": str(error)[:_NOTE_CHARACTERS],
            "errno": getattr(error, "errno", None),
            "earliest": self.spread().earliest,
        }
        names = [self._name(self.rank, label) for label in (_FAILED, _NOTE + json.dumps(note))]
        self._log.failed(self.number, names)
        self._log.table.publish(list(map(_empty, names)), frozen_version=0)
        self._failed = True

    def has_failed(self, peer: Peer) -> bool:
        return self.has(peer, _FAILED)

    def failure(self, peer: Peer, lead: Callable[[str], str] = str) -> SpacesError | None:
        """The error in a peer's note. `lead` may add to its text."""
        if (note := self._note(peer)) is None:
            return None
        error = error_named(note["kind"], lead(note["text"]))
        if isinstance(error, OSError):
            error.errno = note["errno"]
        return error

    def close(self, *, succeeded: bool = False) -> None:
        """Withdraw the messages."""
        self._log.table.withdraw(self._posted)
        if succeeded:
            self._log.succeeded(self.number)

    def let_go(self) -> None:
        """Drop the cached references to what `close` withdrew, without waiting for a next read."""
        self._directory.sync_own()

    def _note(self, peer: Peer) -> Any:
        note = self.find(peer, _NOTE) if self.has_failed(peer) else None
        return None if note is None else json.loads(note)

    def _name(self, sender: int | str, label: str) -> str:
        return f"{self._prefix}{sender}/{label}"

    def _publish(self, tensors: Mapping[str, LocalShards | None]) -> None:
        self._client.lifetime.check()
        self._posted += tensors
        shards = [
            shard
            for name, data in tensors.items()
            for shard in ([_empty(name)] if data is None else shards_of(name, data))
        ]
        self._log.table.publish(shards, frozen_version=0)


def _empty(name: str) -> Shard:
    return Shard(TensorInfo(name, (0,), "uint8"), *_NOTHING)

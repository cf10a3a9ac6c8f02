"""Carries messages between the ranks of a space that make one call, such as a save or a collective.

A message is a frozen piece under a name that no listing shows: `<topic>/<call>/<sender>/<label>`.
So it needs no process group. Waiting for it is the directory's watch, which costs nothing and ends
at once if the sender dies. Every message has version 0, so the ranks' own versions, updates and
pins play no part.

A call's messages are withdrawn when it ends, except for the note that a failed call leaves for the
ranks that come later. A call that succeeds shows that all ranks have moved on, and so clears the
notes of the calls before it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from spaces.adapters.shards import LocalShards
from spaces.publish.messages import MESSAGE
from spaces.publish.messages import unpack as unpack
from spaces.publish.publisher import shards_of
from spaces_client.client import Client
from spaces_client.plan.views import View
from spaces_core.documents import malformed
from spaces_core.errors import PeerUnavailableError, TensorNotFoundError
from spaces_core.geometry.boxes import Box
from spaces_core.limits import INTERNAL_PREFIX, MAX_MESSAGE_BYTES, check_amount
from spaces_core.manifest import TensorInfo
from spaces_server.store.pieces import Shard
from spaces_server.store.table import Table

# A tensor, the bytes of a packed value, or None if the label is the whole message.
Message = LocalShards | bytes | None

# The labels of the message that a rank has for as long as it is in a call, and of a failure's note.
GREETING, NOTE = "here", "failed"
# In place of a sender: all ranks, each of which holds a part of the tensor.
EVERYONE = "all"
_NOTES_KEPT = 64
# How long a rank that is ending waits for the others to read its last note.
_LINGER_SECONDS = 1.0
_NOTHING = Box((0,), (0,)), torch.empty(0, dtype=torch.uint8, device="cpu")


class CallLog:
    """One rank's calls on one topic. The lock guards the list of those that have failed."""

    def __init__(self, topic: str, client: Client, table: Table) -> None:
        self.topic, self.client, self.table = topic, client, table
        # The number of the latest call.
        self.count = 0
        self._lock = threading.Lock()
        # The calls whose notes are published, oldest first.
        self._failed: list[Mailbox] = []

    def failed(self, mailbox: Mailbox) -> None:
        with self._lock:
            self._failed.append(mailbox)
            self._clear(self._failed[:-_NOTES_KEPT])

    def succeeded(self, number: int) -> None:
        with self._lock:
            self._clear([mailbox for mailbox in self._failed if mailbox.number < number])

    def linger(self, wait: bool) -> None:
        """Before the rank closes, let those who are still in its last failed call read its note.

        A rank that closes with `wait` serves the others anyway.
        """
        failed, directory = self._failed[-1:], self.client.directory
        if wait or not failed:
            return
        others = [peer for peer in directory.peers if peer.own is None]

        def all_have_left() -> bool:
            return not any(failed[0].has(p.rank, GREETING) and not p.last_error for p in others)

        op = self.client.begin(_LINGER_SECONDS)
        directory.refresh(others, op)
        directory.wait_for(all_have_left, op, watching=others)

    def _clear(self, mailboxes: list[Mailbox]) -> None:
        if mailboxes:
            self.table.withdraw(mailbox.name(mailbox.rank, NOTE) for mailbox in mailboxes)
            self._failed = [mailbox for mailbox in self._failed if mailbox not in mailboxes]


class Mailbox:
    """This rank's messages in one call, and what it has heard of the other ranks' messages.

    A call that follows from an earlier one, as a backward pass does, takes that call's number and a
    `suffix`. It then needs no place in the order of calls.
    """

    def __init__(self, log: CallLog, number: int, suffix: str = "") -> None:
        self._log, self.number = log, number
        self._client, self._directory = log.client, log.client.directory
        self.rank = self._directory.roster.rank
        self._prefix = f"{INTERNAL_PREFIX}{log.topic}/{number}{suffix}/"
        self._posted: list[str] = []
        self._has_left_note = False

    def name(self, sender: int | str, label: str) -> str:
        return f"{self._prefix}{sender}/{label}"

    def post(self, messages: Mapping[str, Message], sender: str | None = None) -> None:
        """Publish messages by their labels, all in one step. The default sender is this rank."""
        self._client.lifetime.check()
        stem = self.name(sender or self.rank, "")
        self._posted += [stem + label for label in messages]
        shards = [shard for label in messages for shard in _shards(stem + label, messages[label])]
        self._log.table.publish(shards, frozen_version=0)

    def leave_note(self, data: bytes) -> None:
        """Publish a message that outlasts `close`. Only the first note of a call counts."""
        if not self._has_left_note and not self._client.lifetime.closed:
            self._log.failed(self)
            self._log.table.publish(_shards(self.name(self.rank, NOTE), data), frozen_version=0)
            self._has_left_note = True

    def has(self, sender: int, label: str) -> bool:
        return bool(self._directory.holders(self.name(sender, label)).layout_ids)

    def view(self, sender: int, label: str) -> View | None:
        infos = self._directory.holders(self.name(sender, label)).claims
        return View.whole(next(iter(infos))) if infos else None

    def find(self, sender: int, start: str) -> str | None:
        """The rest of a label that begins with `start`. It looks through all the sender's names."""
        stem = self.name(sender, start)
        names = self._directory.names_of(self._directory.peers[sender])
        return next((name.removeprefix(stem) for name in names if name.startswith(stem)), None)

    def receive(
        self, sender: int, label: str, timeout: float | None, check: Callable[[], None] | None
    ) -> Any:
        """Read a packed value. None if it is not there, or its sender does not hand it over."""

        def check_cancelled() -> None:
            if check is not None:
                check()
            # A read would wait for the name to come back.
            if not self.has(sender, label):
                raise TensorNotFoundError

        view = self.view(sender, label)
        if view is not None:
            if view.dtype != "uint8" or len(view.shape) != 1:
                raise malformed(MESSAGE, "it is not a row of bytes")
            check_amount(view.numel, MAX_MESSAGE_BYTES, MESSAGE, "bytes")
            with suppress(TensorNotFoundError, PeerUnavailableError):
                op = self._client.begin(timeout, check_cancelled)
                return unpack(self._client.read([view], None, op).tensors[0].numpy().data)
        return None

    def close(self, *, succeeded: bool = False) -> None:
        """Withdraw the messages."""
        if self._posted:
            self._log.table.withdraw(self._posted)
        if succeeded:
            self._log.succeeded(self.number)


def _shards(name: str, message: Message) -> list[Shard]:
    if message is None:
        return [Shard(TensorInfo(name, (0,), "uint8"), *_NOTHING)]
    if isinstance(message, bytes):
        shape, data = (len(message),), torch.frombuffer(bytearray(message), dtype=torch.uint8)
        message = LocalShards(shape, torch.uint8, [(Box.whole(shape), data)])
    return shards_of(name, message)

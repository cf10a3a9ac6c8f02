"""The eager protocol, for small collectives on one host: each rank posts its data on its board.

The other ranks poll the boards, so a call that all make at about one time needs no gRPC call.

A call is eager if every rank has posted a contribution, on equal terms and at an equal position.
All ranks come to the same verdict, because a post stays until each of them has read it or until its
sender gives up. A rank that cannot contribute posts an empty message if it has room, and otherwise
nothing. Whatever is not eager is left to the mailbox, and so is every error. A rank greets the
others there once it sees that the call cannot be eager, or once it has waited for a while.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from math import prod
from typing import NamedTuple

import msgpack
import torch

from spaces.adapters.shards import LocalShards
from spaces.job.rank import Rank
from spaces_client.client import BoardReader
from spaces_client.plan.views import View
from spaces_core.board import CONTRIBUTION_SLOTS, READ_SLOT, Post
from spaces_core.documents import check_form, malformed, parse_msgpack
from spaces_core.dtypes import ITEMSIZE, dtype_name
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host import libc
from spaces_core.host.tensors import copy_bits, is_plain_bytes, part_of
from spaces_core.limits import check_shape
from spaces_core.manifest import TensorInfo

# The most that a rank reads in an eager call. Such a call has no second stage.
EAGER_BYTES = 1 << 20
# A wait spins at first. Then it sleeps for a share of the time that it has lasted, up to a limit.
_SPIN_SECONDS, _PAUSE_SHARE, _LONGEST_PAUSE = 0.001, 1 / 8, 0.005
# After so long, a rank may be missing for a reason that only the mailbox can tell.
_PATIENCE_SECONDS = 0.02
_NOTHING = LocalShards((0,), torch.uint8, [])
_LENGTH_BYTES = 4


class _Contribution(NamedTuple):
    view: View
    flag: str | None
    # The bytes of the whole tensor, and then a trailer that describes them.
    message: bytearray


def _slot(number: int) -> int:
    return CONTRIBUTION_SLOTS[number % len(CONTRIBUTION_SLOTS)]


def _encode(terms: object, data: LocalShards, flag: str | None) -> bytearray:
    trailer = msgpack.packb([terms, flag, data.shape, dtype_name(data.dtype)])
    message = bytearray(prod(data.shape) * data.dtype.itemsize)
    message += trailer + len(trailer).to_bytes(_LENGTH_BYTES, "little")
    for box, tensor in data.boxes:
        at = _address_in(message, data.shape, box, tensor)
        if at is not None:
            libc.copy_memory(at, tensor.data_ptr(), tensor.nbytes)
        else:
            copy_bits(_box_in(message, data.shape, data.dtype, box), tensor)
    return message


def _decode(message: bytearray, terms: object) -> _Contribution | None:
    """Gives None if the message is not a contribution on these terms."""
    if not message:
        return None
    length = int.from_bytes(message[-_LENGTH_BYTES:], "little")
    trailer = message[-_LENGTH_BYTES - length : -_LENGTH_BYTES]
    what = "A rank's contribution to a collective"
    fields = parse_msgpack(trailer, what)
    theirs, flag, shape, dtype = check_form(fields, (object, str | None, tuple, str), what)
    if theirs != terms:
        return None
    nbytes = prod(check_shape(shape, "a contribution")) * ITEMSIZE.get(dtype, -1)
    if nbytes != len(message) - _LENGTH_BYTES - length:
        raise malformed(what, "its shape does not match its bytes")
    return _Contribution(View.whole(TensorInfo("", shape, dtype)), flag, message)


def _box_in(message: bytearray, shape: Shape, dtype: torch.dtype, box: Box) -> torch.Tensor:
    whole = torch.frombuffer(message, dtype=dtype, count=prod(shape)).view(shape)
    return part_of(whole, Box.whole(shape), box)


def _address_in(message: bytearray, shape: Shape, box: Box, tensor: torch.Tensor) -> int | None:
    """A box's address, if it is one run of bytes on both sides and so needs no torch to copy."""
    if box.length[1:] != shape[1:] or not is_plain_bytes(tensor):
        return None
    return libc.address_of(message) + box.offset[0] * prod(shape[1:]) * tensor.itemsize


class EagerLog:
    """One rank's posts. The lock guards the fields and this rank's slots."""

    def __init__(self, rank: Rank) -> None:
        self._board, self._client = rank.store.seqlock.board, rank.client
        self.peers = rank.client.directory.peers
        self._lock = threading.Lock()
        # For each slot, the call whose contribution is in it, and the boards of its readers.
        self._contributions: dict[int, tuple[int, list[BoardReader]]] = {}
        # The calls in which this rank has yet to read the others' contributions.
        self._reading: set[int] = set()
        # The last call to which this rank has contributed.
        self._last = 0

    def open(
        self, number: int, terms: object, data: LocalShards | None, flag: str | None
    ) -> EagerCall | None:
        """Post the data if the call can be eager. `terms` must survive a trip through msgpack."""
        data = data or _NOTHING
        found = {peer.rank: self._client.board(peer) for peer in self.peers if peer.own is None}
        boards = {rank: board for rank, board in found.items() if board}
        small = prod(data.shape) * data.dtype.itemsize * len(boards) <= EAGER_BYTES
        everyone = 0 < len(boards) == len(self.peers) - 1
        if not (everyone and small and all(tensor.is_cpu for _, tensor in data.boxes)):
            self.decline(number)
            return None
        message, slot = _encode(terms, data, flag), _slot(number)
        with self._lock:
            if not self._has_room(number):
                return None
            self._reading.add(number)
            self._contributions[slot], self._last = (number, list(boards.values())), number
            self._board.post(slot, number, message)
        return EagerCall(self, number, terms, message, boards)

    def decline(self, number: int) -> None:
        """Say that the call is not eager here, and take back any contribution in it."""
        with self._lock:
            if self._has_room(number):
                self._board.post(_slot(number), number)
                self._contributions.pop(_slot(number), None)
        self.stop_reading(number)

    def stop_reading(self, number: int) -> None:
        with self._lock:
            self._reading.discard(number)
            self._board.post(READ_SLOT, min(self._reading, default=self._last + 1))

    def _has_room(self, number: int) -> bool:
        """Whether the call's slot is free of any other contribution that is still of use."""
        old, readers = self._contributions.get(_slot(number), (number, []))
        return old == number or (
            old not in self._reading and all(_has_read(board, old) for board in readers)
        )


def _has_read(board: BoardReader, number: int) -> bool:
    """Whether a rank has no more use for the contributions of that call."""
    try:
        return board.key(READ_SLOT) > number
    except OSError:
        return True


class EagerCall:
    """A call in which this rank has posted a contribution. One thread uses it at a time."""

    def __init__(
        self,
        log: EagerLog,
        number: int,
        terms: object,
        own: bytearray,
        boards: dict[int, BoardReader],
    ) -> None:
        self._log, self._number, self._terms, self._boards = log, number, terms, boards
        self._contributions = [_decode(own, terms) if peer.own else None for peer in log.peers]
        self._missing = list(boards)
        self._since = time.monotonic()
        self.met = self.is_off = False

    def poll(self) -> bool:
        """Whether the verdict is in: the ranks have `met`, or the eager call `is_off`."""
        while self._missing and not self.is_off:
            rank = self._missing[-1]
            try:
                post = self._boards[rank].read(_slot(self._number), self._number)
            except OSError:
                post = Post(0, bytearray())
            if post is None:
                return False
            contribution = _decode(post.message, self._terms) if post.key == self._number else None
            self._contributions[rank] = contribution
            if contribution is None:
                self.is_off = True
                self._log.decline(self._number)
                break
            self._missing.pop()
            if not self._missing:
                self.met = True
                self._log.stop_reading(self._number)
        return True

    def has_been_read_by(self, rank: int) -> bool:
        return _has_read(self._boards[rank], self._number)

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """Poll until `ready`, but only for a short while, and no longer than `seconds`."""
        self._since = time.monotonic()
        while not ready():
            waited = time.monotonic() - self._since
            if waited > min(seconds, _PATIENCE_SECONDS):
                return False
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(self.pause())
        return True

    def pause(self) -> float:
        """How long a wait may sleep before it polls again."""
        return min((time.monotonic() - self._since) * _PAUSE_SHARE, _LONGEST_PAUSE)

    def views(self) -> list[View]:
        return [one.view for one in self._contributions if one]

    def flagged(self, flag: str) -> bool:
        return any(one.flag == flag for one in self._contributions if one)

    def read(self, rank: int, view: View, out: torch.Tensor) -> None:
        """`view` is a box of that rank's contribution, and `out` has its shape and dtype."""
        contribution = self._contributions[rank]
        ((info, spans, _),) = view.parts
        assert contribution is not None
        box = Box(tuple(span.start for span in spans), view.shape)
        at = _address_in(contribution.message, info.shape, box, out)
        if at is not None:
            libc.copy_memory(out.data_ptr(), at, out.nbytes)
        else:
            copy_bits(out, _box_in(contribution.message, info.shape, out.dtype, box))

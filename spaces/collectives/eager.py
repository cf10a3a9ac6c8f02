"""The eager protocol, for small offers on one host: a rank posts a copy of its offer on its board.

The others poll the boards, so a call that all make at about one time needs no gRPC call at all.

The call is eager if every rank has posted an offer, on equal terms and at an equal position. All
ranks come to the same verdict, since a post stays until each of them has read it or its owner gives
up. A rank that cannot post an offer posts an empty message, or else nothing. Whatever is not eager,
every error included, is left to the mailbox: a rank greets there once it sees that the call cannot
be eager, or has waited for a while.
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
from spaces_client.directory.peer import Peer
from spaces_client.plan.views import View
from spaces_client.routes.board import BoardReader
from spaces_core.board import OFFER_SLOTS, READ_SLOT, Post
from spaces_core.dtypes import dtype_name
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host import libc
from spaces_core.host.tensors import copy_bits, is_plain_bytes, part_of
from spaces_core.manifest import TensorInfo

# The most that a rank reads in an eager call. Such a call has no second stage.
EAGER_BYTES = 1 << 20
# A wait spins at first. Then it sleeps for a share of the time that it has lasted, up to a limit.
_SPIN_SECONDS, _PAUSE_SHARE, _LONGEST_PAUSE = 0.001, 1 / 8, 0.005
# After so long, a rank may be missing for a reason that only the mailbox can tell.
_PATIENCE_SECONDS = 0.02
_NOTHING = LocalShards((0,), torch.uint8, [])
_LENGTH_BYTES = 4


class _Offer(NamedTuple):
    view: View
    flag: str | None
    # The whole tensor's bytes come first.
    message: bytearray


def _slot(number: int) -> int:
    return OFFER_SLOTS[number % len(OFFER_SLOTS)]


def _encode(terms: object, data: LocalShards, flag: str | None) -> bytearray:
    trailer = msgpack.packb([terms, flag, data.shape, dtype_name(data.dtype)])
    message = bytearray(prod(data.shape) * data.dtype.itemsize)
    message += trailer + len(trailer).to_bytes(_LENGTH_BYTES, "little")
    for box, tensor in data.boxes:
        if (at := _address_in(message, data.shape, box, tensor)) is not None:
            libc.copy_memory(at, tensor.data_ptr(), tensor.nbytes)
        else:
            copy_bits(_box_in(message, data.shape, data.dtype, box), tensor)
    return message


def _decode(message: bytearray, terms: object) -> _Offer | None:
    """None if it is not an offer on these terms."""
    if not message:
        return None
    length = int.from_bytes(message[-_LENGTH_BYTES:], "little")
    trailer = message[-_LENGTH_BYTES - length : -_LENGTH_BYTES]
    theirs, flag, shape, dtype = msgpack.unpackb(trailer, use_list=False)
    return (
        _Offer(View.whole(TensorInfo("", shape, dtype)), flag, message) if theirs == terms else None
    )


def _box_in(message: bytearray, shape: Shape, dtype: torch.dtype, box: Box) -> torch.Tensor:
    whole = torch.frombuffer(message, dtype=dtype, count=prod(shape)).view(shape)
    return part_of(whole, Box.whole(shape), box)


def _address_in(message: bytearray, shape: Shape, box: Box, tensor: torch.Tensor) -> int | None:
    """Of a box that is one run of bytes, both there and in `tensor`. Then torch is not needed."""
    if box.length[1:] != shape[1:] or not is_plain_bytes(tensor):
        return None
    return libc.address_of(message) + box.offset[0] * prod(shape[1:]) * tensor.itemsize


class EagerLog:
    """One rank's posts. The lock guards the fields and this rank's slots."""

    def __init__(self, rank: Rank) -> None:
        self._board, self._router = rank.store.seqlock.board, rank.client.router
        self.peers = rank.client.directory.peers
        self._lock = threading.Lock()
        # The call whose offer each slot holds, and its readers.
        self._offers: dict[int, tuple[int, list[BoardReader]]] = {}
        # The calls whose offers this rank still reads, and the last that it posted an offer in.
        self._reading: set[int] = set()
        self._last = 0

    def open(
        self, number: int, terms: object, data: LocalShards | None, flag: str | None
    ) -> EagerCall | None:
        """Post an offer if it can be eager. `terms` must survive a trip through msgpack."""
        data = data or _NOTHING
        boards = {
            p: board for p in self.peers if p.own is None and (board := self._router.board(p))
        }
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
            self._offers[slot], self._last = (number, list(boards.values())), number
            self._board.post(slot, number, message)
        return EagerCall(self, number, terms, message, boards)

    def decline(self, number: int) -> None:
        """Say that the call is not eager here, and take back any offer in it."""
        with self._lock:
            if self._has_room(number):
                self._board.post(_slot(number), number)
                self._offers.pop(_slot(number), None)
        self.stop_reading(number)

    def stop_reading(self, number: int) -> None:
        with self._lock:
            self._reading.discard(number)
            self._board.post(READ_SLOT, min(self._reading, default=self._last + 1))

    def _has_room(self, number: int) -> bool:
        """Whether the call's slot is free of any other offer that is still of use."""
        old, readers = self._offers.get(_slot(number), (number, []))
        return old == number or (
            old not in self._reading and all(_has_read(board, old) for board in readers)
        )


def _has_read(board: BoardReader, number: int) -> bool:
    """Whether a rank has no more use for the offers of that call."""
    try:
        return board.key(READ_SLOT) > number
    except OSError:
        return True


class EagerCall:
    """A call in which this rank has posted an offer. One thread uses it at a time."""

    def __init__(
        self,
        log: EagerLog,
        number: int,
        terms: object,
        own: bytearray,
        boards: dict[Peer, BoardReader],
    ) -> None:
        self._log, self._number, self._terms, self._boards = log, number, terms, boards
        self._offers = [_decode(own, terms) if peer.own else None for peer in log.peers]
        self._missing = list(boards)
        self._since = time.monotonic()
        self.met = self.off = False

    def poll(self) -> bool:
        """Whether the verdict is in: the ranks have `met`, or the eager call is `off`."""
        while self._missing and not self.off:
            peer = self._missing[-1]
            try:
                post = self._boards[peer].read(_slot(self._number), self._number)
            except OSError:
                post = Post(0, bytearray())
            if post is None:
                return False
            offer = _decode(post.message, self._terms) if post.key == self._number else None
            self._offers[peer.rank] = offer
            if offer is None:
                self.off = True
                self._log.decline(self._number)
                break
            self._missing.pop()
            if not self._missing:
                self.met = True
                self._log.stop_reading(self._number)
        return True

    def has_been_read_by(self, peer: Peer) -> bool:
        return _has_read(self._boards[peer], self._number)

    def wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        """Poll for a short while, and at most so long."""
        self._since = time.monotonic()
        while not ready():
            if (waited := time.monotonic() - self._since) > min(seconds, _PATIENCE_SECONDS):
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
        return [offer.view for offer in self._offers if offer]

    def flagged(self, flag: str) -> bool:
        return any(offer.flag == flag for offer in self._offers if offer)

    def read(self, rank: int, view: View, out: torch.Tensor) -> None:
        """`view` is a box of that rank's offer, and `out` has its shape and dtype."""
        offer, ((info, spans, _),) = self._offers[rank], view.parts
        assert offer is not None
        box = Box(tuple(span.start for span in spans), view.shape)
        if (at := _address_in(offer.message, info.shape, box, out)) is not None:
            libc.copy_memory(out.data_ptr(), at, out.nbytes)
        else:
            copy_bits(out, _box_in(offer.message, info.shape, out.dtype, box))

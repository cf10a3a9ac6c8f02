"""Reads the board of a rank on this host. spaces_core.board says why that is safe."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cache, partial

from spaces_client.directory.peer import Peer
from spaces_core.board import SLOT, Post, offset_of
from spaces_core.host import libc
from spaces_core.host.iovec import Vectors
from spaces_core.limits import MAX_REPLY_BYTES


class BoardReader:
    """Reads the messages that one rank has posted, with no help from that rank."""

    def __init__(self, peer: Peer) -> None:
        self._pid, self._incarnation = peer.access.pid, peer.member.incarnation
        self._vectors = cache(partial(_slot_and_incarnation, peer.access.words))

    def read(self, slot: int, least_key: int = 1) -> Post | None:
        """Give a slot's post, or None if the slot is empty, is changing or has a lower key.

        It also gives None for a post past the limit on replies, which is left to a call.
        Raises OSError if the rank has closed or cannot be read.
        """
        serial, key, address, length = before = self._look(slot)
        if not serial or key < least_key or length > MAX_REPLY_BYTES or address >> 62:
            return None
        message = bytearray(length)
        with suppress(OSError):
            if length:
                libc.read_process(self._pid, libc.vectors_of(message), Vectors.one(address, length))
            if self._look(slot) == before:
                return Post(key, message)
        return None

    def key(self, slot: int) -> int:
        """The key of a slot whose keys only grow. A look may be torn, but not both of two."""
        return min(self._look(slot)[1], self._look(slot)[1])

    def _look(self, slot: int) -> tuple[int, ...]:
        raw = libc.peek(self._pid, self._vectors(slot))
        if int.from_bytes(raw[SLOT.size :], sys.byteorder) != self._incarnation:
            raise ProcessLookupError
        return SLOT.unpack_from(raw)


def _slot_and_incarnation(words: int, slot: int) -> Vectors:
    return Vectors.of([words + offset_of(slot), words], [SLOT.size, 8])

"""The page with a rank's seqlock and board. spaces_core.seqlock and .board have the rules."""

import itertools
import mmap
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress

from spaces_core.board import offset_of
from spaces_core.host import libc
from spaces_core.seqlock import FREE_COUNT, INCARNATION, MANIFEST_VERSION, SEQUENCE, WORDS, State
from spaces_core.shared_regions import SharedRegion, shared_file
from spaces_core.threads.interrupts import retry_on_interrupt

_MADV_WIPEONFORK = 18


class Board:
    """Each slot has one writer at a time, so this class needs no lock."""

    def __init__(self, words: memoryview) -> None:
        self._words, self._serials = words, itertools.count(1)
        self._messages: dict[int, bytes | bytearray] = {}

    def post(self, slot: int, key: int, message: bytes | bytearray = b"") -> None:
        """Put a message into a slot. The message must not change afterwards."""
        words, at = self._words, offset_of(slot) // 8
        address = libc.address_of(message) if message else 0

        def write() -> None:
            words[at] = 0
            self._messages[slot] = message
            words[at + 1], words[at + 2], words[at + 3] = key, address, len(message)
            words[at] = next(self._serials)

        retry_on_interrupt(write)

    def clear(self) -> None:
        for slot in list(self._messages):
            self.post(slot, 0)


class Seqlock:
    """The words that readers check. Its writers hold the store's lock, so it has none of its own.

    Direct readers need a private page, which a fork wipes. So the mapped route gets a second page.
    """

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):
                self._page.madvise(_MADV_WIPEONFORK)
        self._words = memoryview(self._page).cast("Q")
        self._shared: tuple[memoryview, SharedRegion] | None = None
        self._listeners: list[Callable[[], None]] = []
        self.board = Board(self._words)
        self.address = libc.address_of(self._page)
        self.incarnation = self._words[INCARNATION] = secrets.randbits(63) | 1

    def share(self) -> SharedRegion:
        """Keep the words in a page that readers can map as well. Call it before any update."""
        page = shared_file(mmap.PAGESIZE)
        words = libc.memory_at(page.address, WORDS.size)
        words[:] = self._page[: WORDS.size]
        self._shared = words.cast("Q"), page
        return page

    def unshare(self) -> None:
        """Stop writing to the shared page. A forked child calls this, to leave that page alone."""
        self._shared = None

    def state(self) -> State:
        words = self._words
        return State(words[SEQUENCE], words[FREE_COUNT], words[MANIFEST_VERSION])

    @property
    def free_count(self) -> int:
        return self._words[FREE_COUNT]

    @property
    def manifest_version(self) -> int:
        return self._words[MANIFEST_VERSION]

    def set_sequence(self, sequence: int) -> None:
        self._set(SEQUENCE, sequence)

    def revise(self, manifest_version: int, *, released: bool) -> None:
        """Record a change to the pieces. Call it before any memory is let go."""
        self._set(FREE_COUNT, self.free_count + released)
        self._set(MANIFEST_VERSION, manifest_version)

    def wipe(self) -> None:
        """Tell direct and mapped readers that the rank has closed."""
        self._set(INCARNATION, 0)
        self.unshare()
        self.board.clear()

    def subscribe(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def announce(self) -> None:
        """Tell the listeners that the state changed. Call it with no lock held."""
        for listener in self._listeners:
            listener()

    def _set(self, word: int, value: int) -> None:
        # No call comes between the two stores, so no interrupt can.
        if (shared := self._shared) is not None:
            shared[0][word] = value
        self._words[word] = value

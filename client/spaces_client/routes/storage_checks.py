"""Finds out whether the storages of a rank's pieces still have their memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from operator import itemgetter

from spaces_core.manifest import Piece
from spaces_core.strided import Runs
from spaces_core.system import libc
from spaces_core.system.iovec import MAX_GAP, VectorList


class StorageChecks:
    """One system call's worth of storages. `size_word` is as in the rank's `RouteInfo`."""

    def __init__(self, pieces: list[Piece], words: VectorList, at: list[int], size_word: int):
        self._pieces, self._remote = pieces, words.build()
        self._pick = itemgetter(
            *(i for start in at for i in (start // 8, (start + size_word) // 8))
        )
        self._expected = tuple(word for piece in pieces for word in piece.guard[1:])

    @staticmethod
    def of(pieces: Iterable[Piece], size_word: int) -> Iterator[StorageChecks]:
        some: list[Piece] = []
        # Where each piece's pointer word lands among the bytes that are read.
        at: list[int] = []
        words = VectorList()
        for guard, piece in sorted({piece.guard: piece for piece in pieces}.items()):
            runs = Runs(guard.word, (), (), size_word + 8)
            if not words.has_room(runs, libc.PEEK_BYTES - MAX_GAP):
                yield StorageChecks(some, words, at, size_word)
                some, at, words = [], [], VectorList()
            words.bridge(runs)
            some.append(piece)
            at.append(words.nbytes - runs.size)
        if some:
            yield StorageChecks(some, words, at, size_word)

    def moved(self, pid: int) -> Piece | None:
        try:
            found = self._pick(memoryview(libc.peek(pid, self._remote)).cast("Q"))
        except OSError:
            return self._pieces[0]
        if found == self._expected:
            return None
        pairs = zip(self._pieces, found[::2], found[1::2])
        return next(piece for piece, *now in pairs if tuple(now) != piece.guard[1:])

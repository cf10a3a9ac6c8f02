"""Finds out whether the storages of a rank's pieces still have their memory."""

from __future__ import annotations

from operator import itemgetter

from spaces_core.geometry.arrays import Ints
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_GAP, MAX_VECTORS, Vectors
from spaces_core.manifest import EXPORT, GUARD

# The address of a storage's pointer word, and what that and its size word should hold.
Guard = tuple[int, int, int]


class _Peek:
    """The storages that one system call reads. Neighbours share a vector."""

    def __init__(self, guards: list[Guard], size_word: int) -> None:
        """Takes as many guards as fit off the end of the list."""
        self.guards: list[Guard] = []
        starts: list[int] = []
        sizes, places, nbytes, end = list[int](), list[int](), 0, -MAX_GAP - 1
        size, room = size_word + 8, libc.PEEK_BYTES - MAX_GAP - size_word - 8
        while guards and nbytes <= room and len(starts) < MAX_VECTORS:
            self.guards.append(guards.pop())
            address = self.guards[-1][0]
            gap = address - end
            if 0 <= gap <= MAX_GAP:
                sizes[-1] += gap + size
                nbytes += gap + size
            else:
                starts.append(address)
                sizes.append(size)
                nbytes += size
            end = address + size
            # Where the pointer and the size will be among the words that are read.
            places += (nbytes - size) // 8, nbytes // 8 - 1
        self._remote, self._pick = Vectors.of(starts, sizes), itemgetter(*places)
        self._expected = tuple([word for guard in self.guards for word in guard[1:]])

    def moved(self, pid: int) -> Guard | None:
        try:
            found = self._pick(memoryview(libc.peek(pid, self._remote)).cast("q"))
        except OSError:
            return self.guards[0]
        if found == self._expected:
            return None
        pairs = zip(self.guards, found[::2], found[1::2])
        return next(guard for guard, *now in pairs if tuple(now) != guard[1:])


class StorageChecks:
    """Checks the pieces that have these records. `size_word` is from the rank's `RouteInfo`."""

    def __init__(self, records: Ints, size_word: int) -> None:
        self._records, self._peeks = records, []
        guards = sorted(set(zip(*records[GUARD:EXPORT].tolist())), reverse=True)
        while guards:
            self._peeks.append(_Peek(guards, size_word))

    def moved(self, pid: int) -> int | None:
        """Give the index of a piece whose memory has gone, if there is one."""
        for peek in self._peeks:
            guard = peek.moved(pid)
            if guard is not None:
                return list(zip(*self._records[GUARD:EXPORT].tolist())).index(guard)
        return None

"""Finds out whether the storages of a rank's pieces still have their memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from spaces_core.arrays import Ints, batches, ints
from spaces_core.manifest import GUARD, STORAGE_ADDRESS, STORAGE_BYTES
from spaces_core.system import libc
from spaces_core.system.iovec import MAX_VECTORS, Vectors, joined, short_gaps


class _Peek(NamedTuple):
    """One system call's worth of storages."""

    pieces: Ints
    remote: Vectors
    # The places of each piece's pointer and size among the words that are read, and their values.
    places: Ints
    expected: bytes


class StorageChecks:
    """For the pieces that have these records. `size_word` is as in the rank's `RouteInfo`."""

    def __init__(self, records: Ints, size_word: int) -> None:
        order = records[GUARD].argsort()
        words, storage_of = np.unique(records[GUARD, order], return_inverse=True)
        sizes = np.full(len(words), size_word + 8)
        gaps = short_gaps(words, sizes)
        costs = ints([sizes + np.maximum(gaps, 0), gaps < 0]).T
        self._peeks = []
        # A batch may begin with a storage that was to share the vector before it.
        for some in batches(costs, (libc.PEEK_BYTES, MAX_VECTORS - 1)):
            gaps[some.start] = -1
            ends = (sizes[some] + np.maximum(gaps[some], 0)).cumsum() // 8
            among = slice(*storage_of.searchsorted([some.start, some.stop]))
            pieces, lasts = order[among], ends[storage_of[among] - some.start] - 1
            expected = records[STORAGE_ADDRESS : STORAGE_BYTES + 1, pieces].tobytes()
            remote = joined(words[some], sizes[some], gaps[some])
            self._peeks.append(
                _Peek(pieces, remote, ints([lasts - size_word // 8, lasts]), expected)
            )

    def moved(self, pid: int) -> int | None:
        """The column of a piece whose memory has gone."""
        for pieces, remote, places, expected in self._peeks:
            try:
                found = np.frombuffer(libc.peek(pid, remote), np.int64).take(places)
            except OSError:
                return int(pieces[0])
            if found.tobytes() != expected:
                differs = found != np.frombuffer(expected, np.int64).reshape(found.shape)
                return int(pieces[differs.any(0).argmax()])
        return None

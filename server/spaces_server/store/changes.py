"""Which elements of a snapshot differ from its last few versions, and the deltas made from that.

Each version is compared with the one before it once, which leaves a bit for each element. A reader
that is several versions behind gets the union of those bits, with the newest values. So no old
values are kept, and any region can be served.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from spaces_core.faults import fault_point
from spaces_core.interrupts import start_thread
from spaces_core.strided import Strided, blocks
from spaces_core.system import libc
from spaces_protos import deltas
from spaces_protos.deltas import Elements

VERSIONS_KEPT = 4
# Large, since each NumPy call has to win the GIL back from the training thread.
_CHUNK_ELEMENTS = 4 << 20
# Comparisons that wait keep old snapshots alive: one of each, and more only up to this.
_BACKLOG_BYTES = 1 << 30

Bits = NDArray[np.uint8]


class Frozen(NamedTuple):
    """Contiguous host memory that never changes, and the storage that keeps it alive."""

    storage: Any
    address: int
    numel: int
    itemsize: int

    def elements(self) -> Elements:
        memory = libc.memory_at(self.address, self.numel * self.itemsize)
        return np.frombuffer(memory, deltas.element_type(self.itemsize))


class Comparison:
    """Of a piece with its version `base`. Whoever needs a chunk first makes it, under the lock."""

    __slots__ = ("_chunks", "_lock", "_sides", "base", "nbytes", "numel")

    def __init__(self, base: int, old: Frozen, new: Frozen) -> None:
        self.base, self.numel, self.nbytes = base, new.numel, new.numel * new.itemsize
        self._lock = threading.Lock()
        self._sides: tuple[Frozen, Frozen] | None = old, new
        self._chunks: dict[int, Bits] = {}

    def bits(self, start: int, stop: int) -> Bits | None:
        """For the elements from `start`, a multiple of 8. None if the comparison was given up."""
        found = []
        for first in range(start - start % _CHUNK_ELEMENTS, stop, _CHUNK_ELEMENTS):
            if (chunk := self._chunk(first)) is None:
                return None
            found.append(chunk[max(start - first, 0) // 8 : -((first - stop) // 8)])
        return found[0] if len(found) == 1 else np.concatenate(found)

    def finish(self) -> None:
        for first in range(0, self.numel, _CHUNK_ELEMENTS):
            self._chunk(first)

    def give_up(self) -> None:
        self._sides = None

    def _chunk(self, first: int) -> Bits | None:
        with self._lock:
            if first not in self._chunks and (sides := self._sides) is not None:
                fault_point("changes.comparing")
                old, new = (side.elements()[first : first + _CHUNK_ELEMENTS] for side in sides)
                self._chunks[first] = np.packbits(old != new)
                if len(self._chunks) * _CHUNK_ELEMENTS >= self.numel:
                    self._sides = None
            return self._chunks.get(first)


class Changes:
    """A piece's comparisons, the newest first, and the deltas that readers have asked for."""

    __slots__ = ("_made", "_memory", "_room", "_version", "comparisons")

    def __init__(self, memory: Frozen, version: int, comparisons: tuple[Comparison, ...]) -> None:
        self._memory, self._version, self.comparisons = memory, version, comparisons
        self._made: dict[tuple[Strided, int], bytes] = {}
        self._room = memory.numel * memory.itemsize // 8

    def delta(self, region: Strided, base: int) -> bytes:
        if (made := self._made.get((region, base))) is None:
            made = self._make(region, base)
            if len(made) <= self._room:
                self._made[region, base], self._room = made, self._room - len(made)
        return made

    def _make(self, region: Strided, base: int) -> bytes:
        bases = [self._version, *(comparison.base for comparison in self.comparisons)]
        if base not in bases or region.nbytes > deltas.MAX_REGION_BYTES:
            return deltas.NO_DELTA
        changed = _changed(region, self.comparisons[: bases.index(base)])
        if changed is None or not deltas.pays(
            np.count_nonzero(changed) / len(changed), region.itemsize
        ):
            return deltas.NO_DELTA
        positions, elements = changed.nonzero()[0], self._memory.elements()
        values = np.ndarray(region.shape, elements.dtype, elements, region.offset, region.strides)
        values = values.ravel()
        return deltas.encode(positions, values[positions], crc32(values.data))


def _changed(region: Strided, comparisons: Sequence[Comparison]) -> NDArray[np.bool_] | None:
    """For each of a region's elements, in their order."""
    size, found = region.itemsize, []
    if not comparisons:
        return np.zeros(region.nbytes // size, bool)
    for box in blocks(region.shape, lambda box: region.block(box).extent <= 32 << 20):
        block = region.block(box)
        first, skipped = block.offset // size // 8 * 8, block.offset // size % 8
        each = [one.bits(first, (block.offset + block.extent) // size) for one in comparisons]
        if len(known := [bits for bits in each if bits is not None]) < len(each):
            return None
        flags, strides = np.unpackbits(reduce(np.bitwise_or, known)), block.strides
        found.append(np.ndarray(block.shape, bool, flags, skipped, [n // size for n in strides]))
    return found[0].ravel() if len(found) == 1 else np.concatenate(found, axis=None)


class _Batch(NamedTuple):
    key: Hashable
    comparisons: Sequence[Comparison]
    nbytes: int


class Comparer:
    """Finishes comparisons on a thread that ends when there are none. The lock guards the queue."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[_Batch] = deque()
        self._working = threading.Lock()

    def add(self, key: Hashable, comparisons: Sequence[Comparison]) -> None:
        """Those of one snapshot, whose versions all have the same `key`."""
        with self._lock:
            waiting = [batch for batch in self._queue if batch.key == key]
            while len(waiting) > 1 and sum(batch.nbytes for batch in waiting) > _BACKLOG_BYTES:
                for comparison in (oldest := waiting.pop(0)).comparisons:
                    comparison.give_up()
                self._queue.remove(oldest)
            self._queue.append(_Batch(key, comparisons, sum(one.nbytes for one in comparisons)))

    def start(self) -> None:
        # With no thread to be had, the readers' requests compare what they need.
        with suppress(RuntimeError):
            if self._queue:
                start_thread(self._run, "spaces-delta")

    def close(self) -> None:
        with self._lock:
            for batch in self._queue:
                for comparison in batch.comparisons:
                    comparison.give_up()
            self._queue.clear()
        with self._working:
            pass

    def _run(self) -> None:
        # One that comes while another works leaves at once. That one looks again after its turn.
        while self._queue and self._working.acquire(blocking=False):
            try:
                with self._lock:
                    batch = self._queue[0] if self._queue else None
                for comparison in batch.comparisons if batch else ():
                    comparison.finish()
                with self._lock:
                    if self._queue and self._queue[0] is batch:
                        self._queue.popleft()
            finally:
                self._working.release()

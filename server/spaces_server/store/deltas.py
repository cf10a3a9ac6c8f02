"""Finds the elements of a snapshot that differ from its earlier versions, and makes deltas of them.

Each version is compared once with the version before it, which leaves a *mask* with a bit for each
element. A reader that is several versions behind gets the newest values of the union of those
masks. So no old values are kept, and any region can be served. Sending an element needlessly does
no harm, so older masks are merged, and a few masks reach far back.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from spaces_core.faults import fault_point
from spaces_core.geometry.strided import Strided, blocks
from spaces_core.host import libc
from spaces_core.threads.haste import in_haste
from spaces_core.threads.interrupts import start_thread_soon
from spaces_protos import deltas
from spaces_protos.deltas import Elements

_MASKS_KEPT, _VERSIONS_KEPT = 5, 64
# Chunks are large, since each NumPy call has to win the GIL back from the training thread.
_CHUNK_ELEMENTS = 4 << 20
# A mask that is still to be made keeps an old snapshot alive. Each snapshot may have one such
# version waiting, and further ones only up to this many bytes.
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


class Mask:
    """The elements that may have changed in the `span` snapshots after version `base`.

    The first thread that needs a chunk makes it, under the lock. Until all chunks are made, `make`
    keeps what it needs alive, such as an old snapshot.
    """

    __slots__ = ("_chunks", "_lock", "_make", "base", "numel", "span")

    def __init__(
        self, base: int, span: int, numel: int, make: Callable[[int], Bits | None]
    ) -> None:
        self.base, self.span, self.numel = base, span, numel
        self._lock = threading.Lock()
        self._make: Callable[[int], Bits | None] | None = make
        self._chunks: dict[int, Bits | None] = {}

    def bits(self, start: int, stop: int) -> Bits | None:
        """The bits of the elements from `start`, a multiple of 8. None if the mask was given up."""
        found = []
        for first in range(start - start % _CHUNK_ELEMENTS, stop, _CHUNK_ELEMENTS):
            if (chunk := self.chunk(first)) is None:
                return None
            found.append(chunk[max(start - first, 0) // 8 : -((first - stop) // 8)])
        return found[0] if len(found) == 1 else np.concatenate(found)

    def finish(self) -> None:
        for first in range(0, self.numel, _CHUNK_ELEMENTS):
            self.chunk(first)

    def give_up(self) -> None:
        self._make = None

    def chunk(self, first: int) -> Bits | None:
        with self._lock:
            if first not in self._chunks and (make := self._make) is not None:
                self._chunks[first] = make(first)
                if len(self._chunks) * _CHUNK_ELEMENTS >= self.numel:
                    self._make = None
            return self._chunks.get(first)


def _compared(old: Frozen, new: Frozen, first: int) -> Bits:
    fault_point("changes.comparing")
    before, after = (side.elements()[first : first + _CHUNK_ELEMENTS] for side in (old, new))
    return np.packbits(before != after)


def _merged(newer: Mask, older: Mask, first: int) -> Bits | None:
    one, other = newer.chunk(first), older.chunk(first)
    return None if one is None or other is None else one | other


@lru_cache(1024)
def _where_to_merge(spans: tuple[int, ...]) -> int:
    """The index of the first of the two neighbouring masks that span the least for their age."""
    return min(range(1, len(spans) - 1), key=lambda at: sum(spans[at : at + 2]) / sum(spans[:at]))


def next_masks(
    masks: Sequence[Mask], base: int, old: Frozen, new: Frozen, made: list[Mask]
) -> list[Mask]:
    """Give a piece's masks once `new` has replaced its version `base`.

    The masks that are new, and still have to be made, are also added to `made`.
    """
    made.append(Mask(base, 1, new.numel, partial(_compared, old, new)))
    masks = [made[-1], *masks]
    if len(masks) <= _MASKS_KEPT:
        return masks
    spans = tuple([mask.span for mask in masks])
    if sum(spans) > _VERSIONS_KEPT:
        return masks[:-1]
    at = _where_to_merge(spans)
    newer, older = masks[at : at + 2]
    span = newer.span + older.span
    made.append(Mask(older.base, span, new.numel, partial(_merged, newer, older)))
    return [*masks[:at], made[-1], *masks[at + 2 :]]


class Changes:
    """A piece's masks, with the newest first, and a cache of the deltas that were asked for."""

    __slots__ = ("_made", "_memory", "_room", "_version", "masks")

    def __init__(self, memory: Frozen, version: int, masks: Sequence[Mask]) -> None:
        self._memory, self._version, self.masks = memory, version, masks
        self._made: dict[tuple[Strided, int], bytes] = {}
        self._room = memory.numel * memory.itemsize // 8

    def delta(self, region: Strided, base: int) -> bytes:
        if (made := self._made.get((region, base))) is None:
            made = self._make(region, base)
            if len(made) <= self._room:
                self._made[region, base], self._room = made, self._room - len(made)
        return made

    def _make(self, region: Strided, base: int) -> bytes:
        bases = [self._version, *(mask.base for mask in self.masks)]
        if not bases[-1] <= base <= bases[0] or region.nbytes > deltas.MAX_REGION_BYTES:
            return deltas.NO_DELTA
        changed = _changed(region, self.masks[: sum(later > base for later in bases)])
        if changed is None:
            return deltas.NO_DELTA
        if not deltas.pays(np.count_nonzero(changed) / len(changed), region.itemsize):
            return deltas.NO_DELTA
        positions, elements = changed.nonzero()[0], self._memory.elements()
        values = np.ndarray(region.shape, elements.dtype, elements, region.offset, region.strides)
        values = values.ravel()
        return deltas.encode(positions, values[positions], crc32(values.data))


def _changed(region: Strided, masks: Sequence[Mask]) -> NDArray[np.bool_] | None:
    """Whether any mask has each element of a region, or None if a mask was given up."""
    size, found = region.itemsize, []
    if not masks:
        return np.zeros(region.nbytes // size, bool)
    for box in blocks(region.shape, lambda box: region.block(box).extent <= 32 << 20):
        block = region.block(box)
        first, skipped = block.offset // size // 8 * 8, block.offset // size % 8
        each = [one.bits(first, (block.offset + block.extent) // size) for one in masks]
        known = [bits for bits in each if bits is not None]
        if len(known) < len(each):
            return None
        flags, strides = np.unpackbits(reduce(np.bitwise_or, known)), block.strides
        found.append(np.ndarray(block.shape, bool, flags, skipped, [n // size for n in strides]))
    return found[0].ravel() if len(found) == 1 else np.concatenate(found, axis=None)


@dataclass(eq=False)
class _Batch:
    """One snapshot's work. `link` gives its pieces their changes, and returns the new masks."""

    key: Hashable
    nbytes: int
    link: Callable[[], list[Mask]] | None
    masks: Sequence[Mask] = ()


class Comparer:
    """Makes the masks of each snapshot on a thread, which ends when there is no work left.

    `_linking` keeps the batches' links in order, and the thread holds `_working`. The queue needs
    no lock, as each change to it is one step, and loops go over a copy.
    """

    def __init__(self) -> None:
        self._linking, self._working = threading.Lock(), threading.Lock()
        self._queue: dict[_Batch, None] = {}

    def add(self, key: Hashable, nbytes: int, link: Callable[[], list[Mask]]) -> None:
        """Queue the work of a snapshot of `nbytes`. All versions of one snapshot have one `key`."""
        waiting = [batch for batch in list(self._queue) if batch.key == key]
        while len(waiting) > 1 and sum(batch.nbytes for batch in waiting) > _BACKLOG_BYTES:
            self.link()
            self._give_up(waiting.pop(0))
        self._queue[_Batch(key, nbytes, link)] = None

    def start(self) -> None:
        # If no thread can be started, the readers' requests make the masks that they need.
        if self._queue:
            start_thread_soon(in_haste(self._run), "spaces-delta")

    def link(self) -> None:
        """Give the queued snapshots' pieces their `changes`. Call this before looking at those."""
        with self._linking:
            for batch in list(self._queue):
                if batch.link is not None:
                    batch.masks, batch.link = batch.link(), None

    def close(self) -> None:
        with self._linking:
            for batch in list(self._queue):
                self._give_up(batch)
        with self._working:
            pass

    def _give_up(self, batch: _Batch) -> None:
        for mask in batch.masks:
            mask.give_up()
        self._queue.pop(batch, None)

    def _run(self) -> None:
        # A thread that comes while another works leaves at once, as that one looks again
        # afterwards.
        while self._queue and self._working.acquire(blocking=False):
            try:
                for batch in list(self._queue)[:1]:
                    self.link()
                    for mask in batch.masks:
                        mask.finish()
                    self._queue.pop(batch, None)
            finally:
                self._working.release()

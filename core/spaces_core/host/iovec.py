"""I/O vectors: lists of byte ranges in the form that the kernel takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from spaces_core.geometry.arrays import Ints, expand, ints
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import Runs, Strided, blocks

# IOV_MAX: the most that one system call takes.
MAX_VECTORS = 1024
# Below this length, packing the elements costs less than a vector for each run.
MIN_RUN = 256
# Reading through a gap this short costs less than another remote vector. It is less than a page,
# so the gap lies in the pages of its neighbours, which are mapped.
MAX_GAP = 2048
# A step's own objects take about as much memory as this many of its vectors.
STEP_VECTORS = 24

Step = TypeVar("Step")


class Vectors:
    """An immutable array of `struct iovec`."""

    __slots__ = ("address", "array", "nbytes")

    def __init__(self, array: Ints, nbytes: int) -> None:
        self.array = array
        self.nbytes = nbytes
        self.address: int = array.__array_interface__["data"][0]

    @staticmethod
    def of(starts: Sequence[int] | Ints, sizes: Sequence[int] | Ints) -> Vectors:
        array = np.empty((len(starts), 2), np.int64)
        array[:, 0], array[:, 1] = starts, sizes
        return Vectors(array, int(np.add.reduce(array[:, 1])))

    @staticmethod
    def one(start: int, size: int) -> Vectors:
        return Vectors(np.array(((start, size),), np.int64), size)

    def shifted(self, offset: int) -> Vectors:
        array = self.array.copy()
        array[:, 0] += offset
        return Vectors(array, self.nbytes)

    def before(self, most: int) -> Vectors:
        """The vectors of the first `most` bytes, or this very object if it has no more."""
        if self.nbytes <= most:
            return self
        ends = np.cumsum(self.array[:, 1])
        head = self.array[: int(np.searchsorted(ends, most)) + 1].copy()
        head[-1, 1] -= ends[len(head) - 1] - most
        return Vectors(head, most)

    def after(self, done: int) -> Vectors:
        """What is left once a call has moved `done` bytes, which may end inside a vector."""
        ends = np.cumsum(self.array[:, 1])
        first = int(np.searchsorted(ends, done, side="right"))
        rest = self.array[first:].copy()
        left = ends[first] - done
        rest[0] = rest[0, 0] + rest[0, 1] - left, left
        return Vectors(rest, self.nbytes - done)


class VectorList:
    """Collects runs until they fill one system call."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.sizes: list[int] = []
        self.nbytes = 0

    def room_for(self, runs: Runs, max_bytes: int) -> int:
        """How many more times these runs fit."""
        by_count = (MAX_VECTORS - len(self.starts)) // runs.number
        return min(by_count, (max_bytes - self.nbytes) // (runs.number * runs.size))

    def add(self, runs: Runs, bases: Sequence[int]) -> None:
        """Add the runs once from each address."""
        offsets = runs.starts()
        starts = [base + offset for base in bases for offset in offsets]
        self.starts += starts
        self.sizes += [runs.size] * len(starts)
        self.nbytes += len(starts) * runs.size

    def build(self) -> Vectors:
        return Vectors.of(self.starts, self.sizes)


class Ranges(NamedTuple):
    """Vectors whose addresses are not known yet. Each is an offset from its item's address."""

    items: Ints
    offsets: Ints
    sizes: Ints

    @staticmethod
    def of(kinds: Sequence[Runs], which: Ints) -> Ranges:
        """The runs of each item, whose kind is given by `which`."""
        offsets, shapes, _, sizes = zip(*kinds)
        if not any(shapes):
            return Ranges(np.arange(len(which)), ints(offsets)[which], ints(sizes)[which])
        items, run = expand([runs.number for runs in kinds], which)
        starts = ints([start for runs in kinds for start in runs.starts()])
        return Ranges(items, starts[run], ints(sizes)[which[items]])

    def of_items(self, numbers: Ints) -> Ranges:
        """The same ranges, with item i renumbered as `numbers[i]`."""
        return Ranges(numbers[self.items], self.offsets, self.sizes)

    def at(self, addresses: Ints) -> Vectors:
        return Vectors.of(addresses[self.items] + self.offsets, self.sizes)


def vectored_blocks(source: Strided, max_bytes: int) -> Iterator[Box]:
    """Blocks that fit one system call."""

    def fits(box: Box) -> bool:
        block = source.block(box)
        return block.nbytes <= max_bytes and block.runs().number <= MAX_VECTORS

    return blocks(source.shape, fits)


class StepCache(Generic[Step]):
    """Steps that are kept for the next run if they are few, and otherwise made as they are used.

    The vectors of a strided tensor grow with its size, and a read's extra memory must not. So
    `make` gives each step with its number of vectors, and `keep` is a number of full steps.
    """

    def __init__(self, make: Callable[[], Iterable[tuple[Step, int]]], keep: int) -> None:
        self._make = make
        self._keep = keep
        self._steps: list[Step] | None = None

    def __iter__(self) -> Iterator[Step]:
        return self._record() if self._steps is None else iter(self._steps)

    def _record(self) -> Iterator[Step]:
        steps: list[Step] = []
        room = self._keep * MAX_VECTORS
        for step, vectors in self._make():
            room -= min(vectors + STEP_VECTORS, MAX_VECTORS)
            if room >= 0:
                steps.append(step)
            else:
                steps.clear()
            yield step
        if room >= 0:
            self._steps = steps

"""I/O vectors: lists of byte ranges in the form that the kernel takes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from spaces_core.boxes import Box
from spaces_core.strided import Runs, Strided, blocks

# IOV_MAX: the most that one system call takes.
MAX_VECTORS = 1024
# Below this length, packing the elements costs less than a vector for each run.
MIN_RUN = 256
# Reading through a gap this short costs less than another remote vector. It is less than a page,
# so the gap lies in the pages of its neighbours, which are mapped.
MAX_GAP = 2048

Step = TypeVar("Step")


class Vectors:
    """An immutable array of `struct iovec`."""

    __slots__ = ("address", "array", "nbytes")

    def __init__(self, array: NDArray[np.int64], nbytes: int) -> None:
        self.array = array
        self.nbytes = nbytes
        self.address: int = array.__array_interface__["data"][0]

    @staticmethod
    def of(starts: Sequence[int], sizes: Sequence[int]) -> Vectors:
        array = np.empty((len(starts), 2), np.int64)
        array[:, 0], array[:, 1] = starts, sizes
        return Vectors(array, sum(sizes))

    @staticmethod
    def one(start: int, size: int) -> Vectors:
        return Vectors(np.array(((start, size),), np.int64), size)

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

    def has_room(self, runs: Runs, max_bytes: int, spare: int = 0) -> bool:
        number = runs.number
        return (
            len(self.starts) + number + spare <= MAX_VECTORS
            and self.nbytes + number * runs.size <= max_bytes
        )

    def add(self, runs: Runs, base: int = 0) -> None:
        number = runs.number
        self.starts += runs.starts(base)
        self.sizes += [runs.size] * number
        self.nbytes += number * runs.size

    def bridge(self, runs: Runs, base: int = 0) -> int:
        """Like `add`, but a single run just past the last one joins it. Gives the bytes between."""
        if self.starts and runs.number == 1:
            gap = base + runs.offset - self.starts[-1] - self.sizes[-1]
            if 0 <= gap <= MAX_GAP:
                self.sizes[-1] += gap + runs.size
                self.nbytes += gap + runs.size
                return gap
        self.add(runs, base)
        return 0

    def build(self) -> Vectors:
        return Vectors.of(self.starts, self.sizes)


def vectored_blocks(sides: Sequence[Strided], max_bytes: int) -> Iterator[Box]:
    """Blocks of layouts of one shape, such that each side of a block fits one system call."""

    def fits(box: Box) -> bool:
        return box.volume * sides[0].itemsize <= max_bytes and all(
            side.block(box).runs().number <= MAX_VECTORS for side in sides
        )

    return blocks(sides[0].shape, fits)


class Program(Generic[Step]):
    """Steps that are kept for the next run if they are few, and otherwise made as they are used.

    The vectors of a strided tensor grow with its size, and a read's extra memory must not.
    """

    def __init__(self, make: Callable[[], Iterable[Step]], keep: int) -> None:
        self._make = make
        self._keep = keep
        self._steps: list[Step] | None = None

    def __iter__(self) -> Iterator[Step]:
        return self._record() if self._steps is None else iter(self._steps)

    def _record(self) -> Iterator[Step]:
        steps: list[Step] | None = []
        for step in self._make():
            if steps is not None and len(steps) < self._keep:
                steps.append(step)
            else:
                steps = None
            yield step
        self._steps = steps

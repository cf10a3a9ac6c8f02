"""Strided bytes: their contiguous runs, and how to cut them into blocks of bounded cost."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from spaces_core.geometry.boxes import Box, Shape, row_major


class Strided(NamedTuple):
    """Elements of `itemsize` bytes, taken in row-major order. Offset and strides are in bytes."""

    offset: int
    shape: Shape
    strides: Shape
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.itemsize * prod(self.shape)

    @property
    def extent(self) -> int:
        """The distance from the first byte to just past the last."""
        return self.itemsize + sum((n - 1) * s for n, s in zip(self.shape, self.strides))

    def block(self, box: Box) -> Strided:
        offset = self.offset + sum(i * s for i, s in zip(box.offset, self.strides))
        return Strided(offset, box.length, self.strides, self.itemsize)

    def packed(self) -> Strided:
        """The same elements with nothing between them, from offset 0."""
        return Strided(0, self.shape, row_major(self.shape, self.itemsize), self.itemsize)

    def runs(self, gap: int | None = None) -> Runs:
        """The contiguous runs. With `gap`, a run also spans holes of up to that many bytes."""
        outer, size = len(self.shape), self.itemsize
        while outer:
            count, stride = self.shape[outer - 1], self.strides[outer - 1]
            if count > 1 and (stride != size if gap is None else stride - size > gap):
                break
            size += (count - 1) * stride
            outer -= 1
        return Runs(self.offset, self.shape[:outer], self.strides[:outer], size)


class Runs(NamedTuple):
    """A grid of byte ranges of one size."""

    offset: int
    shape: Shape
    strides: Shape
    size: int

    @property
    def number(self) -> int:
        return prod(self.shape)

    def reach(self, nbytes: int) -> bool:
        """Whether this is a single run, or runs that are at least `nbytes` long."""
        return not self.shape or self.size >= nbytes

    def starts(self, base: int = 0) -> Sequence[int]:
        starts = [base + self.offset]
        for count, stride in zip(self.shape, self.strides):
            if count > 1:
                starts = [start + i * stride for start in starts for i in range(count)]
        return starts


def blocks(shape: Shape, fits: Callable[[Box], bool]) -> Iterator[Box]:
    """Cut a shape into blocks that fit, lazily and in row-major order."""
    stack = [Box.whole(shape)]
    while stack:
        box = stack.pop()
        dim = next((dim for dim, count in enumerate(box.length) if count > 1), None)
        if dim is None or fits(box):
            yield box
            continue
        start, length = box.offset[dim], box.length[dim]
        stack.append(box.with_range(dim, start + length // 2, length - length // 2))
        stack.append(box.with_range(dim, start, length // 2))

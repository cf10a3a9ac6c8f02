"""Boxes: the only shape of piece that anything inside a space knows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """An offset and a length for each dimension."""

    offset: Shape
    length: Shape

    @staticmethod
    @lru_cache(1024, typed=True)
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @property
    def volume(self) -> int:
        return prod(self.length)

    def with_range(self, dim: int, start: int, length: int) -> Box:
        """The box with another range along one dimension."""
        return Box(replaced(self.offset, dim, start), replaced(self.length, dim, length))

    def intersect(self, other: Box) -> Box | None:
        """The common part, or None if the boxes share no element."""
        offset, length = [], []
        for a, m, b, n in zip(self.offset, self.length, other.offset, other.length):
            low, high = max(a, b), min(a + m, b + n)
            if high <= low:
                return None
            offset.append(low)
            length.append(high - low)
        return Box(tuple(offset), tuple(length))

    def around(self, inner: Box) -> Iterator[Box]:
        """Disjoint boxes that make up this one without `inner`, which lies inside it."""
        for dim, (a, m, b, n) in enumerate(
            zip(self.offset, self.length, inner.offset, inner.length)
        ):
            for low, high in ((a, b), (b + n, a + m)):
                if low < high:
                    yield Box(
                        (*inner.offset[:dim], low, *self.offset[dim + 1 :]),
                        (*inner.length[:dim], high - low, *self.length[dim + 1 :]),
                    )

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{a + n}' for a, n in zip(self.offset, self.length))}]"


def replaced(values: tuple[Any, ...], at: int, value: object) -> tuple[Any, ...]:
    return (*values[:at], value, *values[at + 1 :])


def carve(boxes: Iterable[Box], cutter: Box) -> tuple[list[Box], list[Box]]:
    """Split disjoint boxes into the parts inside `cutter` and the parts outside it."""
    inside, outside = [], []
    for box in boxes:
        common = box.intersect(cutter)
        if common is None:
            outside.append(box)
        else:
            inside.append(common)
            outside.extend(box.around(common))
    return inside, outside


def linear_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The at most 2 * ndim - 1 boxes, in order, of a range of the row-major flattening."""
    if not shape and start < stop:
        yield Box((), ())
        return
    while start < stop:
        # The widest block that starts here takes whole trailing dimensions and fits the range.
        dim, size = len(shape) - 1, 1
        while dim > 0 and start % (size * shape[dim]) == 0 and size * shape[dim] <= stop - start:
            size *= shape[dim]
            dim -= 1
        corner = tuple(start // prod(shape[d + 1 :]) % shape[d] for d in range(len(shape)))
        count = min(shape[dim] - corner[dim], (stop - start) // size)
        yield Box(corner, (1,) * dim + (count, *shape[dim + 1 :]))
        start += count * size


def row_major(shape: Shape, unit: int = 1) -> Shape:
    """The strides of a contiguous array whose elements are `unit` apart."""
    strides = []
    for size in reversed(shape):
        strides.append(unit)
        unit *= size
    return tuple(reversed(strides))

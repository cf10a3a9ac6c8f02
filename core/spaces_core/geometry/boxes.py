"""Boxes: the only shape of piece that anything inside a space knows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

Shape = tuple[int, ...]

# With more holes and boxes than this, `cover` no longer compares each box with each hole.
_FEW = 32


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


def cover(wanted: Box, held: Iterable[Box]) -> tuple[list[tuple[int, Box]], list[Box]]:
    """Cut `wanted` into disjoint parts, and the holes that are left.

    Each part comes after the index of the first held box that has it, and in that order.
    """
    parts: list[tuple[int, Box]] = []
    holes = _fill([wanted], list(enumerate(held)), parts)
    return sorted(parts, key=itemgetter(0)), holes


def tile(wanted: Box, boxes_held: Iterable[Box]) -> tuple[list[tuple[Box, Box]], list[Box]]:
    """Cut `wanted` into disjoint parts, each with the first held box that has it, and the holes."""
    boxes = list(boxes_held)
    parts, holes = cover(wanted, boxes)
    return [(part, boxes[index]) for index, part in parts], holes


def holes_in(shape: tuple[int, ...], held: Iterable[Iterable[Box]]) -> list[Box]:
    """What none of the holders has, given the boxes of each."""
    boxes_held = sorted({box for boxes in held for box in boxes})
    return tile(Box.whole(shape), boxes_held)[1] if all(shape) else []


def _fill(
    holes: list[Box], held: Sequence[tuple[int, Box]], parts: list[tuple[int, Box]]
) -> list[Box]:
    may_halve = True
    for at, (index, box) in enumerate(held):
        if not holes:
            break
        if may_halve and min(len(holes), len(held) - at) > _FEW:
            halves, may_halve = _halves(holes, held[at:]), False
            if halves:
                return [hole for half in halves for hole in _fill(*half, parts)]
        taken, holes = carve(holes, box)
        parts += ((index, part) for part in taken)
    return holes


def _halves(
    holes: list[Box], held: Sequence[tuple[int, Box]]
) -> list[tuple[list[Box], list[tuple[int, Box]]]]:
    """The holes and the held boxes on each side of a cut that few boxes cross, if there is one."""
    for dim in range(len(holes[0].offset)):
        cut = sorted(box.offset[dim] for _, box in held)[len(held) // 2]
        before = [(index, box) for index, box in held if box.offset[dim] < cut]
        after = [(index, box) for index, box in held if box.offset[dim] + box.length[dim] > cut]
        if 4 * max(len(before), len(after)) <= 3 * len(held):
            low, high = list[Box](), list[Box]()
            for hole in holes:
                start, stop = hole.offset[dim], hole.offset[dim] + hole.length[dim]
                if start < cut:
                    low.append(hole.with_range(dim, start, min(stop, cut) - start))
                if stop > cut:
                    high.append(hole.with_range(dim, max(start, cut), stop - max(start, cut)))
            return [(low, before), (high, after)]
    return []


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

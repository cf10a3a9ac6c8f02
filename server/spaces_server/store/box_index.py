"""Finds the box that a new one would overlap, among many, without trying them all.

It is a hierarchical spatial hash. Boxes of about one size share a grid whose cells are at least
that large, and each is filed under the cell of its corner. So only a few cells of a grid can hold a
box that meets one of the same size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, product
from math import prod
from operator import rshift

from spaces_core.geometry.boxes import Box, Shape


def _place(box: Box) -> tuple[Shape, Shape]:
    """Give a box's grid, as the base 2 logarithms of a cell's lengths, and its cell there."""
    grid = tuple([(length - 1).bit_length() for length in box.length])
    return grid, tuple(map(rshift, box.offset, grid))


class BoxIndex:
    """A set of boxes. Repeating a change does no harm, so an interrupted one can start over."""

    def __init__(self, boxes: Iterable[Box] = ()) -> None:
        self._grids: dict[Shape, dict[Shape, set[Box]]] = {}
        for box in boxes:
            self.add(box)

    def add(self, box: Box) -> None:
        grid, cell = _place(box)
        self._grids.setdefault(grid, {}).setdefault(cell, set()).add(box)

    def discard(self, box: Box) -> None:
        grid, cell = _place(box)
        cells = self._grids.get(grid, {})
        cells.get(cell, set()).discard(box)
        if not cells.get(cell):
            cells.pop(cell, None)
        if not cells:
            self._grids.pop(grid, None)

    def near(self, box: Box) -> Iterator[Box]:
        """Yield the boxes that meet this one, and a few that do not."""
        for grid, cells in self._grids.items():
            reach = [
                range(max(0, (at >> bits) - 1), ((at + length - 1) >> bits) + 1)
                for at, length, bits in zip(box.offset, box.length, grid)
            ]
            few = prod(map(len, reach)) < len(cells)
            found = filter(None, map(cells.get, product(*reach))) if few else cells.values()
            yield from chain.from_iterable(found)

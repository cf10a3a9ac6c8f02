"""The copies of a read as arrays, and their division among threads and system calls. Pure."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from operator import le, mul
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from spaces_client.plan.views import NO_AXIS, ViewPart
from spaces_core.geometry.arrays import Ints, batches, expand, ints, stretches
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import Strided, blocks
from spaces_core.manifest import FIELDS, PIECE_ID, Geometry, PieceRegion, Region

Key = TypeVar("Key", bound=Hashable)

# Keeps a request well inside the limits, whatever the number of dimensions.
_COPIES_PER_TASK = 8192


class TargetLayout(NamedTuple):
    """What a plan depends on in a destination. Its address is not part of that."""

    strides: Shape
    itemsize: int
    # Whether it takes the source's bits as they are.
    exact: bool
    # The index of its device, or -1 for host memory.
    device: int = -1
    # Its dtype, if the holder could convert to that and send fewer bytes.
    narrowed: str = ""


class CopyPattern:
    """A region of a piece and its place in a destination, both in the piece's memory order.

    It names neither of the two, so it serves every pair that is laid out alike.
    """

    def __init__(
        self,
        geometry: Geometry,
        region: Region,
        source: Strided,
        target: Strided,
        exact: bool,
        device: int,
        narrowed: str = "",
    ) -> None:
        """If it is `exact` and `narrowed`, its source is the piece as the holder converts it."""
        self.narrowed = narrowed
        self.geometry, self.region, self.exact, self.device = geometry, region, exact, device
        # Whether a system call may write the source's bytes at the destination's address.
        self.raw = exact and device < 0
        self.source, self.target, self.nbytes = source, target, source.nbytes
        self.source_runs, self.target_runs = source.runs(), target.runs()

    @staticmethod
    def of(part: ViewPart, tile: Box, geometry: Geometry, layout: TargetLayout) -> CopyPattern:
        size, starts, steps, strides = layout.itemsize, [], [], []
        offset = size * sum(map(mul, part.origin, layout.strides))
        for (start, step, _, axis), i, corner in zip(part.spans, tile.offset, geometry.box.offset):
            starts.append(start + i * step - corner)
            steps.append(step)
            strides.append(0 if axis == NO_AXIS else size * layout.strides[axis])
            offset += i * strides[-1]
        region = Region(tuple(starts), tuple(steps), tile.length)
        source, order = geometry.locate(region), geometry.memory_order()
        target = Strided(offset, source.shape, tuple([strides[dim] for dim in order]), size)
        exact = layout.exact and not geometry.conj and not geometry.neg
        return CopyPattern(
            geometry,
            region,
            source,
            target,
            exact,
            layout.device,
            "" if geometry.neg else layout.narrowed,
        )

    def block(self, box: Box) -> CopyPattern:
        start, step, length = list(self.region.start), self.region.step, list(self.region.length)
        for dim, offset, count in zip(self.geometry.memory_order(), box.offset, box.length):
            start[dim] += offset * step[dim]
            length[dim] = count
        source, target = self.source.block(box), self.target.block(box)
        region = Region(tuple(start), step, tuple(length))
        return CopyPattern(
            self.geometry, region, source, target, self.exact, self.device, self.narrowed
        )

    def converted(self) -> CopyPattern:
        """The copy that remains once the holder has converted the elements."""
        geometry = self.geometry._replace(dtype=self.narrowed)
        source = geometry.locate(self.region)
        return CopyPattern(
            geometry, self.region, source, self.target, True, self.device, self.narrowed
        )


class Copies:
    """Many copies as arrays, so that no copy needs an object or a step in Python of its own.

    Copy i follows `patterns[which[i]]`, from piece `pieces[i]` into destination `dest_indices[i]`.
    A piece is given by its index in the plan's records, which have its id and its address.
    """

    def __init__(
        self, patterns: Sequence[CopyPattern], which: Ints, ends: Ints, names: Sequence[str]
    ) -> None:
        """`ends` has three rows: the pieces, the dest_indices, and places in `names`."""
        self.patterns, self.which, self._ends, self._names = patterns, which, ends, names
        self.pieces: Ints = ends[0]
        self.dest_indices: Ints = ends[1]

    def __len__(self) -> int:
        return len(self.which)

    def __getitem__(self, index: slice | Ints | NDArray[np.bool_]) -> Copies:
        """Some of the copies, with just the patterns that they use."""
        which = self.which[index]
        if isinstance(index, slice) and len(which) == len(self):
            return self
        some = Copies(self.patterns, which, self._ends[:, index], self._names)
        return some.pruned() if len(self.patterns) > 1 and len(which) < len(self) else some

    def pruned(self) -> Copies:
        """Without unused patterns. Routes judge a task by its patterns, so it must have none."""
        used, which = np.unique(self.which, return_inverse=True)
        return Copies([self.patterns[at] for at in used.tolist()], which, self._ends, self._names)

    def narrowed(self) -> Copies:
        """With the conversions that a holder can make left to it."""
        patterns = [p.converted() if p.narrowed else p for p in self.patterns]
        return Copies(patterns, self.which, self._ends, self._names)

    def name(self, index: int) -> str:
        """Of the tensor that a copy reads."""
        return self._names[int(self._ends[2, index])]

    def each(self, measure: Callable[[CopyPattern], int | tuple[int, ...]]) -> Ints:
        """A function of each copy's pattern."""
        return ints([measure(pattern) for pattern in self.patterns])[self.which]

    @property
    def sizes(self) -> Ints:
        return self.each(lambda pattern: pattern.nbytes)

    @property
    def nbytes(self) -> int:
        if len(self.patterns) == 1:
            return len(self) * self.patterns[0].nbytes
        return int(self.sizes.sum())

    @property
    def has_live(self) -> bool:
        return not all(pattern.geometry.frozen for pattern in self.patterns)

    def regions(self, records: Ints) -> list[PieceRegion]:
        regions = [pattern.region for pattern in self.patterns]
        ids = records[PIECE_ID, self.pieces].tolist()
        return list(zip(ids, map(regions.__getitem__, self.which.tolist())))

    def listed(self) -> Iterator[tuple[CopyPattern, int]]:
        """The pattern and the dest_index of each."""
        return zip(map(self.patterns.__getitem__, self.which.tolist()), self.dest_indices.tolist())

    def sorted(self, keys: Ints) -> Copies:
        return self[keys.argsort(kind="stable")] if len(self) > 1 else self

    def grouped(
        self, key: Callable[[CopyPattern], Key], *, in_order: bool = False
    ) -> list[tuple[Key, Copies]]:
        """The copies with each value of a function of their patterns, and that value.

        With `in_order` only neighbours are grouped, so a value may come up more than once.
        """
        numbers: dict[Key, int] = {}
        of_pattern = [numbers.setdefault(key(pattern), len(numbers)) for pattern in self.patterns]
        values = list(numbers)
        if len(values) == 1:
            return [(values[0], self)]
        of_copy = ints(of_pattern)[self.which]
        if in_order:
            return [(values[of_copy[run.start]], self[run]) for run in stretches(of_copy)]
        return [(value, self[of_copy == number]) for value, number in numbers.items()]

    def divide(self, parts: int) -> Iterator[Copies]:
        """About so many parts of about equal bytes, in order."""
        copies, ranges = self, [slice(0, len(self))]
        if parts > 1:
            share = (total := self.nbytes) // parts
            # The slack keeps a copy of an odd length from being halved once more.
            copies = self.cut(share + share // 8)
            middles = (sizes := copies.sizes).cumsum() - sizes / 2
            ranges = stretches((middles * (parts / total)).astype(np.int64))
        for some in ranges:
            for start in range(some.start, some.stop, _COPIES_PER_TASK):
                yield copies[start : min(start + _COPIES_PER_TASK, some.stop)]

    def steps(
        self, cost: Callable[[CopyPattern], tuple[int, ...]], limits: tuple[int, ...]
    ) -> Iterator[Copies]:
        """Parts whose costs keep within the limits, in order. A larger copy is cut as it is due."""

        def fits(pattern: CopyPattern) -> bool:
            return all(map(le, cost(pattern), limits))

        def in_blocks(whole: CopyPattern, copy: slice) -> Iterator[Copies]:
            for box in blocks(whole.source.shape, lambda box: fits(whole.block(box))):
                yield Copies([whole.block(box)], ints([0]), self._ends[:, copy], self._names)

        for some in batches(self.each(cost), limits) if len(self) != 1 else [slice(0, 1)]:
            first = self.patterns[self.which[some.start]]
            if some.stop - some.start > 1 or fits(first):
                yield self[some]
            else:
                yield from in_blocks(first, some)

    def cut(self, limit: int) -> Copies:
        """Copies of at most so many bytes."""
        if self.sizes.max() <= limit:
            return self
        cut = [list(_blocks_of(pattern, limit)) for pattern in self.patterns]
        copies, which = expand(list(map(len, cut)), self.which)
        return Copies(list(chain(*cut)), which, self._ends[:, copies], self._names)


def _blocks_of(pattern: CopyPattern, limit: int) -> Iterator[CopyPattern]:
    size = pattern.source.itemsize
    return map(pattern.block, blocks(pattern.source.shape, lambda box: box.volume * size <= limit))


NO_COPIES = Copies([], ints([]), ints([[], [], []]), [])
NO_RECORDS: Ints = np.zeros((FIELDS, 0), np.int64)

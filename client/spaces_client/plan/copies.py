"""The copies of a read as arrays, and their division among threads and system calls. Pure."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from operator import le, mul
from typing import Any, NamedTuple, TypeVar

import numpy as np

from spaces_client.plan.views import NO_AXIS, ViewPart
from spaces_core.geometry.arrays import Ints, batches, expand, ints, stretches
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import Strided, blocks
from spaces_core.manifest import FIELDS, PIECE_ID, Geometry, PieceRegion, Region

Key = TypeVar("Key", bound=Hashable)

# Keeps a request well inside the limits, whatever the number of dimensions.
_COPIES_PER_TASK = 8192


class TargetLayout(NamedTuple):
    """What a plan depends on in a destination. The address is not part of that."""

    strides: Shape
    itemsize: int
    # Whether the destination takes the source's bits as they are.
    exact: bool
    # The index of its device, or -1 for host memory.
    device: int = -1
    # The destination's dtype, if the holder could convert to it and so send fewer bytes.
    narrowed: str = ""


class CopyPattern:
    """A region of a piece and its place in a destination, both in the piece's memory order.

    A pattern names neither the piece nor the destination, so it serves every pair that is laid out
    alike. If it is both `exact` and `narrowed`, its source is the piece as the holder converts it.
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
        self.narrowed = narrowed
        self.geometry, self.region, self.exact, self.device = geometry, region, exact, device
        # Whether a system call may write the source's bytes at the destination's address.
        self.raw = exact and device < 0
        self.source, self.target, self.nbytes = source, target, source.nbytes
        self.source_runs, self.target_runs = source.runs(), target.runs()
        self.most_runs = max(self.source_runs.number, self.target_runs.number)

    @staticmethod
    def of(part: ViewPart, tile: Box, geometry: Geometry, layout: TargetLayout) -> CopyPattern:
        """The pattern that copies one tile of a part out of a piece with this geometry."""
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
        narrowed = "" if geometry.neg else layout.narrowed
        return CopyPattern(geometry, region, source, target, exact, layout.device, narrowed)

    def block(self, box: Box) -> CopyPattern:
        """The pattern of only this box of the elements."""
        start, step, length = list(self.region.start), self.region.step, list(self.region.length)
        for dim, offset, count in zip(self.geometry.memory_order(), box.offset, box.length):
            start[dim] += offset * step[dim]
            length[dim] = count
        source, target = self.source.block(box), self.target.block(box)
        region = Region(tuple(start), step, tuple(length))
        return CopyPattern(
            self.geometry, region, source, target, self.exact, self.device, self.narrowed
        )

    def blocks(self, fits: Callable[[CopyPattern], bool]) -> Iterator[CopyPattern]:
        """Cut the pattern into blocks that fit, lazily and in order."""
        return map(self.block, blocks(self.source.shape, lambda box: fits(self.block(box))))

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
        """`ends` has three rows: indices of pieces, of destinations, and into `names`."""
        self.patterns, self.which, self._ends, self._names = patterns, which, ends, names
        self.pieces: Ints = ends[0]
        self.dest_indices: Ints = ends[1]

    def __len__(self) -> int:
        return len(self.which)

    def __getitem__(self, index: slice | Ints | np.ndarray[Any, np.dtype[np.bool_]]) -> Copies:
        """Some of the copies, with just the patterns that they use."""
        which = self.which[index]
        if isinstance(index, slice) and len(which) == len(self):
            return self
        chosen = Copies(self.patterns, which, self._ends[:, index], self._names)
        return chosen.pruned() if len(self.patterns) > 1 and len(which) < len(self) else chosen

    def pruned(self) -> Copies:
        """The same copies with no unused pattern, since routes judge a task by its patterns."""
        used, which = np.unique(self.which, return_inverse=True)
        return Copies([self.patterns[at] for at in used.tolist()], which, self._ends, self._names)

    def narrowed(self) -> Copies:
        """The same copies, with each conversion that a holder can make left to the holder."""
        patterns = [p.converted() if p.narrowed else p for p in self.patterns]
        return Copies(patterns, self.which, self._ends, self._names)

    def name(self, index: int) -> str:
        """The name of the tensor that a copy reads."""
        return self._names[int(self._ends[2, index])]

    def each(self, measure: Callable[[CopyPattern], int | tuple[int, ...]]) -> Ints:
        """The value of a function of its pattern, for each copy. It is called once a pattern."""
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
        """Neighbours with one pattern share an entry, which the holder checks only once."""
        ids, which = records[PIECE_ID, self.pieces].tolist(), self.which.tolist()
        return [(ids[run], self.patterns[which[run.start]].region) for run in stretches(self.which)]

    def listed(self) -> Iterator[tuple[CopyPattern, int]]:
        """Each copy's pattern, and the index of its destination."""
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

    def divide(self, count: int) -> Iterator[Copies]:
        """Divide into about `count` parts with about equal bytes, in order."""
        copies, runs = self, [slice(0, len(self))]
        if count > 1:
            total = self.nbytes
            # The slack keeps a copy of an odd length from being halved once more.
            copies = self.cut(total // count + total // count // 8)
            sizes = copies.sizes
            middles = sizes.cumsum() - sizes / 2
            runs = stretches((middles * (count / total)).astype(np.int64))
        for run in runs:
            for start in range(run.start, run.stop, _COPIES_PER_TASK):
                yield copies[start : min(start + _COPIES_PER_TASK, run.stop)]

    def steps(
        self, cost: Callable[[CopyPattern], tuple[int, ...]], limits: tuple[int, ...]
    ) -> Iterator[Copies]:
        """Parts whose costs keep within the limits, in order. A larger copy is cut lazily."""

        def fits(pattern: CopyPattern) -> bool:
            return all(map(le, cost(pattern), limits))

        runs = [slice(0, 1)] if len(self) == 1 else batches(self.each(cost), limits)
        for run in runs:
            first = self.patterns[self.which[run.start]]
            if run.stop - run.start > 1 or fits(first):
                yield self[run]
            else:
                for block in first.blocks(fits):
                    yield Copies([block], ints([0]), self._ends[:, run], self._names)

    def cut(self, limit: int) -> Copies:
        """The same elements, in copies of at most `limit` bytes."""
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

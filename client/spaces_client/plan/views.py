"""Views: which elements of which global tensors, and where each lands. Pure, with no I/O.

Every operation gives a new flat view, so a view of a view costs no more to read than any other.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

from spaces_core.arguments import integer
from spaces_core.errors import DtypeError, IndexingError, LayoutError
from spaces_core.geometry.boxes import Box, Shape, replaced
from spaces_core.limits import MAX_DIMS, check_amount
from spaces_core.manifest import TensorInfo

NO_AXIS = -1
# A model's layers are cut and joined alike, so the arithmetic on a part's spans is kept for the
# next layer. This has room for a layer with a thousand experts.
PARTS_KEPT = 8192


class Span(NamedTuple):
    """Indices start + i * step of one source dimension, laid along one axis of the view."""

    start: int
    step: int
    length: int
    axis: int


class ViewPart(NamedTuple):
    """A span for each dimension of a tensor, placed at `origin` in the view.

    It is one element thick along any axis that none of its spans uses, and never empty.
    """

    info: TensorInfo
    spans: tuple[Span, ...]
    origin: Shape


@lru_cache(1024)
def _spans_of(box: Box) -> tuple[tuple[Span, ...], Shape]:
    spans = tuple(Span(start, 1, length, dim) for dim, (start, length) in enumerate(zip(*box)))
    return spans, (0,) * len(spans)


@lru_cache(1024)
def _spans_of_whole(shape: Shape) -> tuple[tuple[Span, ...], Shape]:
    return _spans_of(Box.whole(shape))


@lru_cache(PARTS_KEPT)
def _taken(
    spans: tuple[Span, ...], origin: Shape, axis: int, start: int, length: int, step: int
) -> tuple[tuple[Span, ...], Shape] | None:
    """The spans and the origin of a part after `View.take`, or None if nothing is left of it."""
    dim = next((d for d, span in enumerate(spans) if span.axis == axis), None)
    low = origin[axis]
    high = low + (1 if dim is None else spans[dim].length)
    first, last = max(0, -((start - low) // step)), min(length, -((start - high) // step))
    if first >= last:
        return None
    if dim is not None:
        old = spans[dim]
        begin = old.start + (start + first * step - low) * old.step
        spans = replaced(spans, dim, Span(begin, old.step * step, last - first, axis))
    return spans, replaced(origin, axis, first)


@lru_cache(PARTS_KEPT)
def _arranged(
    spans: tuple[Span, ...], origin: Shape, axes: Shape
) -> tuple[tuple[Span, ...], Shape]:
    """The spans and the origin of a part after `View.arrange`."""
    place = {old: new for new, old in enumerate(axes) if old != NO_AXIS}
    moved = tuple(span._replace(axis=place.get(span.axis, NO_AXIS)) for span in spans)
    return moved, tuple(0 if old == NO_AXIS else origin[old] for old in axes)


@lru_cache(1024)
def _arranged_shape(shape: Shape, axes: Shape) -> Shape:
    check_amount(len(axes), MAX_DIMS, "The view", "dimensions")
    return tuple(1 if old == NO_AXIS else shape[old] for old in axes)


class View(NamedTuple):
    """A tensor that is made of ranges of global tensors. Its parts tile `shape`."""

    shape: Shape
    dtype: str
    parts: tuple[ViewPart, ...]

    @staticmethod
    def whole(info: TensorInfo) -> View:
        _, shape, dtype = info
        return View(shape, dtype, (ViewPart(info, *_spans_of_whole(shape)),) if all(shape) else ())

    @staticmethod
    def of_box(info: TensorInfo, box: Box) -> View:
        """The same as `View.whole(info).crop(box)`, but faster."""
        parts = (ViewPart(info, *_spans_of(box)),) if all(box.length) else ()
        return View(box.length, info.dtype, parts)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def axis(self, dim: int, extra: int = 0) -> int:
        """Check a user's dimension, which may be negative, and give its axis."""
        ndim, dim = len(self.shape) + extra, integer(dim, "dim")
        if not -ndim <= dim < ndim:
            raise IndexingError(f"A view of shape {list(self.shape)} has no dimension {dim}.")
        return dim % ndim

    def take(self, axis: int, start: int, length: int, step: int = 1) -> View:
        """The indices start + i * step of one axis, which must lie inside it."""
        step = step if length > 1 else 1
        parts = []
        for info, spans, origin in self.parts:
            left = _taken(spans, origin, axis, start, length, step)
            if left is not None:
                parts.append(ViewPart(info, *left))
        return View(replaced(self.shape, axis, length), self.dtype, tuple(parts))

    def crop(self, box: Box) -> View:
        if box.length == self.shape:
            return self
        view = self
        for axis, (start, length) in enumerate(zip(box.offset, box.length)):
            if length != self.shape[axis]:
                view = view.take(axis, start, length)
        return view

    def arrange(self, axes: Sequence[int]) -> View:
        """Reorder the axes. NO_AXIS adds one, and only axes of length 1 may be left out."""
        axes = tuple(axes)
        shape, parts = _arranged_shape(self.shape, axes), []
        for info, spans, origin in self.parts:
            parts.append(ViewPart(info, *_arranged(spans, origin, axes)))
        return View(shape, self.dtype, tuple(parts))

    def subscript(self, key: object) -> View:
        """Basic indexing, as in torch."""
        items = list(key) if isinstance(key, tuple) else [key]
        spare = len(self.shape) - sum(item is not None and item is not ... for item in items)
        if spare < 0:
            raise IndexingError(f"Too many indices for a view of shape {list(self.shape)}.")
        dots = [at for at, item in enumerate(items) if item is ...] or [len(items)]
        if len(dots) > 1:
            raise IndexingError("An index can have only one ellipsis.")
        items[dots[0] : dots[0] + 1] = [slice(None)] * spare
        view, axes, axis = self, [], 0
        for item in items:
            if item is None:
                axes.append(NO_AXIS)
                continue
            size = self.shape[axis]
            if isinstance(item, slice):
                taken = _range(item, size)
                if len(taken) != size:
                    view = view.take(axis, taken.start, len(taken), taken.step)
                axes.append(axis)
            else:
                view = view.take(axis, _position(item, axis, size), 1)
            axis += 1
        return view if axes == list(range(axis)) else view.arrange(axes)

    def narrow(self, dim: int, start: int, length: int) -> View:
        axis, start, length = self.axis(dim), integer(start, "start"), integer(length, "length")
        size = self.shape[axis]
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise IndexingError(
                f"{length} elements from {start} do not fit dimension {dim}, of length {size}."
            )
        return self.take(axis, first, length)

    def chunk(self, chunks: int, dim: int) -> list[View]:
        axis = self.axis(dim)
        if integer(chunks, "chunks") < 1:
            raise IndexingError(f"A view cannot be cut into {chunks} chunks.")
        size = self.shape[axis]
        if not size:
            return [self] * chunks
        each = -(-size // chunks)
        return [self.take(axis, at, min(each, size - at)) for at in range(0, size, each)]

    def split(self, sizes: int | Sequence[int], dim: int) -> list[View]:
        axis = self.axis(dim)
        length = self.shape[axis]
        if isinstance(sizes, Sequence):
            lengths = [integer(size, "split_size") for size in sizes]
        else:
            each = integer(sizes, "split_size")
            starts = range(0, length, each) if each > 0 and length else [0]
            lengths = [min(each, length - at) for at in starts]
        if sum(lengths) != length or min(lengths, default=0) < 0:
            raise IndexingError(f"Dimension {dim}, of length {length}, cannot be split by {sizes}.")
        return [self.take(axis, at, n) for at, n in zip(accumulate([0, *lengths]), lengths)]

    def permute(self, dims: Sequence[int]) -> View:
        axes = [self.axis(dim) for dim in dims]
        if sorted(axes) != list(range(len(self.shape))):
            raise IndexingError(
                f"{list(dims)} does not name each dimension of {list(self.shape)} once."
            )
        return self.arrange(axes)


def cat(views: Sequence[View], dim: int) -> View:
    first = views[0]
    axis, at = first.axis(dim), 0
    parts: list[ViewPart] = []
    for view in views:
        _check_dtypes(first, view)
        if view.shape != first.shape and (
            len(view.shape) != len(first.shape)
            or replaced(view.shape, axis, 0) != replaced(first.shape, axis, 0)
        ):
            raise LayoutError(
                f"Views of shapes {list(first.shape)} and {list(view.shape)} cannot be joined "
                f"along dimension {dim}: the other dimensions must be equal."
            )
        for info, spans, origin in view.parts:
            parts.append(ViewPart(info, spans, replaced(origin, axis, origin[axis] + at)))
        at += view.shape[axis]
    return View(replaced(first.shape, axis, at), first.dtype, tuple(parts))


def stack(views: Sequence[View], dim: int) -> View:
    shapes = {view.shape for view in views}
    if len(shapes) > 1:
        raise LayoutError(f"Views of different shapes cannot be stacked: {sorted(shapes)}.")
    first = views[0]
    axis, ndim = first.axis(dim, extra=1), len(first.shape)
    axes = (*range(axis), NO_AXIS, *range(axis, ndim))
    shape, parts = _arranged_shape(first.shape, axes), []
    for at, view in enumerate(views):
        _check_dtypes(first, view)
        for info, spans, origin in view.parts:
            moved, corner = _arranged(spans, origin, axes)
            parts.append(ViewPart(info, moved, replaced(corner, axis, at)))
    return View(replaced(shape, axis, len(views)), first.dtype, tuple(parts))


def _check_dtypes(one: View, other: View) -> None:
    if one.dtype != other.dtype:
        raise DtypeError(f"Views of {one.dtype} and {other.dtype} cannot be joined.")


def _range(item: slice, size: int) -> range:
    try:
        if item.step is None or operator.index(item.step) > 0:
            return range(*item.indices(size))
    except TypeError:
        pass
    raise IndexingError(f"{item} needs integer bounds and a step above zero.")


def _position(item: Any, axis: int, size: int) -> int:
    # Booleans and one-element arrays convert to an integer, but mean something else as an index.
    basic = getattr(item, "ndim", 0) == 0 and "bool" not in str(getattr(item, "dtype", type(item)))
    try:
        position = operator.index(item) if basic else None
    except TypeError:
        position = None
    if position is None:
        raise IndexingError(
            f"A view takes integers, slices, None and ... as indices, not {type(item).__name__}. "
            "Fetch a range with local_copy() and index that."
        )
    if not -size <= position < size:
        raise IndexingError(f"Index {position} is outside dimension {axis}, of length {size}.")
    return position % size

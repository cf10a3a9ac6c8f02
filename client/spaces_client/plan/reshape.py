"""Gives a view another shape, with its elements in the same row-major order. Pure.

A part lays each dimension of its tensor along one axis. So joining or dividing axes cuts the parts
into rows, and a reshape that would need too many of those cannot be a view.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from math import prod

from spaces_client.plan.views import NO_AXIS, View, ViewPart
from spaces_core.arguments import integer
from spaces_core.errors import IndexingError, LayoutError
from spaces_core.geometry.boxes import Shape, replaced
from spaces_core.limits import MAX_DIMS, check_shape
from spaces_core.manifest import TensorInfo

MAX_PARTS = 1 << 14


def reshape(view: View, sizes: Sequence[int]) -> View:
    shape = resolve(sizes, view.numel)
    if not view.numel:
        return View(shape, view.dtype, ())
    infos = dict.fromkeys(part.info for part in view.parts)
    stand_ins = {info: info._replace(name=str(number)) for number, info in enumerate(infos)}
    reshaped = _reshaped(_renamed(view, stand_ins), shape)
    return _renamed(reshaped, dict(zip(stand_ins.values(), infos)))


def _renamed(view: View, infos: Mapping[TensorInfo, TensorInfo]) -> View:
    parts = [ViewPart(infos[info], spans, origin) for info, spans, origin in view.parts]
    return View(view.shape, view.dtype, tuple(parts))


@lru_cache(32)
def _reshaped(view: View, shape: Shape) -> View:
    """The view's tensors have numbers for names, so that all layers of a model share a result."""
    wanted, before = [size for size in shape if size != 1], view.shape
    view = view.arrange([axis for axis, size in enumerate(view.shape) if size != 1])
    try:
        for axis, size in enumerate(wanted):
            while view.shape[axis] % size:
                view = _join(view, axis)
            if view.shape[axis] != size:
                view = _divide(view, axis, view.shape[axis] // size)
    except OverflowError:
        raise LayoutError(
            f"A view of shape {list(before)} cannot be viewed as {list(shape)}: it would take more "
            f"than {MAX_PARTS} separate ranges. Slice it first, reshape the target instead, or use "
            "spaces.apply(torch.reshape, view, shape)."
        ) from None
    axes = iter(range(len(wanted)))
    return view.arrange([NO_AXIS if size == 1 else next(axes) for size in shape])


def resolve(sizes: Sequence[int], numel: int) -> Shape:
    """The sizes, with a -1 worked out."""
    shape = tuple(integer(size, "shape") for size in sizes)
    if len(shape) > MAX_DIMS:
        raise IndexingError(f"A view has at most {MAX_DIMS} dimensions, not {len(shape):,}.")
    known = prod(check_shape([abs(size) for size in shape], "the view"))
    if shape.count(-1) == 1 and known > 0:
        shape = replaced(shape, shape.index(-1), numel // known)
    if min(shape, default=0) < 0 or prod(shape) != numel:
        raise IndexingError(f"{numel} elements cannot have the shape {list(sizes)}.")
    return shape


def _length(part: ViewPart, axis: int) -> int:
    return next((span.length for span in part.spans if span.axis == axis), 1)


def _cut(part: ViewPart, axis: int, start: int, length: int) -> ViewPart:
    """A range of a part along one axis, with `start` counted from the part's own corner."""
    spans = tuple(
        span._replace(start=span.start + start * span.step, length=length)
        if span.axis == axis
        else span
        for span in part.spans
    )
    return ViewPart(part.info, spans, replaced(part.origin, axis, part.origin[axis] + start))


def _moved(part: ViewPart, axes: dict[int, int], origin: Shape) -> ViewPart:
    spans = tuple(span._replace(axis=axes.get(span.axis, NO_AXIS)) for span in part.spans)
    return ViewPart(part.info, spans, origin)


def _join(view: View, axis: int) -> View:
    """Join this axis and the next into one."""
    inner = view.shape[axis + 1]
    axes = {old: old - (old > axis) for old in range(len(view.shape)) if old != axis}

    def rows() -> Iterator[ViewPart]:
        for part in view.parts:
            for index in range(_length(part, axis)):
                row = _cut(part, axis, index, 1)
                at = row.origin
                joined = at[axis] * inner + at[axis + 1]
                yield _moved(row, axes, (*at[:axis], joined, *at[axis + 2 :]))

    shape = *view.shape[:axis], view.shape[axis] * inner, *view.shape[axis + 2 :]
    return View(shape, view.dtype, _merged(_limited(rows()), axis))


def _divide(view: View, axis: int, inner: int) -> View:
    """Divide this axis into two, of which the second has the length `inner`."""
    axes = {old: old + (old >= axis) for old in range(len(view.shape))}

    def rows() -> Iterator[ViewPart]:
        for part in view.parts:
            low = part.origin[axis]
            high = low + _length(part, axis)
            for edge in range(low - low % inner, high, inner):
                start = max(edge, low)
                row = _cut(part, axis, start - low, min(edge + inner, high) - start)
                at = row.origin
                yield _moved(row, axes, (*at[:axis], *divmod(start, inner), *at[axis + 1 :]))

    shape = *view.shape[:axis], view.shape[axis] // inner, inner, *view.shape[axis + 1 :]
    return View(shape, view.dtype, _limited(rows()))


def _limited(parts: Iterable[ViewPart]) -> tuple[ViewPart, ...]:
    found = tuple(islice(parts, MAX_PARTS + 1))
    if len(found) > MAX_PARTS:
        raise OverflowError
    return found


def _merged(parts: Iterable[ViewPart], axis: int) -> tuple[ViewPart, ...]:
    """Merge the parts that continue each other along an axis."""
    merged: list[ViewPart] = []
    for part in sorted(parts, key=lambda p: (replaced(p.origin, axis, 0), p.origin[axis])):
        if merged and any(span.axis == axis for span in part.spans):
            had, more = _length(merged[-1], axis), _length(part, axis)
            if _cut(merged[-1], axis, had, more) == part:
                merged[-1] = _cut(merged[-1], axis, 0, had + more)
                continue
        merged.append(part)
    return tuple(merged)

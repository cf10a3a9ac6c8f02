"""Finds out what a function that rearranges tensors does, by running it on views with no data.

The result says where each element goes, so each rank can move its own part without gathering. A few
conversions pad a tensor with zeros. That padding is the range of a view which no part covers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch

from spaces.adapters.shards import LocalShards
from spaces_client.plan import views
from spaces_client.plan.reshape import reshape
from spaces_client.plan.views import NO_AXIS, PARTS_KEPT, Span, View, ViewPart
from spaces_core.errors import LayoutError, SpacesError
from spaces_core.geometry.boxes import Box, Shape, holes_in, replaced
from spaces_core.host.tensors import torch_dtype


def _swap(view: View, one: int, other: int) -> View:
    axes = list(range(len(view.shape)))
    axes[one], axes[other] = axes[other], axes[one]
    return view.permute(axes)


def _index(view: View, dim: int, item: object) -> View:
    return view.subscript((*[slice(None)] * view.axis(dim), item))


def _squeeze(view: View, dim: int) -> View:
    return _index(view, dim, 0) if view.shape[dim] == 1 else view


def _pick(view: View, indices: Sequence[Any]) -> View:
    """Indexing with one list of positions, as in `tensor[:, [0, 3]]`."""
    ((dim, positions),) = ((at, one) for at, one in enumerate(indices) if one is not None)
    if positions.ndim != 1 or positions.dtype is not torch.int64:
        raise TypeError
    return views.stack([_index(view, dim, at) for at in positions.tolist()], dim)


def _cast(view: View, dtype: torch.dtype | None = None, **_: object) -> View:
    """A cast between wide floats is left to the load, which knows the dtype of its target."""
    kinds = {torch_dtype(view.dtype), dtype or torch_dtype(view.dtype)}
    if len(kinds) > 1 and not all(one.is_floating_point and one.itemsize > 1 for one in kinds):
        raise TypeError
    return view


# For each of torch's operations that only moves elements, the same operation on a view.
_OPERATIONS: dict[str, Callable[..., View | Sequence[View]]] = {
    **dict.fromkeys(("alias", "clone", "detach"), lambda view, **_: view),
    **dict.fromkeys(("view", "_unsafe_view"), reshape),
    **dict.fromkeys(("split", "split_with_sizes"), lambda view, n, dim=0: view.split(n, dim)),
    "cat": lambda parts, dim=0: views.cat(parts, dim),
    "stack": lambda parts, dim=0: views.stack(parts, dim),
    "unbind": lambda view, dim=0: [_index(view, dim, at) for at in range(view.shape[dim])],
    "unsqueeze": lambda view, dim: views.stack([view], dim),
    "squeeze": _squeeze,
    "select": _index,
    "slice": lambda view, dim=0, start=None, end=None: _index(view, dim, slice(start, end)),
    "index": _pick,
    "new_zeros": lambda view, shape, **_: View(tuple(shape), view.dtype, ()),
    "_to_copy": _cast,
    "permute": View.permute,
    "transpose": _swap,
    "t": lambda view: _swap(view, 0, -1),
}


def moved(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> View | Sequence[View]:
    """Apply one of torch's operations to views. It raises a KeyError for one that computes."""
    return _OPERATIONS[operation](*args, **kwargs)


class _Traced(torch.Tensor):
    """A tensor with no data. Its `elements` say where each of its elements comes from."""

    elements: View

    def __new__(cls, view: View) -> _Traced:
        made = torch.Tensor._make_wrapper_subclass(cls, view.shape, dtype=torch_dtype(view.dtype))
        made.elements = view
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        def view_of(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(view_of, value))
            return value.elements if isinstance(value, _Traced) else value

        try:
            name, given = func.overloadpacket.__name__, list(map(view_of, args))
            if cls is _Traced and name == "split" and given[1] == len(given[0].parts) == 1:
                return _Row.all_of(given[0], *given[2:])
            result = moved(name, given, kwargs or {})
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, SpacesError):
                raise
            raise LayoutError(f"it needs {func}, which does more than move elements") from None
        kind = _Traced if cls is _Row else cls
        return kind(result) if isinstance(result, View) else list(map(kind, result))


class _Row(_Traced):
    """One index along an axis of a view, which a conversion usually squeezes at once.

    A save does that to each expert, and torch's dispatch would double its cost.
    """

    axis: int
    squeezed: View

    @staticmethod
    def all_of(view: View, dim: int = 0) -> list[torch.Tensor]:
        """The rows of a view that has one part."""
        axis, (part,) = view.axis(dim), view.parts
        nameless = view._replace(parts=(part._replace(info=part.info._replace(name="")),))
        shape, dtype = replaced(view.shape, axis, 1), torch_dtype(view.dtype)
        rows: list[torch.Tensor] = []
        for one in _squeezed_rows(nameless, axis):
            parts = [ViewPart(part.info, spans, origin) for _, spans, origin in one.parts]
            row = torch.Tensor._make_wrapper_subclass(_Row, shape, dtype=dtype)
            row.axis, row.squeezed = axis, View(one.shape, one.dtype, tuple(parts))
            rows.append(row)
        return rows

    @cached_property
    def elements(self) -> View:  # type: ignore[override]
        return views.stack([self.squeezed], self.axis)

    def squeeze(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if args == (self.axis,) and not kwargs:
            return _Traced(self.squeezed)
        return super().squeeze(*args, **kwargs)


@lru_cache(16)
def _squeezed_rows(view: View, axis: int) -> list[View]:
    return [_index(view, axis, at) for at in range(view.shape[axis])]


class _Pairs(NamedTuple):
    """A view with one axis divided into pairs, or into groups of pairs such as attention heads."""

    view: View
    axis: int
    # The shape after the division, and its axis that counts a group's pairs.
    shape: Shape
    inner: int
    is_swapped: bool = False

    @staticmethod
    def find(view: View, shape: Shape) -> _Pairs | None:
        added = len(shape) - len(view.shape)
        for axis in range(len(view.shape) if added in (1, 2) and min(shape) > 0 else 0):
            others = shape[:axis], shape[axis + added + 1 :]
            if shape[axis + added] == 2 and others == (view.shape[:axis], view.shape[axis + 1 :]):
                return _Pairs(view, axis, shape, axis + added - 1)
        return None

    def arranged(self, divided: View) -> View:
        return _swap(divided, self.inner, self.inner + 1) if self.is_swapped else divided

    def parted(self) -> View:
        """The view with each group's even rows before its odd rows."""
        count, length = self.shape[self.inner], self.view.shape[self.axis]
        starts = (group + odd for group in range(0, length, 2 * count) for odd in (0, 1))
        return views.cat([self.view.take(self.axis, at, count, 2) for at in starts], self.axis)


class _Stepping(_Traced):
    """Also recognises how a conversion parts a tensor's even and odd rows.

    It divides an axis into pairs, transposes and joins. Followed one operation at a time, that
    gives a part for each row. Taken as a whole, it gives parts that have a step of 2.
    """

    pairs: _Pairs | None = None

    @cached_property
    def elements(self) -> View:  # type: ignore[override]
        assert self.pairs is not None
        return self.pairs.arranged(reshape(self.pairs.view, self.pairs.shape))

    @classmethod
    def _of_pairs(cls, pairs: _Pairs) -> _Stepping:
        made = cls(pairs.arranged(View(pairs.shape, pairs.view.dtype, ())))
        del made.elements
        made.pairs = pairs
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first = func.overloadpacket.__name__, args[0]
        shape = tuple(args[1]) if name in ("view", "_unsafe_view") and type(args[1]) is list else ()
        if isinstance(first, cls) and (pairs := first.pairs):
            if name == "transpose" and {*args[1:]} == {pairs.inner, pairs.inner + 1}:
                return cls._of_pairs(pairs._replace(is_swapped=not pairs.is_swapped))
            if pairs.is_swapped and shape == pairs.view.shape:
                return cls(pairs.parted())
        elif isinstance(first, cls) and (pairs := _Pairs.find(first.elements, shape)):
            return cls._of_pairs(pairs)
        return super().__torch_dispatch__(func, _, args, kwargs)


def trace(
    convert: Callable[[dict[str, Any]], Mapping[str, Any]],
    inputs: Mapping[str, View],
    *,
    may_step: bool = False,
) -> dict[str, View]:
    """Run `convert` on stand-ins for the inputs, and return its results as views.

    With `may_step`, a part may skip rows. A source can read that, but the functions below cannot.
    """
    kind = _Stepping if may_step else _Traced
    # In inference mode, torch would not break its operations down into these few.
    with torch.inference_mode(False):
        results = convert({key: kind(view) for key, view in inputs.items()})
    return {key: result.elements for key, result in results.items()}


@lru_cache(PARTS_KEPT)
def _source_box(spans: tuple[Span, ...]) -> Box:
    return Box(tuple(span.start for span in spans), tuple(span.length for span in spans))


def _placed(spans: tuple[Span, ...], origin: Shape, box: Box) -> Box:
    """Where a box of a part's tensor lands in the view."""
    offset, length = list(origin), [1] * len(origin)
    for span, start, count in zip(spans, *box):
        if span.axis != NO_AXIS:
            offset[span.axis] += start - span.start
            length[span.axis] = count
    return Box(tuple(offset), tuple(length))


def _filled(view: View) -> list[Box]:
    """The range of the view that each part fills."""
    return [_placed(spans, origin, _source_box(spans)) for _, spans, origin in view.parts]


def padding(view: View) -> list[Box]:
    """The ranges of a view that are zeros, and come from no tensor."""
    if sum([_source_box(part.spans).volume for part in view.parts]) == view.numel:
        return []
    return holes_in(view.shape, [_filled(view)])


def without_padding(view: View) -> View:
    """The view up to the end of its last part. A source can only give what it holds."""
    if not padding(view):
        return view
    boxes = _filled(view)
    ends = zip(*(map(sum, zip(*box)) for box in boxes))
    cropped = view.crop(Box.whole(tuple(map(max, ends))))
    if not boxes or padding(cropped):
        raise LayoutError("transformers puts zeros inside a tensor here. Use save_pretrained.")
    return cropped


class _Window(NamedTuple):
    """A box, and where its elements lie in a local tensor. The numbers count elements."""

    box: Box
    strides: Shape
    offset: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        box, strides, offset = self
        if not offset and box.length == tensor.shape and strides == tensor.stride():
            return tensor
        return tensor.detach().as_strided(box.length, strides, tensor.storage_offset() + offset)


@lru_cache(PARTS_KEPT)
def _in_view(spans: tuple[Span, ...], origin: Shape, strides: Shape) -> _Window:
    """The box that a part takes of its source, within a tensor of the view's shape."""
    steps = tuple(1 if span.axis == NO_AXIS else strides[span.axis] for span in spans)
    return _Window(_source_box(spans), steps, sum(map(mul, origin, strides)))


@lru_cache(PARTS_KEPT)
def _in_source(spans: tuple[Span, ...], origin: Shape, held: Box, strides: Shape) -> _Window | None:
    """The box of the view that a held box of a part's source fills, within the held tensor."""
    common = held.intersect(_source_box(spans))
    if common is None:
        return None
    by_axis = {span.axis: stride for span, stride in zip(spans, strides)}
    steps = tuple(by_axis.get(axis, 1) for axis in range(len(origin)))
    offset = sum(map(mul, common.offset, strides)) - sum(map(mul, held.offset, strides))
    return _Window(_placed(spans, origin, common), steps, offset)


def windows(view: View, tensor: torch.Tensor) -> Iterator[tuple[str, Box, torch.Tensor]]:
    """Divide a tensor of a view's shape by the view's sources.

    Yields each source's name, the box that the view takes of it, and the part of `tensor` for that
    box, in the source's order of dimensions.
    """
    strides = tensor.stride()
    for info, spans, origin in view.parts:
        window = _in_view(spans, origin, strides)
        yield info.name, window.box, window.of(tensor)


def held_of(wanted: Mapping[str, View], held: Mapping[str, LocalShards]) -> dict[str, LocalShards]:
    """What a process holds of each view, given what it holds of the tensors behind the views."""
    # One tensor may be behind hundreds of views, so torch is asked about each only once.
    pieces = {
        name: [(box, one.detach(), one.stride(), one.storage_offset()) for box, one in local.boxes]
        for name, local in held.items()
    }
    found = {}
    for key, view in wanted.items():
        dtype, boxes, count = torch_dtype(view.dtype), [], 0
        for info, spans, origin in view.parts:
            for box, tensor, strides, start in pieces[info.name]:
                window = _in_source(spans, origin, box, strides)
                if window is not None:
                    box, steps, offset = window
                    boxes.append((box, tensor.as_strided(box.length, steps, start + offset)))
                    count += prod(box.length)
        if count < prod(view.shape):
            boxes += [(b, torch.zeros(b.length, dtype=dtype, device="cpu")) for b in padding(view)]
        found[key] = LocalShards(view.shape, dtype, boxes)
    return found

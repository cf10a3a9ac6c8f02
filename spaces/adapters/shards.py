"""What one process holds of a global tensor, and the two ways to describe a shard by hand."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from spaces_core.errors import LayoutError, LimitError
from spaces_core.geometry.boxes import Box, Shape, linear_boxes, row_major
from spaces_core.host.tensors import check_dense
from spaces_core.limits import MAX_DIMS

_MAX_ELEMENTS = 1 << 62


def loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`, or an empty tuple if its module has not been imported.

    Such modules are slow to import, and nothing can be an instance before they have been.
    """
    return getattr(sys.modules.get(module), name, ())


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, loaded_class(module, name))


class LocalShards(NamedTuple):
    """Disjoint boxes of a global tensor, each with the tensor of that shape that holds it."""

    shape: Shape
    dtype: torch.dtype
    boxes: list[tuple[Box, torch.Tensor]]


class SavedShape(NamedTuple):
    """The global shape and the dtype of a saved tensor."""

    shape: Shape
    dtype: torch.dtype


def as_shape(value: Any, what: str, label: str) -> Shape:
    """Check a size or an offset that the user gave. A single number means one dimension."""
    try:
        is_list = type(value) is tuple or (
            isinstance(value, Iterable) and getattr(value, "ndim", None) != 0
        )
        shape = tuple(map(operator.index, value if is_list else [value]))
    except TypeError:
        raise LayoutError(f"The {what} of {label} must be whole numbers, not {value!r}.") from None
    shared = _within_limits(shape)
    if shared is not None:
        return shared
    if min(shape) < 0:
        raise LayoutError(f"The {what} of {label} is {list(shape)}, and cannot be negative.")
    raise LimitError(
        f"The {what} of {label} is past the limits of {MAX_DIMS} dimensions and 2**62 elements."
    )


# A model repeats a few shapes and boxes, so each is checked once, and its tensors share it.
@lru_cache(1024)
def _within_limits(shape: Shape) -> Shape | None:
    small = len(shape) <= MAX_DIMS and prod(filter(None, shape)) < _MAX_ELEMENTS
    return shape if small and min(shape, default=0) >= 0 else None


@lru_cache(1024)
def _lies_inside(box: Box, shape: Shape) -> bool:
    return box.intersect(Box.whole(shape)) == box


shared_box = lru_cache(1024)(Box)


class BoxShard(NamedTuple):
    """A local tensor that holds one box of a global tensor of `shape`."""

    shape: Shape
    box: Box
    tensor: torch.Tensor

    def localize(self, label: str) -> LocalShards:
        shape, box, tensor = self
        check_dense(tensor, label)
        if not len(shape) == len(box.offset) == len(box.length):
            raise LayoutError(
                f"{label} has the global size {list(shape)}, offset {list(box.offset)} and length "
                f"{list(box.length)}. Give each of them one number for every dimension."
            )
        if 0 in box.length and not tensor.numel():
            return LocalShards(shape, tensor.dtype, [])
        if tensor.shape != box.length:
            raise LayoutError(
                f"{label} is given the length {list(box.length)}, but its local tensor has shape "
                f"{list(tensor.shape)}. Pass the local shape, and slice off any padding."
            )
        if not _lies_inside(box, shape):
            raise LayoutError(
                f"The piece {box} of {label} lies outside its global size {list(shape)}. Check "
                "the offset, and slice off any padding."
            )
        return LocalShards(shape, tensor.dtype, [(box, tensor)])


class FlatBox(NamedTuple):
    """A box whose elements lie in a flat tensor from `start` on, with these strides."""

    box: Box
    start: int
    strides: Shape


def boxes_in(
    tensor: torch.Tensor, boxes: Sequence[FlatBox], label: str, at: int = 0
) -> list[tuple[Box, torch.Tensor]]:
    """A view for each box, of the flattened tensor from its element `at` on."""
    if not boxes:
        return []
    flat, step = tensor.detach(), 1
    if not flat.is_contiguous():
        try:
            (step,) = flat.view(-1).stride()
        except RuntimeError:
            raise LayoutError(
                f"The local tensor of {label} cannot be flattened without a copy. Pass a "
                "one-dimensional or a contiguous one."
            ) from None
    origin, room, views = flat.storage_offset() + at * step, flat.numel() - at, []
    for box, start, strides in boxes:
        if start + box.volume > room:
            raise LayoutError(
                f"The local tensor of {label} has {flat.numel()} elements, which are too few for "
                f"its piece {box}. Check that its memory has not been freed or offloaded."
            )
        if step != 1:
            strides = tuple(stride * step for stride in strides)
        views.append((box, flat.as_strided(box.length, strides, origin + start * step)))
    return views


@lru_cache(4096)
def _flat_boxes(shape: Shape, start: int, length: int, order: Shape | None) -> Sequence[FlatBox]:
    """The boxes of a `FlatShard` with these fields."""
    order = tuple(range(len(shape))) if order is None else order
    back = [order.index(dim) for dim in range(len(shape))]
    boxes, at = [], 0
    for box in linear_boxes(tuple(shape[dim] for dim in order), start, start + length):
        offset, sizes, strides = (
            tuple(numbers[dim] for dim in back) for numbers in (*box, row_major(box.length))
        )
        boxes.append(FlatBox(Box(offset, sizes), at, strides))
        at += box.volume
    return boxes


class FlatShard(NamedTuple):
    """A local tensor that holds a range of the flattened elements of a global tensor of `shape`."""

    shape: Shape
    start: int
    length: int
    tensor: torch.Tensor
    # Where the range begins in `tensor`, if that is a flat buffer that holds more.
    at: int | None = None
    # The dimensions, outermost first, if the flattening was not row-major.
    order: Shape | None = None

    def localize(self, label: str) -> LocalShards:
        shape, start, length, tensor, at, order = self
        check_dense(tensor, label)
        if at is None and tensor.numel() != length:
            raise LayoutError(
                f"{label} is given the length {length}, but its local tensor has {tensor.numel()} "
                "elements. Pass that number, and slice off any padding."
            )
        if length and start + length > prod(shape):
            raise LayoutError(
                f"The range {start}:{start + length} of {label} lies outside its {prod(shape)} "
                f"elements (global size {list(shape)}). Check the offset, and slice off any "
                "padding."
            )
        boxes = boxes_in(tensor, _flat_boxes(shape, start, length, order), label, at or 0)
        return LocalShards(shape, tensor.dtype, boxes)

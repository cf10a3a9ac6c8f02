"""The destinations of a read: their checks and their layouts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from spaces_client.plan.copies import Copies, CopyPattern, TargetLayout
from spaces_client.plan.views import View
from spaces_core.dtypes import narrows
from spaces_core.errors import DtypeError, LayoutError
from spaces_core.geometry.arrays import Ints, ints
from spaces_core.host.tensors import extent_of, torch_dtype
from spaces_core.manifest import ADDRESS, TensorInfo


def check_match(
    shape: Sequence[int],
    dtype: torch.dtype,
    view: View | TensorInfo,
    label: str,
    cast_advice: str | None,
) -> None:
    """Refuse a wrong shape. With advice on how to ask for a cast, refuse a wrong dtype too."""
    if shape != view.shape:
        raise LayoutError(
            f"{label} has shape {list(shape)}, but its source has {list(view.shape)}. Slice the "
            "source, or pass a tensor of its shape."
        )
    if cast_advice is not None and dtype != torch_dtype(view.dtype):
        raise DtypeError(f"{label} is {dtype}, but its source is {view.dtype}. {cast_advice}")


def check_writable(tensor: torch.Tensor, label: str) -> None:
    """Refuse a tensor in which several elements may share memory."""
    if tensor.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            raise LayoutError(
                f"Several elements of {label} may share memory, as in an expanded tensor. Pass a "
                "contiguous one."
            )
        reach += (size - 1) * stride


def layout_of(tensor: torch.Tensor, view: View) -> TargetLayout:
    plain = not (tensor.is_conj() or tensor.is_neg())
    layout = TargetLayout(tensor.stride(), tensor.dtype.itemsize, plain, tensor.get_device())
    if tensor.dtype is torch_dtype(view.dtype):
        return layout
    return cast(layout, view.dtype, tensor.dtype)


def cast(layout: TargetLayout, source: str, target: torch.dtype) -> TargetLayout:
    """The layout for a source of another dtype than the destination's own."""
    dtype = str(target).removeprefix("torch.")
    narrowed = dtype if layout.exact and narrows(source, dtype) else ""
    return layout._replace(exact=False, narrowed=narrowed)


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """Tell autograd of writes that it did not see, so that it refuses a stale backward pass."""
    torch.autograd.graph.increment_version(tensors)


def _measure(copy: CopyPattern) -> tuple[int, int, int, bool]:
    """A copy's source offset and extent, its target offset, and whether both ends lie alike."""
    source, target = copy.source, copy.target
    alike = all(n == 1 or a == b for n, a, b in zip(source.shape, source.strides, target.strides))
    return source.offset, source.extent, target.offset, copy.exact and alike


def check_no_overlap(
    own: Copies, records: Ints, tensors: Sequence[torch.Tensor], addresses: Ints
) -> None:
    """Refuse destinations that overlap this process's own sources, unless nothing would move."""
    offsets, extents, target_offsets, alike = own.each(_measure).T
    starts = records[ADDRESS, own.pieces] + offsets
    (moving,) = ((alike == 0) | (starts != addresses[own.dest_indices] + target_offsets)).nonzero()
    moving = moving[starts[moving].argsort()]
    starts, ends = starts[moving], starts[moving] + extents[moving]
    lengths = ints(list(map(extent_of, tensors)))
    # For each destination, the sources that start before its end, and how far those reach.
    before = starts.searchsorted(addresses + lengths)
    reach = np.maximum.accumulate(np.concatenate([[np.iinfo(np.int64).min], ends]))[before]
    for dest_index in ((reach > addresses) & (lengths > 0)).nonzero()[0]:
        name = own.name(moving[ends[: before[dest_index]].argmax()])
        raise LayoutError(
            f"A destination shares memory with {name!r}, which this read takes from this process, "
            "so it would overwrite its own source. Read into a new tensor."
        )

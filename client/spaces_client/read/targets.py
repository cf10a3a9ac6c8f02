"""The destinations of a read: their checks and their layouts."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_core.dtypes import narrows
from spaces_core.errors import DtypeError, LayoutError
from spaces_core.host.tensors import torch_dtype
from spaces_core.manifest import TensorInfo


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

"""The destinations of a read: their checks, their allocation and casts into them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

import torch

from spaces_client.moves import TargetLayout
from spaces_client.views import View
from spaces_protos import native
from spaces_protos.boxes import Shape
from spaces_protos.dtypes import VALUE
from spaces_protos.errors import DtypeError, LayoutError


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype = torch.uint8 if name == VALUE else getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise DtypeError(f"torch {torch.__version__} has no dtype {name!r}. Upgrade it.")
    return dtype


def allocate(
    shape: Shape, dtype: torch.dtype, device: torch.device | str | int = "cpu"
) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        native.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def check_match(
    shape: Sequence[int], dtype: torch.dtype, view: View, label: str, cast_advice: str | None
) -> None:
    """Refuse another shape, and another dtype too if there is advice on how to ask for a cast."""
    if shape != view.shape:
        raise LayoutError(
            f"{label} has shape {list(shape)}, but its source has {list(view.shape)}. Slice the "
            "source, or pass a tensor of its shape."
        )
    if cast_advice is not None and dtype != torch_dtype(view.dtype):
        raise DtypeError(f"{label} is {dtype}, but its source is {view.dtype}. {cast_advice}")


def check_writable(tensor: torch.Tensor, label: str) -> None:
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
    dtype = tensor.dtype
    raw = dtype is torch_dtype(view.dtype) and tensor.is_cpu
    return TargetLayout(
        tensor.stride(), dtype.itemsize, raw and not (tensor.is_conj() or tensor.is_neg())
    )


def convert(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`copy_`, whose own cast between float16 and float32 overlooks that a view is negative."""
    if target.dtype is not source.dtype and (target.is_neg() or source.is_neg()):
        source = source.resolve_neg().to(target.dtype)
    return target.copy_(source)


def devices_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """Other than the CPU."""
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def await_kernels(devices: Iterable[torch.device]) -> None:
    """Wait for the kernels on every stream, since reads use streams of their own."""
    for device in devices:
        torch.accelerator.synchronize(device)


def mark_written(tensors: Sequence[torch.Tensor]) -> None:
    """Tell autograd of writes that it did not see, so that it refuses a stale backward pass."""
    torch.autograd.graph.increment_version(tensors)

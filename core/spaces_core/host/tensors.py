"""Checks, allocation and exact copies of plain strided tensors."""

from __future__ import annotations

from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from spaces_core.dtypes import CARRIERS, ITEMSIZE, VALUE, dtype_name
from spaces_core.errors import DtypeError, LayoutError, LimitError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import Strided
from spaces_core.host import libc
from spaces_core.limits import MAX_DIMS

_NO_STORAGE = (RuntimeError, ValueError)


def check_dense(tensor: Any, label: str) -> None:
    """Raise unless `tensor` has its elements in plain strided memory.

    `label` names it in errors.
    """
    if not hasattr(tensor, "untyped_storage"):
        raise DtypeError(f"{label} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_meta:
        raise LayoutError(f"{label} is a meta tensor, which has no memory. Materialise it first.")
    if tensor.is_nested:
        raise LayoutError(f"{label} is a nested tensor. Use each of its unbind() parts instead.")
    if tensor.is_quantized:
        raise DtypeError(f"{label} is quantized. Use its int_repr() and its scales instead.")
    if tensor.layout is not torch.strided:
        raise LayoutError(f"{label} has layout {tensor.layout}. Use its to_dense() instead.")
    if dtype_name(tensor.dtype) not in ITEMSIZE:
        raise DtypeError(f"{label} has dtype {tensor.dtype}. View it as an integer type instead.")
    if not has_memory(tensor):
        try:
            tensor.shape, tensor.untyped_storage().data_ptr()
        except _NO_STORAGE:
            raise LayoutError(
                f"{label} is a {type(tensor).__name__} with no memory of its own. Use the plain "
                "tensors inside it, or run a lazy module once first."
            ) from None
        raise LayoutError(
            f"{label} has no memory behind its elements: its storage was freed or shrunk, as FSDP "
            "does with unsharded parameters. Use the module, or its state_dict()."
        )
    if tensor.ndim > MAX_DIMS:
        raise LimitError(f"{label} has {tensor.ndim} dimensions, and the limit is {MAX_DIMS}.")


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether a strided tensor has a storage that reaches to its last element."""
    try:
        storage, extent = tensor.untyped_storage(), extent_of(tensor)
        end = tensor.storage_offset() * tensor.itemsize + extent
        return bool(storage.data_ptr() and end <= storage.nbytes()) or not extent
    except _NO_STORAGE:
        return False


def extent_of(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to just past its last, or 0 if it has none."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return Strided(0, tensor.shape, tensor.stride(), 1).extent * tensor.itemsize


def is_plain_bytes(tensor: torch.Tensor) -> bool:
    """Whether the host memory at the tensor's address holds its values in row-major order."""
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


@cache
def torch_dtype(name: str) -> torch.dtype:
    dtype = torch.uint8 if name == VALUE else getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise DtypeError(f"torch {torch.__version__} has no dtype {name!r}. Upgrade it.")
    return dtype


def allocate(
    shape: Shape, dtype: torch.dtype, device: torch.device | str | int = "cpu"
) -> torch.Tensor:
    """`torch.empty`, on huge pages if the tensor is large and on the host."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        libc.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def convert(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, but also right for a negative view.

    torch's own cast between float16 and float32 overlooks a view's negative bit.
    """
    if target.dtype is not source.dtype and (target.is_neg() or source.is_neg()):
        source = source.resolve_neg().to(target.dtype)
    return target.copy_(source)


def strided_view(
    storage: torch.UntypedStorage, layout: Strided, dtype: torch.dtype
) -> torch.Tensor:
    """A tensor on `storage`, whose `layout` is given in bytes."""
    size, view = layout.itemsize, torch.empty(0, dtype=dtype, device=storage.device)
    strides = [stride // size for stride in layout.strides]
    return view.set_(storage, layout.offset // size, layout.shape, strides)


def part_of(tensor: torch.Tensor, holds: Box, wanted: Box) -> torch.Tensor:
    """A view of the box `wanted` of a global tensor, given the local tensor of its box `holds`."""
    if wanted == holds:
        return tensor
    starts = (at - corner for at, corner in zip(wanted.offset, holds.offset))
    return tensor.detach()[tuple(slice(at, at + n) for at, n in zip(starts, wanted.length))]


def as_bits(one: torch.Tensor, other: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """View two tensors of one dtype as integers, for which torch has every kernel.

    Conjugate and negative views cannot be viewed like that, and keep their dtype.
    """
    if one.is_conj() or one.is_neg() or other.is_conj() or other.is_neg():
        return one.detach(), other.detach()
    carrier = torch_dtype(CARRIERS[one.itemsize])
    return one.detach().view(carrier), other.detach().view(carrier)


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_` for any dtype, on any thread, and unseen by autograd."""
    # An interrupt could leave the thread in inference mode, so enter that mode only if needed.
    with torch.inference_mode() if target.is_inference() else nullcontext():
        target, source = as_bits(target, source)
        target.copy_(source)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(*as_bits(one, other))

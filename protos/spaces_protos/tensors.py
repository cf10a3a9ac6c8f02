"""The test that a tensor is plain strided memory. Sources and destinations both must pass it."""

from typing import Any

from spaces_protos.dtypes import ITEMSIZE, dtype_name
from spaces_protos.errors import DtypeError, LayoutError, LimitError
from spaces_protos.limits import MAX_DIMS


def check_dense(tensor: Any, label: str) -> None:
    """`tensor` is a torch.Tensor; this layer cannot import the class."""
    if not hasattr(tensor, "untyped_storage"):
        raise DtypeError(f"{label} must be a torch.Tensor, not {type(tensor).__name__}.")
    if tensor.is_meta:
        raise LayoutError(f"{label} is a meta tensor, which has no memory. Materialise it first.")
    if tensor.is_nested:
        raise LayoutError(f"{label} is a nested tensor. Use each of its unbind() parts instead.")
    if tensor.is_quantized:
        raise DtypeError(f"{label} is quantized. Use its int_repr() and its scales instead.")
    if str(tensor.layout) != "torch.strided":
        raise LayoutError(f"{label} has layout {tensor.layout}. Use its to_dense() instead.")
    if dtype_name(tensor.dtype) not in ITEMSIZE:
        raise DtypeError(f"{label} has dtype {tensor.dtype}. View it as an integer type instead.")
    try:
        shape, storage = tensor.shape, tensor.untyped_storage()
        address = storage.data_ptr()
    except (RuntimeError, ValueError, NotImplementedError):
        raise LayoutError(
            f"{label} is a {type(tensor).__name__} with no memory of its own. Use the plain "
            "tensors inside it, or run a lazy module once first."
        ) from None
    if len(shape) > MAX_DIMS:
        raise LimitError(f"{label} has {len(shape)} dimensions, and the limit is {MAX_DIMS}.")
    if count := tensor.numel():
        if not tensor.is_contiguous():
            count = 1 + sum((n - 1) * stride for n, stride in zip(shape, tensor.stride()))
        if not address or (tensor.storage_offset() + count) * tensor.itemsize > storage.nbytes():
            raise LayoutError(
                f"{label} has no memory behind its elements: its storage was freed or shrunk, as "
                "FSDP does with unsharded parameters. Use the module, or its state_dict()."
            )

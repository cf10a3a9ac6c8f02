"""Recognises a quantized tensor and its scales by their names, in any scheme. It needs no torch.

A quantized weight is stored as codes, which mean nothing without the scales beside them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from spaces_core.dtypes import ITEMSIZE

SMALL_FLOATS = frozenset(name for name in ITEMSIZE if name.startswith(("float8", "float4")))
CODE_DTYPES = SMALL_FLOATS | {"int8", "uint8", "int16", "int32", "uint32"}

# A scale's name may be its tensor's name with one of these endings.
_ENDINGS = (
    *("_scale_inv", "_scale", "_scales", "_scale_2", "_global_scale"),
    *(".scale", "._scale", ".absmax", ".nested_absmax"),
)
# Or the scale has one of these names, in the module of a tensor that has one of the names below.
_SIBLINGS = ("scale", "scales", "_scale", "scale_inv", "scale_weight", "qscale_weight", "SCB")
_WEIGHTS = ("weight", "qweight", "qdata", "_data", "codes", "blocks", "W_q")
_FOR_ACTIVATIONS = ("activation_scale", "input_scale", "qscale_act")


def is_coded(shape: Sequence[int], dtype: str) -> bool:
    """Whether a tensor has the form of a quantized weight."""
    return len(shape) >= 2 and dtype in CODE_DTYPES


def is_quantized(settings: Any, tensors: Iterable[Any]) -> bool:
    """Whether a `quantization_config` is true of tensors, which have a shape and a dtype's name.

    A model keeps that setting after a load that has dequantized its weights.
    """
    if not settings:
        return False
    fields = settings if isinstance(settings, dict) else getattr(settings, "__dict__", {})
    # These methods have codes of one byte, so wider integers are some table of the model's own.
    has_bytes = fields.get("quant_method") in ("fp8", "mxfp8", "mxfp4")
    dtypes = {one.dtype for one in tensors if is_coded(one.shape, one.dtype)}
    return any(ITEMSIZE[dtype] == 1 or not has_bytes for dtype in dtypes)


def mentions_scales(text: str) -> bool:
    """False if the text has no name of a scale in it. It is quick for the names of any model."""
    return "scale" in text or "absmax" in text or "SCB" in text


def scale_names(name: str, dtype: str) -> list[str]:
    """The names that the scales of a tensor would have, if it were quantized."""
    if dtype not in CODE_DTYPES:
        return []
    module, dot, own = name.rpartition(".")
    stem = name.removesuffix("_blocks").removesuffix("_packed")
    names = [stem + ending for ending in _ENDINGS]
    if own in _WEIGHTS or dtype in SMALL_FLOATS:
        names += (module + dot + sibling for sibling in _SIBLINGS if sibling != own)
    return names


def activation_scale_names(name: str) -> list[str]:
    """The names of the scales by which a quantized weight's layer would quantize its inputs."""
    stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return [stem + ending for ending in _FOR_ACTIVATIONS]

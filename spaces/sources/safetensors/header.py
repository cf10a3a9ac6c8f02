"""The start of a safetensors file: a length, and JSON that says where each tensor lies.

The safetensors library needs a whole local file, so the header is read and written here.
"""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Shape

SAFETENSORS_INDEX = "model.safetensors.index.json"
# An object cannot be renamed, so it keeps its save's id, and counts only if the index lists it.
BUCKET_SHARD = re.compile(r"model-\d+-\d+\.[0-9a-f]{16}\.safetensors")

LENGTH_BYTES = 8
METADATA = "__metadata__"
DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}

_NAMES = {code: name for name, code in DTYPES.items()}
# For this dtype the header counts single numbers, while torch counts pairs of them.
_PACKED = "F4"


class Placed(NamedTuple):
    # The offsets of the bytes, counted from the end of the header.
    start: int
    stop: int
    shape: Shape
    dtype: str


def encode(tensors: Mapping[str, tuple[Shape, str]]) -> bytes:
    entries: dict[str, Any] = {METADATA: {"format": "pt"}}
    stop = 0
    for key, (shape, dtype) in tensors.items():
        start, stop = stop, stop + prod(shape) * ITEMSIZE[dtype]
        if DTYPES[dtype] == _PACKED:
            shape = *shape[:-1], 2 * prod(shape[-1:])
        entries[key] = {"dtype": DTYPES[dtype], "shape": shape, "data_offsets": (start, stop)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def decode(text: bytes, nbytes: int) -> dict[str, Placed]:
    """Raises `ValueError` unless the tensors exactly fill the `nbytes` after the header."""
    try:
        found = {k: _placed(**entry) for k, entry in json.loads(text).items() if k != METADATA}
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"its header is not understood: {error!r}") from None
    end = 0
    for start, stop, shape, dtype in sorted(found.values()):
        if start != end or stop - start != prod(shape) * ITEMSIZE[dtype]:
            raise ValueError("its header has a gap or an overlap")
        end = stop
    if end != nbytes:
        raise ValueError(f"its header describes {end} bytes, and {nbytes} follow")
    return found


def _placed(dtype: str, shape: list[int], data_offsets: list[int], **_: object) -> Placed:
    start, stop = data_offsets
    if any(type(number) is not int or number < 0 for number in (*shape, start, stop)):
        raise TypeError("a size is not a whole number")
    if dtype == _PACKED:
        shape[-1] //= 2
    return Placed(start, stop, tuple(shape), _NAMES[dtype])

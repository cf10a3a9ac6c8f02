"""The start of a safetensors file: a length, and JSON that says where each tensor lies.

The safetensors library needs a whole local file, so the header is read and written here.
"""

from __future__ import annotations

import re
import reprlib
import struct
from collections.abc import Mapping
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quoted
from math import prod
from typing import Any, NamedTuple

from spaces_core.documents import parse_json
from spaces_core.dtypes import ITEMSIZE
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Shape
from spaces_core.limits import check_name, check_shape

SAFETENSORS_INDEX = "model.safetensors.index.json"
# An object cannot be renamed, so it keeps its save's id, and counts only if the index lists it.
BUCKET_SHARD = re.compile(r"model-\d+-\d+\.[0-9a-f]{16}\.safetensors")

LENGTH_BYTES = 8
# The safetensors library has the same limit.
MAX_HEADER_BYTES = 100_000_000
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
    entries, stop = [f'"{METADATA}":{{"format":"pt"}}'], 0
    for key, kind in tensors.items():
        fields, nbytes = _described(*kind)
        start, stop = stop, stop + nbytes
        entries.append(f'{quoted(key)}:{{{fields},"data_offsets":[{start},{stop}]}}')
    text = f"{{{','.join(entries)}}}".encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


@lru_cache(1024)
def _described(shape: Shape, dtype: str) -> tuple[str, int]:
    """The JSON of the fields that tensors of one kind share, and the bytes of each tensor."""
    nbytes = prod(shape) * ITEMSIZE[dtype]
    if DTYPES[dtype] == _PACKED:
        shape = *shape[:-1], 2 * prod(shape[-1:])
    return f'"dtype":"{DTYPES[dtype]}","shape":[{",".join(map(str, shape))}]', nbytes


def decode(text: bytes, nbytes: int, what: str) -> dict[str, Placed]:
    """Raises `ValueError` unless the tensors exactly fill the `nbytes` after the header.

    Past a limit, that error is a `LimitError` which names `what`.
    """
    entries = parse_json(text, f"The header of {what}", LayoutError, most=MAX_HEADER_BYTES)
    if not isinstance(entries, dict):
        raise ValueError("its header is not a JSON object")
    entries.pop(METADATA, None)
    shapes: dict[Shape, Shape] = {}
    found = {name: _placed(name, entry, what, shapes) for name, entry in entries.items()}
    end = 0
    for start, stop, shape, dtype in sorted(found.values()):
        if start != end or stop - start != prod(shape) * ITEMSIZE[dtype]:
            raise ValueError("its header has a gap or an overlap")
        end = stop
    if end != nbytes:
        raise ValueError(f"its header describes {end} bytes, and {nbytes} follow")
    return found


def _placed(name: str, entry: Any, what: str, shapes: dict[Shape, Shape]) -> Placed:
    """`shapes` has those that were checked before, which the tensors then share."""
    check_name(name)
    try:
        dtype, sizes, (start, stop) = _NAMES[entry["dtype"]], entry["shape"], entry["data_offsets"]
        is_sound = type(sizes) is list and {*map(type, (*sizes, start, stop))} == {int}
        shape = shapes.get(tuple(sizes), ()) if is_sound else ()
        if not shape:
            shape = check_shape(sizes, f"{name!r} in {what}")
            shapes[shape] = shape
    except (LookupError, TypeError):
        is_sound = False
    if not is_sound:
        raise ValueError(
            f"its header's entry for {name!r} is not understood: {reprlib.repr(entry)}"
        )
    if DTYPES[dtype] == _PACKED:
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name!r} has rows that end inside a byte, which torch cannot hold")
        shape = *shape[:-1], shape[-1] // 2
    return Placed(start, stop, shape, dtype)

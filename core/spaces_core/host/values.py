"""Plain values, such as steps and hyperparameters, as the bytes of a piece.

The bytes are the value's msgpack form, followed by msgpack's nil up to a power of two. The length
is the piece's shape, so the padding keeps a value that changes from changing the layout.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import msgpack
import numpy as np
import torch

from spaces_core.documents import check_nesting, parse_msgpack, too_deep
from spaces_core.dtypes import dtype_name
from spaces_core.errors import DtypeError
from spaces_core.host.tensors import torch_dtype
from spaces_core.limits import MAX_DEPTH, MAX_MESSAGE_BYTES, check_amount

_MIN_BYTES = 32
_NIL = b"\xc0"
# The codes of msgpack extension types, for values that it would refuse or turn into lists.
_TUPLE, _SET, _FROZENSET, _BIG_INT, _COMPLEX, _DTYPE = range(1, 7)
_COLLECTIONS = {_TUPLE: tuple, _SET: set, _FROZENSET: frozenset}


def encode(value: object, name: str) -> bytes:
    check_nesting(value, f"The value {name!r}")
    try:
        data = _dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise DtypeError(
            f"{name!r} is neither a tensor nor a plain value: {error}. Use numbers, strings, "
            "bytes and containers of them, and for a module or an optimizer its own method."
        ) from None
    check_amount(len(data), MAX_MESSAGE_BYTES, f"The value {name!r}", "bytes")
    return data.ljust(max(_MIN_BYTES, 1 << (len(data) - 1).bit_length()), _NIL)


def unpack(data: bytes | torch.Tensor, name: str) -> Any:
    what = f"The value {name!r}"
    check_amount(len(data), MAX_MESSAGE_BYTES, what, "bytes")
    value = _loads(what, 0, data if isinstance(data, bytes) else data.numpy().tobytes())
    check_nesting(value, what)
    return value


def _dumps(value: object) -> bytes:
    data: bytes = msgpack.packb(value, default=_lower, strict_types=True)
    return data


def _lower(value: Any) -> Any:
    """Turn a value that msgpack does not know into one that it does."""
    for code, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            # The order of a set differs between processes, and replicas must have equal bytes.
            items = list(value) if kind is tuple else sorted(value, key=_dumps)
            return msgpack.ExtType(code, _dumps(items))
    if isinstance(value, np.generic):
        value = value.item()
        if not isinstance(value, complex):
            return value
    if isinstance(value, complex):
        return msgpack.ExtType(_COMPLEX, _dumps([value.real, value.imag]))
    if isinstance(value, torch.dtype):
        return msgpack.ExtType(_DTYPE, _dumps(dtype_name(value)))
    if type(value) is int:
        return msgpack.ExtType(_BIG_INT, _dumps(hex(value)))
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _loads(what: str, depth: int, data: bytes) -> Any:
    lift = partial(_lift, what, depth)
    return parse_msgpack(
        data, what, padded=True, use_list=True, ext_hook=lift, strict_map_key=False
    )


def _lift(what: str, depth: int, code: int, data: bytes) -> Any:
    """Rebuild a value from the extension type that `_lower` made of it."""
    if depth > MAX_DEPTH:
        raise too_deep(what)
    inner = _loads(what, depth + 1, data)
    if code in _COLLECTIONS and type(inner) is list:
        return _COLLECTIONS[code](inner)
    if code == _BIG_INT:
        return int(inner, 16)
    if code == _COMPLEX:
        return complex(*inner)
    if code == _DTYPE:
        return torch_dtype(inner)
    raise ValueError(f"it has a bad extension of type {code}")

"""Plain values, such as steps and hyperparameters, as the bytes of a piece.

The bytes are the value's msgpack form, followed by msgpack's nil up to a power of two. The length
is the piece's shape, so the padding keeps a value that changes from changing the layout.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
import torch

from spaces_core.dtypes import dtype_name
from spaces_core.errors import DtypeError, ProtocolError
from spaces_core.host.tensors import torch_dtype

_MIN_BYTES = 32
_NIL = b"\xc0"
# The codes of msgpack extension types, for values that it would refuse or turn into lists.
_TUPLE, _SET, _FROZENSET, _BIG_INT, _COMPLEX, _DTYPE = range(1, 7)
_COLLECTIONS = {_TUPLE: tuple, _SET: set, _FROZENSET: frozenset}


def encode(value: object, name: str) -> bytes:
    try:
        data = _dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise DtypeError(
            f"{name!r} is neither a tensor nor a plain value: {error}. Use numbers, strings, "
            "bytes and containers of them, and for a module or an optimizer its own method."
        ) from None
    return data.ljust(max(_MIN_BYTES, 1 << (len(data) - 1).bit_length()), _NIL)


def unpack(data: bytes | torch.Tensor, name: str) -> Any:
    try:
        return _loads(data if isinstance(data, bytes) else data.numpy().tobytes())
    except (TypeError, ValueError, RecursionError, msgpack.UnpackException) as error:
        raise ProtocolError(
            f"The value {name!r} cannot be decoded: {error!r}. Install the same release of "
            "tensor-spaces on both sides."
        ) from None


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


def _loads(data: bytes) -> Any:
    unpacker = msgpack.Unpacker(ext_hook=_lift, strict_map_key=False, max_buffer_size=len(data))
    unpacker.feed(data)
    return unpacker.unpack()


def _lift(code: int, data: bytes) -> Any:
    """Rebuild a value from the extension type that `_lower` made of it."""
    inner = _loads(data)
    if code in _COLLECTIONS:
        return _COLLECTIONS[code](inner)
    if code == _BIG_INT:
        return int(inner, 16)
    if code == _COMPLEX:
        return complex(*inner)
    if code == _DTYPE:
        return torch_dtype(inner)
    raise ValueError(f"unknown extension type {code}")

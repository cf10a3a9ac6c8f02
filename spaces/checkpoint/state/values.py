"""Plain values: their stored form, and the test that two ranks have the same one."""

from __future__ import annotations

import copy
import hashlib
import io
import pickle
import reprlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from spaces.adapters.leaves import SCALARS
from spaces.sources.dcp import archive
from spaces_core.errors import LayoutError, SpacesError

Result = TypeVar("Result")


class _Canonical(pickle.Pickler):
    """Leaves out what differs between processes for equal values: set order and addresses."""

    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, (set, frozenset)):
            return b"".join(sorted(map(_digest, value)))
        if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
            plain = value.dequantize() if value.is_quantized else value.detach().to_dense()
            plain = plain.cpu().resolve_conj().resolve_neg()
            flat = plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
            return _digest((str(value.dtype), tuple(value.shape), flat.numpy().tobytes()))
        return None


def _digest(value: object, *, cyclic: bool = False) -> bytes:
    stream = io.BytesIO()
    pickler = _Canonical(stream, protocol=4)
    # The memo records which equal strings are one object, and only a cycle needs it.
    pickler.fast = not cyclic
    try:
        pickler.dump(value)
    except (RecursionError, ValueError):
        if cyclic:
            raise
        return _digest(value, cyclic=True)
    return hashlib.blake2b(stream.getbuffer(), digest_size=8).digest()


def _pickling(key: str, value: object, action: Callable[[Any], Result]) -> Result:
    try:
        return action(value)
    except SpacesError:
        raise
    except Exception as error:
        raise LayoutError(
            f"{key!r} is a {type(value).__name__} that cannot be pickled: {error}. Leave it out, "
            "or give it state_dict() and load_state_dict()."
        ) from error


def identify(key: str, value: object) -> str:
    """Text that is the same on two ranks if the value is, and that shows a simple one."""
    simple = value is None or type(value) in (bool, int, float, str)
    shown = reprlib.repr(value) if simple else type(value).__name__
    return f"{shown} (digest {_pickling(key, value, _digest).hex()})"


def duplicate(key: str, value: object) -> object:
    if _is_simple(value):
        return copy.copy(value)
    return _pickling(key, value, copy.deepcopy)


def _is_simple(value: Any) -> bool:
    """Whether a value is a scalar or a flat sequence of scalars, as an optimizer's settings are."""
    return SCALARS.issuperset(map(type, value if type(value) in (list, tuple) else [value]))


def serialize(value: object) -> bytes:
    if _is_simple(value):
        pickled = pickle.dumps(value, torch.serialization.DEFAULT_PROTOCOL)
        if len(pickled) <= archive.MOST_PICKLED:
            return archive.of_pickle(pickled)
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()

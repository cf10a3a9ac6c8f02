"""The private parts of torch that reading a `torch.save` archive needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import _utils, _weights_only_unpickler


def default_globals() -> dict[str, Any]:
    """What `torch.load` allows by default, by module and name."""
    return dict(_weights_only_unpickler._get_allowed_globals())


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    """A storage in the form that torch's functions for rebuilding a tensor take."""
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def storage_bytes(storage: torch.TypedStorage) -> int:
    return int(storage._untyped_storage.nbytes())


def set_hooks(tensor: torch.Tensor, hooks: Any) -> None:
    tensor._backward_hooks = hooks


def set_attributes(tensor: torch.Tensor, state: Any) -> torch.Tensor:
    _utils._set_obj_state(tensor, state)
    return tensor

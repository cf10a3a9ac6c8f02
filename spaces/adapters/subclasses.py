"""Tensor subclasses that keep their values in plain tensors, as torchao's do."""

from __future__ import annotations

from typing import Any

import torch

# What such a tensor keeps under these names, it can work out again.
_DERIVED = "_precomputed"
# For each class, the contexts that were tried, and whether the inner tensor held the values.
_verdicts: dict[type, list[tuple[object, bool]]] = {}


def parts_of(tensor: Any) -> tuple[dict[str, torch.Tensor], object] | None:
    """The inner tensors and the context of a wrapper, by torch.compile's protocol."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names if not name.startswith(_DERIVED)}, context


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The one tensor inside a wrapper, if it has the wrapper's very values. Else the argument."""
    if (parts := parts_of(tensor)) is None or len(parts[0]) != 1:
        return tensor
    ((name, inner),), context = parts[0].items(), parts[1]
    if (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
        return tensor
    known = _verdicts.setdefault(type(tensor), [])
    verdict = next((verdict for other, verdict in known if other == context), None)
    if verdict is None:
        known.append((context, verdict := _is_transparent(type(tensor), name, context, inner)))
    return unwrap(inner) if verdict else tensor


def _is_transparent(kind: Any, name: str, context: object, like: torch.Tensor) -> bool:
    try:
        values = torch.arange(1, 5, device="cpu").to(like.dtype).view(2, 2)
        wrapper = kind.__tensor_unflatten__({name: values}, context, values.shape, values.stride())
        return torch.equal(wrapper, values)
    except Exception:
        return False

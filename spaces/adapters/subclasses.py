"""Tensor subclasses that keep their values in plain tensors, as torchao's do."""

from __future__ import annotations

from typing import Any

import torch

# Inner tensors with this prefix can be computed from the others, and are ignored.
_DERIVED = "_precomputed"
# For each class: each context that was tried, and whether the inner tensor held the values.
_verdicts: dict[type, list[tuple[object, bool]]] = {}


def parts_of(tensor: Any) -> tuple[dict[str, torch.Tensor], object] | None:
    """The inner tensors and the context of a wrapper, by torch.compile's protocol."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names if not name.startswith(_DERIVED)}, context


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    """The one tensor inside a wrapper, if it has exactly the wrapper's values, or else `tensor`."""
    parts = parts_of(tensor)
    if parts is None or len(parts[0]) != 1:
        return tensor
    ((name, inner),), context = parts[0].items(), parts[1]
    if (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
        return tensor
    known = _verdicts.setdefault(type(tensor), [])
    verdict = next((verdict for other, verdict in known if other == context), None)
    if verdict is None:
        verdict = _is_transparent(type(tensor), name, context, inner)
        known.append((context, verdict))
    return unwrap(inner) if verdict else tensor


def _is_transparent(kind: Any, name: str, context: object, like: torch.Tensor) -> bool:
    """Whether a small wrapper of this kind and context equals the tensor inside it."""
    try:
        values = torch.arange(1, 5, device="cpu").to(like.dtype).view(2, 2)
        wrapper = kind.__tensor_unflatten__({name: values}, context, values.shape, values.stride())
        return torch.equal(wrapper, values)
    except Exception:
        return False

"""Finds the tensors that stay in float32 when the rest of a model becomes bfloat16 or float16.

Some tensors need the precision: a router's biases may differ by less than bfloat16 can tell.
`from_pretrained` keeps a tensor in float32 if the model's class lists it, or if the model's
constructor asks for that dtype. This module follows both rules.

A quantized tensor keeps its dtype, and its scales stay in float32, as the two only work together.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from spaces.adapters import huggingface
from spaces.adapters.scales import (
    CODE_DTYPES,
    activation_scale_names,
    mentions_scales,
    scale_names,
)
from spaces_core.dtypes import dtype_name

_HALVES = (torch.bfloat16, torch.float16)
_OWN_CLASSES = ("transformers.models.", "transformers_modules.")
# If no model is known, as in a dict of tensors, a router is recognised by the name of its bias.
_ROUTER_BIAS, _LONE_ROUTER_BIAS = "e_score_correction_bias", "expert_bias"

# For each model that has been asked about, the keys that its constructor makes in float32.
_explicit_keys: weakref.WeakKeyDictionary[nn.Module, frozenset[str]] = weakref.WeakKeyDictionary()


def narrowed(own: torch.dtype, wanted: torch.dtype | None, *, is_kept: bool) -> torch.dtype:
    """The dtype that a `dtype=` argument gives a tensor. As in `Module.to`, only floats change."""
    if not own.is_floating_point or own.itemsize == 1 or wanted is None:
        return own
    return torch.float32 if is_kept and own is not wanted else wanted


def kept_keys(
    keys: Mapping[str, object], modules: Mapping[str, nn.Module], dtype: torch.dtype | None
) -> set[str]:
    """The keys of a state's items that stay in float32. `modules` are its modules, by prefix."""
    if not narrows(dtype):
        return scale_keys(keys) if dtype is not None and dtype.itemsize == 1 else set()
    models = {
        stem + prefix: model
        for stem, module in modules.items()
        for prefix, model in huggingface.models_in(module).items()
    }
    kept = {key for key in router_keys(keys) if not key.startswith(tuple(models))}
    for prefix, model in models.items():
        own = (key.removeprefix(prefix) for key in keys if key.startswith(prefix))
        kept.update(prefix + key for key in kept_by_model(model, own, dtype))
    return kept | scale_keys(keys)


def scale_keys(items: Mapping[str, object]) -> set[str]:
    """The keys of the scales of quantized tensors. The items are tensors, shards or views."""
    if not mentions_scales("".join(items)):
        return set()
    found: set[str] = set()
    for key, item in items.items():
        # A shard that was described by hand has its dtype in its tensor.
        dtype = dtype_name(getattr(getattr(item, "tensor", item), "dtype", None))
        if dtype in CODE_DTYPES:
            found.update(scale_names(key, dtype), activation_scale_names(key))
    return found & items.keys()


def narrows(dtype: torch.dtype | None) -> bool:
    return dtype in _HALVES


def router_keys(keys: Iterable[str]) -> set[str]:
    """The keys that stay in float32, among keys that belong to no known model."""
    biases = {key for key in keys if key.endswith((_ROUTER_BIAS, _LONE_ROUTER_BIAS))}
    routers = (key.removesuffix(_ROUTER_BIAS) for key in biases if key.endswith(_ROUTER_BIAS))
    return biases | {router + "weight" for router in routers}


def kept_by_model(model: Any, keys: Iterable[str], dtype: torch.dtype | None) -> list[str]:
    """Of a transformers model's keys, those that `from_pretrained(dtype=dtype)` makes float32."""
    globs = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype is torch.float16:
        globs.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    if model not in _explicit_keys:
        _explicit_keys[model] = _made_in_float32(model)
    patterns = [glob.replace("*", ".*") for glob in globs]
    explicit = _explicit_keys[model]
    if not patterns and not explicit:
        return []
    listed = re.compile("|".join(patterns)) if patterns else None

    def is_kept(key: str) -> bool:
        # PEFT moves the weight of each layer that it adapts.
        key = key.replace(".base_layer.", ".")
        return key in explicit or bool(listed and listed.search(key))

    return list(filter(is_kept, keys))


def _made_in_float32(model: Any) -> frozenset[str]:
    """The keys that the model's constructor makes in float32, found by building it again.

    Only a class of transformers or the Hub is built. A user's class may load files or call ranks.
    """
    kinds = (kind for kind in type(model).__mro__ if kind.__module__.startswith(_OWN_CLASSES))
    # If the config does not build the model again, the class's own list is all there is to go by.
    with suppress(Exception):
        config = type(model.config).from_dict(_without_dtypes(model.config.to_dict()))
        # Any other attention may fetch a kernel from the Hub.
        config._attn_implementation = "eager"
        with torch.random.fork_rng([]), torch.device("meta"), _DefaultToBfloat16():
            tensors = next(kinds)(config).state_dict()
        return frozenset(key for key, tensor in tensors.items() if tensor.dtype is torch.float32)
    return frozenset()


def _without_dtypes(settings: dict[str, Any]) -> dict[str, Any]:
    """Remove a config's dtypes, in which transformers would otherwise build the model's parts."""
    return {
        name: _without_dtypes(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name not in ("dtype", "torch_dtype")
    }


class _DefaultToBfloat16(TorchFunctionMode):
    """Like `torch.set_default_dtype(torch.bfloat16)`, but only for this thread."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if type(result) is not torch.Tensor or result.dtype is not torch.get_default_dtype():
            return result
        given = [*args, *(kwargs or {}).values()]
        given += [item for one in given if isinstance(one, (list, tuple)) for item in one]
        if func is torch.Tensor.float or any(map(_sets_float_dtype, given)):
            return result
        return result.bfloat16()


def _sets_float_dtype(argument: object) -> bool:
    if isinstance(argument, torch.Tensor):
        return argument.is_floating_point()
    return isinstance(argument, torch.dtype)

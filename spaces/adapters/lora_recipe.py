"""Tells a reader how to make the merged model from a published PEFT model or adapter.

A recipe is JSON. Its `tensors` have an `Ingredients` for keys of the merged model, and `has_base`
says whether that is all keys. If not, `base` has samples by which to know the base model. A model
that cannot be merged has only a `refusal`.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from spaces.adapters import lora
from spaces.adapters.leaves import localize, memory_key, tensor_of
from spaces.adapters.lora_start import changes_base
from spaces.adapters.merging import Merge, Update
from spaces.adapters.peft import Adapted, is_adapted
from spaces_core.dtypes import dtype_name
from spaces_core.errors import LayoutError

_SAMPLED_TENSORS = _SAMPLED_ELEMENTS = 8
# For each model, its last recipe, and the settings that it was made from.
_made: weakref.WeakKeyDictionary[nn.Module, tuple[object, str]] = weakref.WeakKeyDictionary()


class Ingredients(NamedTuple):
    # The published key of the tensor before its updates. None if that is in the base model's files.
    key: str | None
    # Whether that tensor changes from step to step.
    is_trained: bool
    # The dtype in which the trainer would merge, if it is a wide float.
    dtype: str | None
    updates: Sequence[Update]


def recipe_of(module: object, *, has_base: bool) -> str | None:
    """The recipe for all of a module's own keys, or for those of its adapter's file."""
    if not (isinstance(module, nn.Module) and is_adapted(module)):
        return None
    settings = has_base, [_settings(one) for one in module.modules()]
    if _made.get(module, [None])[0] != settings:
        try:
            model = Adapted(module)
            recipe = _with_base(model) if has_base else _adapter_alone(model)
        except LayoutError as error:
            recipe = {"refusal": str(error).partition(" Pass ")[0]}
        _made[module] = settings, json.dumps(recipe, separators=(",", ":"))
    return _made[module][1]


def keys_of(recipe: str | None) -> set[str]:
    """The published keys that a recipe names."""
    keys: set[str] = set()
    for own, _, _, updates in json.loads(recipe or "{}").get("tensors", {}).values():
        keys.update([own] if own else [], *(Update(*fields).keys for fields in updates))
    return keys


def _settings(module: nn.Module) -> object:
    fields = vars(module)
    trained = [one is not None and one.requires_grad for one in fields["_parameters"].values()]
    if "_active_adapter" not in fields and "merged_adapters" not in fields:
        return trained
    names = ("scaling", "_active_adapter", "merged_adapters", "_disable_adapters")
    return repr([fields.get(name) for name in names])


def _with_base(model: Adapted) -> dict[str, Any]:
    merges = lora.merges_of(model)
    tensors = {
        name: Ingredients(key, _needs_grad(model, key) is not False, None, updates)
        for name, (key, updates) in merges.items()
    }
    return {"has_base": True, "unties": lora.unties(model, merges), "tensors": tensors}


def _adapter_alone(model: Adapted) -> dict[str, Any]:
    adapter = model.active()
    if change := changes_base(model.configs[adapter].to_dict()):
        raise LayoutError(f"The adapter uses {change}, which has changed the base model.")
    if any(set(layer.merged_adapters) - {adapter} for layer in model.layers.values()):
        raise LayoutError("Another adapter has been merged into the base model.")
    merges, tensors = lora.merges_of(model, alone=adapter), {}
    published = {own: key for key, own in model.adapter_keys(adapter).items()}
    # The adapter's file has only one of the factors that tied weights share.
    shared = {memory_key(model.leaves[own]): key for own, key in published.items()}

    def factor(own: str) -> str:
        return published.get(own) or shared[memory_key(model.leaves[own])]

    for name, (base, updates) in merges.items():
        if base not in published and _needs_grad(model, base):
            raise LayoutError(f"{name!r} is trained, but is no part of the adapter.")
        if base in published or updates:
            dtype = tensor_of(model.leaves[base]).dtype
            wide = dtype_name(dtype) if dtype.is_floating_point and dtype.itemsize > 1 else None
            renamed = [one._replace(keys=list(map(factor, one.keys))) for one in updates]
            tensors[name] = Ingredients(published.get(base), base in published, wide, renamed)
    frozen = {name: merge for name, merge in merges.items() if merge.base not in published}
    recipe = {"has_base": False, "unties": lora.unties(model, merges), "tensors": tensors}
    return recipe | {"base": _samples(model, frozen)}


def _samples(model: Adapted, frozen: Mapping[str, Merge]) -> dict[str, object]:
    """The shapes and the first values of a few weights, where this rank has those unquantized."""
    is_merged = any(layer.merged_adapters for layer in model.layers.values())
    # A model that was made from this one by another adapter may differ only in the adapted weights.
    adapted = [name for name, merge in frozen.items() if merge.updates and not is_merged]
    others = [
        name
        for name, (key, updates) in frozen.items()
        if not updates and len(model.leaves[key].shape) > 1 and _needs_grad(model, key) is False
    ]
    chosen = _spread(adapted, _SAMPLED_TENSORS - 2)
    samples: dict[str, object] = {}
    for name in chosen + _spread(others, _SAMPLED_TENSORS - len(chosen)):
        leaf = model.leaves[frozen[name].base]
        if lora.is_plain_float(leaf):
            shape, _, boxes = localize(leaf, name)
            for box, tensor in boxes:
                if not any(box.offset) and not tensor.is_meta:
                    row = tensor.detach()[(0,) * (tensor.ndim - 1)]
                    samples[name] = shape, row[:_SAMPLED_ELEMENTS].tolist()
    return samples


def _spread(names: list[str], count: int) -> list[str]:
    count = min(count, len(names))
    return [names[index * len(names) // count] for index in range(count)]


def _needs_grad(model: Adapted, key: str) -> bool | None:
    """None for a buffer, and for a parameter that a wrapper has taken away."""
    path, dot, name = key.rpartition(".")
    parameter = model.modules[path + dot]._parameters.get(name)
    return ".modules_to_save." in key or (None if parameter is None else parameter.requires_grad)

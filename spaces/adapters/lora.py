"""What merging a model's LoRA adapters would do to each of its tensors. Nothing is computed here.

The merged model gives the outputs that the adapted one gives now. So a disabled adapter is left
out, and an adapter on one of two tied weights changes only that one.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from spaces.adapters import huggingface
from spaces.adapters.leaves import PLAIN, memory_key, split
from spaces.adapters.merging import Merge, Update, fits
from spaces.adapters.modules import class_of
from spaces.adapters.peft import Adapted, method_of, shallow_twin
from spaces_core.errors import LayoutError

_LAYERS = "peft.tuners.lora.layer"
# These variants differ from LoRA only in how they are trained.
_PLAIN_VARIANTS = ("MiCA", "Velora", "Monteclora")
_VARIANT_NAMES = {"Dora": "DoRA (use_dora)", "ALora": "aLoRA (alora_invocation_tokens)"}
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

# For each base model, the keys of its merged model and the ties among those.
_ties: weakref.WeakKeyDictionary[Any, tuple[list[str], dict[str, str]]]
_ties = weakref.WeakKeyDictionary()


def merges_of(model: Adapted, alone: str | None = None) -> dict[str, Merge]:
    """How to make each tensor of the merged model, by the keys that it has in that model.

    With `alone`, that one adapter is to be merged into another copy of the untouched base model.
    """
    for name, config in model.configs.items():
        if method_of(config) not in ("LORA", "TRAINABLE_TOKENS"):
            raise _refusal(name, method_of(config))
        if getattr(config, "layer_replication", None):
            raise _refusal(name, "layer_replication")
    plain_modules = model.plain_modules(trained=True)
    merges = {plain: Merge(key) for plain, key in model.plain_keys(plain_modules).items()}
    for plain, (_, layers) in plain_modules.items():
        for path, layer in layers:
            for name, sign in [(alone, 1)] if alone else _pending(layer):
                for tensor, update in _updates(path, layer, name, sign):
                    merge = merges.get(plain + tensor)
                    if merge is None or not (alone or is_plain_float(model.leaves[merge.base])):
                        raise _refusal(name, f"a quantized or absent base {plain + tensor!r}")
                    shapes = [model.leaves[key].shape for key in update.keys]
                    if not alone and not fits(update, model.leaves[merge.base].shape, shapes):
                        raise _refusal(name, f"factors that do not fit {plain + tensor!r}")
                    merges[plain + tensor] = Merge(merge.base, (*merge.updates, update))
    return merges


def identity(model: Adapted, merge: Merge) -> Hashable:
    """A key that is equal for tensors which are still tied after the merge."""

    def place(key: str) -> Hashable:
        # `ensure_weight_tying` gives the head transposed views of the embedding's factors.
        leaf: Any = model.leaves[key]
        return leaf.data_ptr() if type(leaf) in PLAIN else id(leaf)

    updates = ((frozenset(map(place, one.keys)), one.scale) for one in merge.updates)
    return memory_key(model.leaves[merge.base]), *updates


def unties(model: Adapted, merges: Mapping[str, Merge]) -> bool:
    """Whether the merged model's config has to stop tying its head.

    Servers ignore a head that the config ties. But in a model like T5 that setting also scales the
    outputs, and `from_pretrained` keeps weights apart anyway if their saved values differ.
    """
    base = model.base
    if not isinstance(base, huggingface.model_class()) or base.config.is_encoder_decoder:
        return False
    names = list(merges)
    if _ties.get(base, [None])[0] != names:
        _ties[base] = names, huggingface.ties(model.unloaded(trained=True))
    ties = (pair for pair in _ties[base][1].items() if set(pair) <= merges.keys())
    return any(identity(model, merges[a]) != identity(model, merges[b]) for a, b in ties)


def as_merged(module: Any, model: Adapted, merges: Mapping[str, Merge]) -> Any:
    """The base model or its unloaded twin, with the config of the merged model."""
    if not unties(model, merges):
        return module
    twin = shallow_twin(module)
    twin.config = copy.deepcopy(module.config)
    for config in (twin.config, twin.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False
    return twin


def _pending(layer: Any) -> list[tuple[str, int]]:
    """The adapters that the layer's base weights lack (1), or have but should not have (-1)."""
    if layer.disable_adapters:
        return [(name, -1) for name in reversed(layer.merged_adapters)]
    return [(name, 1) for name in layer.active_adapters if name not in layer.merged_adapters]


def _updates(path: str, layer: Any, name: str, sign: int) -> Iterator[tuple[str, Update]]:
    """An adapter's updates to the tensors of the module that a layer wraps, by their names."""
    if not any(name in getattr(layer, part, ()) for part in layer.adapter_layer_names):
        return
    kind = _kind_of(layer)
    if kind == "TrainableTokensLayer" and sign > 0:
        keys = (f"{path}trainable_tokens_delta.{name}",)
        yield "weight", Update("rows", keys, rows=tuple(layer.token_indices[name]))
        return
    if kind not in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper"):
        raise _refusal(name, f"the layer {kind}")
    variant = type(layer.lora_variant[name]).__name__ if name in layer.lora_variant else ""
    if variant and not variant.startswith(_PLAIN_VARIANTS):
        known = (text for start, text in _VARIANT_NAMES.items() if variant.startswith(start))
        raise _refusal(name, next(known, variant))
    if getattr(layer.get_base_layer(), "groups", 1) > 1:
        raise _refusal(name, "a convolution with groups")
    scale = sign * float(layer.scaling[name])
    factors = f"{path}lora_A.{name}.weight", f"{path}lora_B.{name}.weight"
    if kind == "Embedding":
        factors = f"{path}lora_embedding_A.{name}", f"{path}lora_embedding_B.{name}"
        yield "weight", Update("product", factors, scale, transposed=True, rounded=True)
    elif kind != "ParamWrapper":
        yield "weight", Update("product", factors, scale, getattr(layer, "fan_in_fan_out", False))
        if layer.lora_bias[name]:
            yield "bias", Update("bias", (f"{path}lora_B.{name}.bias",), scale)
    elif layer._param_ndim == 2:
        yield layer.parameter_name, Update("product", factors, scale, rounded=True)
    else:
        transposed = not layer._did_swap_in_out_features
        yield layer.parameter_name, Update("experts", factors, scale, transposed, rounded=True)


def _kind_of(layer: Any) -> str:
    """The name of a layer's class. It is qualified unless the class is one that can be merged."""
    kind = class_of(layer)
    if kind.__module__ in (_LAYERS, "peft.tuners.trainable_tokens.layer"):
        return kind.__name__
    return f"{kind.__module__}.{kind.__name__}"


def is_plain_float(leaf: Any) -> bool:
    return all(type(part) in PLAIN and part.dtype in _FLOATS for part in split(leaf)[0])


def _refusal(name: str, what: str) -> LayoutError:
    return LayoutError(
        f"The adapter {name!r} uses {what}, which cannot be merged here. Pass "
        'lora="adapter" for the adapter alone, or use PEFT\'s merge_and_unload on a whole copy.'
    )

"""The tensors of the causal language model that a Hugging Face config describes."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from spaces.cost.inputs import whole_number
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Shape

_MAX_LAYERS = 10_000
_FAMILIES = ("llama", "mistral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gpt2")

# The shapes of some tensors of a layer, and the config's fields that tp must divide to split them.
_Block = tuple[dict[str, Shape], dict[str, int]]


class Architecture(NamedTuple):
    # In the order of the model's state dict, up to the output head.
    shapes: dict[str, Shape]
    # Whether the first tensor, which is the embedding, is the output head as well.
    is_tied: bool
    pp_divides: dict[str, int]
    tp_divides: dict[str, int]


class _Config:
    """A config whose fields are checked as they are read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def size(self, field: str, default: int | None = None) -> int:
        if self.values.get(field) is not None:
            return whole_number(self.values[field], field)
        if default is None:
            raise LayoutError(f"{field} is missing. Add it to the config.")
        return default

    def layers(self, field: str) -> int:
        return whole_number(self.size(field), field, most=_MAX_LAYERS)

    @cached_property
    def dense_layers(self) -> set[int]:
        dense = self.values.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise LayoutError(f"mlp_only_layers is {reprlib.repr(dense)}, and must be a list.")
        return {whole_number(number, "One of mlp_only_layers", 0) for number in dense}

    def flag(self, field: str, default: bool = False) -> bool:
        value = self.values.get(field, default)
        if not isinstance(value, bool):
            raise LayoutError(f"{field} is {reprlib.repr(value)}, and must be true or false.")
        return value

    def spelling(self, field: str, alias: str) -> str:
        """Whichever of a field's two names this config uses."""
        return alias if alias in self.values else field

    def quotient(self, field: str, by: str) -> int:
        """One field divided by another. Raises if there is a remainder."""
        whole, parts = self.size(field), self.size(by)
        if whole % parts:
            raise LayoutError(f"{by} ({parts}) must divide {field} ({whole}).")
        return whole // parts


def _module(name: str, shape: Shape, bias: int = 0) -> dict[str, Shape]:
    return {f"{name}.weight": shape} | ({f"{name}.bias": (bias,)} if bias else {})


def _inside(parent: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{parent}.{name}": shape for name, shape in shapes.items()}


def _attention(config: _Config, family: str) -> _Block:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    # Early Llama configs leave this field out. Other families must give it, because transformers'
    # default is the value of one particular model.
    optional = family == "llama" or "num_key_value_heads" in config.values
    kv_heads = config.size("num_key_value_heads", heads if optional else None)
    if heads % kv_heads:
        config.quotient("num_attention_heads", "num_key_value_heads")
    if config.values.get("head_dim") is not None or family == "qwen3":
        head = config.size("head_dim", 128)
    else:
        head = config.quotient("hidden_size", "num_attention_heads")
    out_bias = family in ("llama", "qwen3", "qwen3_moe") and config.flag("attention_bias")
    in_bias = out_bias or family == "qwen2"
    if family == "qwen2_moe":
        in_bias = config.flag("qkv_bias", True)

    shapes: dict[str, Shape] = {}
    for name, width in (("q", heads * head), ("k", kv_heads * head), ("v", kv_heads * head)):
        shapes |= _module(f"self_attn.{name}_proj", (width, hidden), width * in_bias)
    shapes |= _module("self_attn.o_proj", (hidden, heads * head), hidden * out_bias)
    if family.startswith("qwen3"):
        shapes |= _module("self_attn.q_norm", (head,)) | _module("self_attn.k_norm", (head,))
    return shapes, {"num_attention_heads": heads, "num_key_value_heads": kv_heads}


def _mlp(config: _Config, name: str, field: str, bias: bool = False) -> _Block:
    hidden, inner = config.size("hidden_size"), config.size(field)
    shapes = _module(f"{name}.gate_proj", (inner, hidden), inner * bias)
    shapes |= _module(f"{name}.up_proj", (inner, hidden), inner * bias)
    return shapes | _module(f"{name}.down_proj", (hidden, inner), hidden * bias), {field: inner}


def _experts(config: _Config, family: str) -> _Block:
    hidden, inner = config.size("hidden_size"), config.size("moe_intermediate_size")
    count = config.size(config.spelling("num_experts", "num_local_experts"))
    router, divides = _module("mlp.gate", (count, hidden)), {"moe_intermediate_size": inner}
    experts: dict[str, Shape] = {
        "mlp.experts.gate_up_proj": (count, 2 * inner, hidden),
        "mlp.experts.down_proj": (count, hidden, inner),
    }
    if family == "qwen3_moe":
        return experts | router, divides
    shared, more = _mlp(config, "mlp.shared_expert", "shared_expert_intermediate_size")
    shared |= _module("mlp.shared_expert_gate", (1, hidden))
    return router | experts | shared, divides | more


def _feed_forward(config: _Config, family: str, layer: int) -> _Block:
    is_sparse = family.endswith("_moe") and layer not in config.dense_layers
    if is_sparse and (layer + 1) % config.size("decoder_sparse_step", 1) == 0:
        return _experts(config, family)
    return _mlp(config, "mlp", "intermediate_size", family == "llama" and config.flag("mlp_bias"))


def _llama(config: _Config, family: str) -> Architecture:
    hidden, layers = config.size("hidden_size"), config.layers("num_hidden_layers")
    attention, tp_divides = _attention(config, family)
    norms = _module("input_layernorm", (hidden,)) | _module("post_attention_layernorm", (hidden,))
    shapes = _module("model.embed_tokens", (config.size("vocab_size"), hidden))
    for layer in range(layers):
        feed_forward, divides = _feed_forward(config, family, layer)
        shapes |= _inside(f"model.layers.{layer}", attention | feed_forward | norms)
        tp_divides |= divides
    shapes |= _module("model.norm", (hidden,))
    is_tied = config.flag("tie_word_embeddings")
    return Architecture(shapes, is_tied, {"num_hidden_layers": layers}, tp_divides)


def _gpt2(config: _Config) -> Architecture:
    width = config.spelling("n_embd", "hidden_size")
    depth = config.spelling("n_layer", "num_hidden_layers")
    heads = config.spelling("n_head", "num_attention_heads")
    positions = config.size(config.spelling("n_positions", "max_position_embeddings"), 1024)
    hidden, layers = config.size(width), config.layers(depth)
    inner = config.size("n_inner", 4 * hidden)
    config.quotient(width, heads)
    if config.flag("add_cross_attention"):
        raise LayoutError("add_cross_attention is not supported. Pass a name-to-shape table.")

    layer = _module("ln_1", (hidden,), hidden)
    layer |= _module("attn.c_attn", (hidden, 3 * hidden), 3 * hidden)
    layer |= _module("attn.c_proj", (hidden, hidden), hidden) | _module("ln_2", (hidden,), hidden)
    layer |= _module("mlp.c_fc", (hidden, inner), inner)
    layer |= _module("mlp.c_proj", (inner, hidden), hidden)

    shapes = _module("transformer.wte", (config.size("vocab_size"), hidden))
    shapes |= _module("transformer.wpe", (positions, hidden))
    for number in range(layers):
        shapes |= _inside(f"transformer.h.{number}", layer)
    shapes |= _module("transformer.ln_f", (hidden,), hidden)
    tp_divides = {heads: config.size(heads), "n_inner": inner}
    is_tied = config.flag("tie_word_embeddings", True)
    return Architecture(shapes, is_tied, {depth: layers}, tp_divides)


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    field = "architectures" if config.get("model_type") is None else "model_type"
    given = config.get(field)
    name = str(given[0] if isinstance(given, list) and given else given).strip().lower()
    family = re.sub("(forcausallm|lmheadmodel)$", "", re.sub("_?moe", "_moe", name))
    if family not in _FAMILIES:
        fault = "model_type is missing" if given is None else f"{field} is {reprlib.repr(given)}"
        raise LayoutError(
            f"{fault}, and the known architectures are {', '.join(_FAMILIES)}. For another, pass "
            "a name-to-shape table."
        )
    return _gpt2(_Config(config)) if family == "gpt2" else _llama(_Config(config), family)

"""The tensors of the causal language model that a Hugging Face config describes."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from spaces.cost.inputs import whole_number
from spaces_protos.boxes import Shape
from spaces_protos.errors import LayoutError

_MAX_LAYERS = 10_000


class Architecture(NamedTuple):
    # In the order of the model's state dict.
    shapes: dict[str, Shape]
    # The embedding, if it is the output head as well.
    tied: str | None
    pp_divides: dict[str, int]
    tp_divides: dict[str, int]


class _Config:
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

    def flag(self, field: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(field, default), bool):
            raise LayoutError(f"{field} is {reprlib.repr(value)}, and must be true or false.")
        return value

    def spelling(self, field: str, alias: str) -> str:
        return alias if alias in self.values else field

    def quotient(self, field: str, by: str) -> int:
        whole, parts = self.size(field), self.size(by)
        if whole % parts:
            raise LayoutError(f"{by} ({parts}) must divide {field} ({whole}).")
        return whole // parts


def _module(name: str, shape: Shape, bias: int = 0) -> dict[str, Shape]:
    return {f"{name}.weight": shape} | ({f"{name}.bias": (bias,)} if bias else {})


def _stack(prefix: str, layers: int, layer: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{prefix}.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}


def _llama(config: _Config, family: str) -> Architecture:
    hidden, inner = config.size("hidden_size"), config.size("intermediate_size")
    vocabulary, layers = config.size("vocab_size"), config.layers("num_hidden_layers")
    heads = config.size("num_attention_heads")
    # Early Llama configs leave this out. For the others, transformers would assume one model's.
    optional = family == "llama" or "num_key_value_heads" in config.values
    kv_heads = config.size("num_key_value_heads", heads if optional else None)
    if heads % kv_heads:
        config.quotient("num_attention_heads", "num_key_value_heads")
    if config.values.get("head_dim") is not None or family == "qwen3":
        head = config.size("head_dim", 128)
    else:
        head = config.quotient("hidden_size", "num_attention_heads")
    out_bias = family in ("llama", "qwen3") and config.flag("attention_bias")
    in_bias = out_bias or family == "qwen2"
    mlp_bias = family == "llama" and config.flag("mlp_bias")

    layer: dict[str, Shape] = {}
    for name, width in (("q", heads * head), ("k", kv_heads * head), ("v", kv_heads * head)):
        layer |= _module(f"self_attn.{name}_proj", (width, hidden), width * in_bias)
    layer |= _module("self_attn.o_proj", (hidden, heads * head), hidden * out_bias)
    if family == "qwen3":
        layer |= _module("self_attn.q_norm", (head,)) | _module("self_attn.k_norm", (head,))
    for name in ("gate", "up"):
        layer |= _module(f"mlp.{name}_proj", (inner, hidden), inner * mlp_bias)
    layer |= _module("mlp.down_proj", (hidden, inner), hidden * mlp_bias)
    layer |= _module("input_layernorm", (hidden,)) | _module("post_attention_layernorm", (hidden,))

    shapes = _module("model.embed_tokens", (vocabulary, hidden))
    shapes |= _stack("model.layers", layers, layer) | _module("model.norm", (hidden,))
    split = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return _with_head(
        Architecture(
            shapes, None, {"num_hidden_layers": layers}, split | {"intermediate_size": inner}
        ),
        config.flag("tie_word_embeddings"),
    )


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
    shapes |= _stack("transformer.h", layers, layer)
    shapes |= _module("transformer.ln_f", (hidden,), hidden)
    return _with_head(
        Architecture(shapes, None, {depth: layers}, {heads: config.size(heads), "n_inner": inner}),
        config.flag("tie_word_embeddings", True),
    )


def _with_head(body: Architecture, tied: bool) -> Architecture:
    embedding, shape = next(iter(body.shapes.items()))
    if tied:
        return body._replace(tied=embedding)
    return body._replace(shapes=body.shapes | _module("lm_head", shape))


_FAMILIES: dict[str, Callable[[_Config], Architecture]] = {
    **{name: partial(_llama, family=name) for name in ("llama", "mistral", "qwen2", "qwen3")},
    "gpt2": _gpt2,
}


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    field = "architectures" if config.get("model_type") is None else "model_type"
    given = config.get(field)
    name = str(given[0] if isinstance(given, list) and given else given).strip().lower()
    family = _FAMILIES.get(name.removesuffix("forcausallm").removesuffix("lmheadmodel"))
    if family is None:
        fault = "model_type is missing" if given is None else f"{field} is {reprlib.repr(given)}"
        raise LayoutError(
            f"{fault}, and the known architectures are {', '.join(_FAMILIES)}. For another, pass "
            "a name-to-shape table."
        )
    return family(_Config(config))

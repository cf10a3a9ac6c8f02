"""A `GPTModel` as the transformers model that computes the same: its config and its names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any, NoReturn

import torch
from megatron.core.models.gpt import GPTModel
from torch import nn

import spaces
from spaces.adapters.windows import with_weights
from spaces.integrations import _require
from spaces.integrations.megatron.layout import Piece
from spaces_core.geometry.boxes import Box

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": _EMBEDDING,
    "decoder.final_layernorm.weight": "model.norm.weight",
    "output_layer.weight": _HEAD,
}
_INSIDE_LAYERS = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "self_attention.linear_proj.bias": "self_attn.o_proj.bias",
    "self_attention.q_layernorm.weight": "self_attn.q_norm.weight",
    "self_attention.k_layernorm.weight": "self_attn.k_norm.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.linear_fc2.bias": "mlp.down_proj.bias",
}
_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.+)")
# The settings that change what a model computes, each with the value that transformers assumes.
_ASSUMED = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": nn.functional.silu,
    "softmax_type": "vanilla",
    **dict.fromkeys(
        [
            "num_moe_experts",
            "mtp_num_layers",
            "multi_latent_attention",
            "experimental_attention_variant",
            "heterogeneous_block_specs",
            "softmax_scale",
            "window_size",
            "no_rope_freq",
            "rotary_interleaved",
            "layernorm_zero_centered_gamma",
            "apply_residual_connection_post_layernorm",
            "qk_l2_norm",
            "attention_output_gate",
            "glu_linear_offset",
            "activation_func_clamp_value",
        ]
    ),
}


def _refuse(what: str) -> NoReturn:
    raise spaces.SettingError(
        f"The model has {what}, so it cannot get the names of transformers' Llama, Qwen2 or Qwen3. "
        'Pass names="megatron" to keep Megatron\'s own names.'
    )


def _rope(model: Any) -> dict[str, Any]:
    """The model does not keep its scaling factor, but its lowest frequency shows it."""
    base, frequencies = float(model.rotary_base), model.rotary_pos_emb.inv_freq
    stretch = model.rotary_pos_emb.seq_len_interpolation_factor
    if not model.rotary_scaling:
        kind = {"rope_type": "linear", "factor": float(stretch)} if stretch else {}
        return {"rope_type": "default", "rope_theta": base, **kind}
    lowest = base ** (1 / len(frequencies) - 1)
    if stretch or 2 * torch.pi / lowest <= 8192:
        _refuse("rope_scaling with a low rotary_base or a seq_len_interpolation_factor")
    return {
        "rope_type": "llama3",
        "rope_theta": base,
        "factor": round(lowest / frequencies[-1].item(), 3),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }


def config_of(model: Any, vocab_size: int | None) -> Any:
    """Only what all stages know is used, so that all of them agree, and refuse together."""
    if not isinstance(model, GPTModel):
        _refuse(f"the class {type(model).__name__}")
    own = model.config
    for name, assumed in _ASSUMED.items():
        value = getattr(own, name) or None
        if value != assumed:
            _refuse(f"{name}={getattr(value, '__name__', getattr(own, name))}")
    for name, assumed in ("position_embedding_type", "rope"), ("rotary_percent", 1.0):
        if getattr(model, name) != assumed:
            _refuse(f"{name}={getattr(model, name)}")
    if own.qk_layernorm and (own.add_bias_linear or own.add_qkv_bias):
        _refuse("both qk_layernorm and biases")
    kind, biases = "qwen3" if own.qk_layernorm else "llama", {}
    if own.add_bias_linear:
        biases = {"attention_bias": True, "mlp_bias": True}
    elif own.add_qkv_bias:
        kind = "qwen2"
    _require("transformers", "5.0")
    from transformers import AutoConfig

    return AutoConfig.for_model(
        kind,
        vocab_size=vocab_size or model.vocab_size,
        hidden_size=own.hidden_size,
        intermediate_size=own.ffn_hidden_size,
        num_hidden_layers=own.num_layers,
        num_attention_heads=own.num_attention_heads,
        num_key_value_heads=own.num_query_groups,
        head_dim=own.kv_channels,
        rms_norm_eps=own.layernorm_epsilon,
        max_position_embeddings=model.max_sequence_length,
        tie_word_embeddings=model.share_embeddings_and_output_weights,
        rope_parameters=_rope(model),
        bos_token_id=None,
        eos_token_id=None,
        **biases,
    )


def renamed(pieces: Iterable[Piece], config: Any) -> Iterator[Piece]:
    """The same memory as pieces of the transformers model's tensors."""
    for piece in pieces:
        match = _LAYER.fullmatch(piece.name)
        if piece.name in _OUTSIDE_LAYERS:
            yield replace(piece, name=_OUTSIDE_LAYERS[piece.name])
        elif match is None:
            _refuse(f"the tensor {piece.name!r}")
        elif match[1]:
            yield from _in_layer(piece, f"model.layers.{match[1]}.", match[2], config)
        else:
            (layer, *offset), (_, *length) = piece.box.offset, piece.box.length
            own = replace(piece, shape=piece.shape[1:], box=Box(tuple(offset), tuple(length)))
            yield from _in_layer(own, f"model.layers.{layer}.", match[2], config)


def _in_layer(piece: Piece, stem: str, key: str, config: Any) -> Iterator[Piece]:
    module, _, kind = key.rpartition(".")
    if key in _INSIDE_LAYERS:
        yield replace(piece, name=stem + _INSIDE_LAYERS[key])
    elif module == "mlp.linear_fc1" and kind in ("weight", "bias"):
        half = config.intermediate_size
        yield from piece.rows(0, half, f"{stem}mlp.gate_proj.{kind}", half, 0)
        yield from piece.rows(half, half, f"{stem}mlp.up_proj.{kind}", half, 0)
    elif module == "self_attention.linear_qkv" and kind in ("weight", "bias"):
        # Each group has its queries' rows, and then those of its key and its value.
        groups, head = config.num_key_value_heads, config.head_dim
        sizes = config.num_attention_heads // groups * head, head, head
        for letter, size, first in zip("qkv", sizes, accumulate(sizes, initial=0)):
            name, total = f"{stem}self_attn.{letter}_proj.{kind}", groups * size
            # With more ranks than groups, a rank may have none of these rows.
            nothing = Box((0,) * len(piece.shape), (0, *piece.shape[1:]))
            yield replace(piece, name=name, shape=(total, *piece.shape[1:]), box=nothing)
            for group in range(groups):
                yield from piece.rows(group * sum(sizes) + first, size, name, total, group * size)
    else:
        _refuse(f"the tensor {piece.name!r}")


def pretrained_module(config: Any, weights: Mapping[str, torch.Tensor]) -> nn.Module:
    """The transformers model with these weights, and an `Identity` for what other stages have."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model: nn.Module = AutoModelForCausalLM.from_config(config)
    if config.tie_word_embeddings and _EMBEDDING in weights:
        weights = {**weights, _HEAD: weights[_EMBEDDING]}
    places = dict(model.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        if name not in places or places[name].shape != weight.shape:
            _refuse(f"a tensor of shape {list(weight.shape)} in the place of {name!r}")
    layers = (f"model.layers.{number}" for number in range(config.num_hidden_layers))
    present = {".".join(name.split(".")[:depth]) for name in weights for depth in (1, 2, 3)}
    for path in ("model.embed_tokens", *layers, "model.norm", "model.rotary_emb", "lm_head"):
        if path not in present:
            model.set_submodule(path, nn.Identity())
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        if name not in weights:
            _refuse(f"no tensor for {name!r}")
    return with_weights(model, weights)

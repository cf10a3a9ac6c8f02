"""What a tensor's name says about its layer, and about how Megatron would split it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from spaces.cost.models.model import Split
from spaces_core.geometry.boxes import Shape

_VOCABULARY = "embed_tokens wte tok_embeddings word_embeddings embed_in"
_HEADS = "lm_head output output_layer embed_out"
_WHOLE = "wpe position_embeddings embed_positions pos_embeddings gate router shared_expert_gate"
_ROWS = "o_proj out_proj down_proj wo w2 fc2 dense dense_4h_to_h linear_proj linear_fc2"

# Dimensions count from the end, so that a stack of experts is split as each expert would be. A
# matrix that is not listed is column-parallel, which cuts the rows of a Linear's weight.
_COLUMN, _ROW = Split(-2), Split(-1)
_SPLITS: dict[str, Split | None] = {
    **dict.fromkeys(f"{_VOCABULARY} {_HEADS}".split(), Split(-2, padded=True)),
    **dict.fromkeys(_WHOLE.split(), None),
    **dict.fromkeys(_ROWS.split(), _ROW),
    "gate_up_proj": Split(-2, sections=2),
}
# GPT-2 stores its matrices transposed.
_TRANSPOSED = {"c_attn": Split(-1, sections=3), "c_fc": Split(-1), "c_proj": Split(-2)}

_LAYER = re.compile(r"((?:[^.]*\.)*?(?:(?:layer|block)s?_?)?)([0-9]{1,9})(?:\.|$)")


def split_of(name: str, shapes: Mapping[str, Shape]) -> Split | None:
    """How tensor parallelism cuts this tensor, or None if every rank holds all of it."""
    module, shape = _module(name), shapes[name]
    split = _TRANSPOSED.get(module) or _SPLITS.get(module, _COLUMN)
    if split is None or not shape:
        return None
    if len(shape) > 1:
        return split._replace(dim=len(shape) + split.dim)
    # A bias is split if the outputs of its matrix are.
    matrix = shapes.get(name.removesuffix("bias") + "weight", ())
    outputs = -1 if module in _TRANSPOSED else -2
    return split._replace(dim=0) if len(matrix) > 1 and split.dim == outputs else None


def layers_of(names: Sequence[str]) -> tuple[int, dict[str, int]]:
    """The number of layers, and the layer of each name.

    Of the names with no layer number, embeddings go with the first layer and others with the last.
    """
    found = {name: (m[1], int(m[2])) for name in names if (m := _LAYER.match(name))}
    stacks = list(dict.fromkeys(stack for stack, _ in found.values()))
    layers = sorted(set(found.values()), key=lambda layer: (stacks.index(layer[0]), layer[1]))
    index = {layer: at for at, layer in enumerate(layers)}
    count = max(len(layers), 1)
    layer_of = {name: 0 if _is_embedding(name) else count - 1 for name in names}
    return count, layer_of | {name: index[layer] for name, layer in found.items()}


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def _is_embedding(name: str) -> bool:
    module = _module(name)
    return module not in _HEADS.split() and ("emb" in name or module in ("wte", "wpe"))

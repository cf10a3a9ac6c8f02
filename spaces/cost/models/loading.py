"""Turns a config, its folder or a name-to-shape table into a model.

A tensor's name tells its layer, and how Megatron would split it.
"""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from spaces.cost.inputs import read_object, whole_number
from spaces.cost.models.architectures import architecture_of
from spaces.cost.models.model import Model, Split, Weight
from spaces_core.arguments import local_path
from spaces_core.dtypes import ITEMSIZE, VALUE, dtype_name
from spaces_core.errors import LayoutError, LimitError
from spaces_core.geometry.boxes import Shape
from spaces_core.limits import MAX_DIMS, check_amount, check_name, check_shape
from spaces_core.manifest import TensorInfo

Description = str | os.PathLike[str] | Mapping[str, Any]

_CONFIG_FIELDS = {"model_type", "architectures", "hidden_size", "n_embd", "vocab_size"}
_ENTRY_FIELDS = {"shape", "dtype", "tp_dim", "data_offsets"}
# This limit keeps the sum of the bytes of all ranks inside 64 bits.
_MAX_BYTES = 1 << 46
# torch's names of dtypes, and the other names that people and safetensors use.
_DTYPES = {name: name for name in ITEMSIZE if name != VALUE} | {
    alias: name
    for name, aliases in {
        "bfloat16": "bf16",
        "float16": "fp16 f16 half",
        "float32": "fp32 f32 float",
        "float64": "fp64 f64 double",
        "float8_e4m3fn": "fp8 float8 f8_e4m3",
        "float8_e5m2": "f8_e5m2",
        **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
        **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    }.items()
    for alias in aliases.split()
}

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


def load_model(description: Description, dtype: object = None) -> Model:
    """Read a model. `dtype` replaces the description's own. With neither, it is float32."""
    forced = None if dtype is None else _dtype(dtype, "dtype")
    if isinstance(description, Mapping):
        return _from_values(description, forced)
    if not isinstance(description, (str, os.PathLike)):
        raise LayoutError(
            f"A model is a path or a mapping, not a {type(description).__name__}. Pass "
            "model.config.to_dict() or model.state_dict()."
        )
    path = local_path(description)
    if path.is_dir():
        path /= "config.json"
    if not path.exists():
        raise LayoutError(
            f"{path} does not exist. Pass a config.json, the folder that holds it, or a JSON "
            "table of names and shapes. Nothing is downloaded."
        )
    values = read_object(path)
    try:
        return _from_values(values, forced)
    except (LayoutError, LimitError) as error:
        raise type(error)(f"{path}: {error}") from None


def _from_values(values: Mapping[str, Any], dtype: str | None) -> Model:
    is_table = _CONFIG_FIELDS.isdisjoint(values)
    model = _from_table(values, dtype) if is_table else _from_config(values, dtype)
    whole_number(model.nbytes, "The model's size in bytes", least=0, most=_MAX_BYTES)
    return model


def _from_config(config: Mapping[str, Any], dtype: str | None) -> Model:
    shapes, is_tied, pp_divides, tp_divides = architecture_of(config)
    embedding = next(iter(shapes))
    if not is_tied:
        shapes["lm_head.weight"] = shapes[embedding]
    if dtype is None:
        if config.get("quantization_config"):
            raise LayoutError(
                "quantization_config is set, so the tensors' sizes are not known. Give the dtype "
                "in which they travel, or pass a name-to-shape table."
            )
        field = "torch_dtype" if config.get("dtype") is None else "dtype"
        dtype = "float32" if config.get(field) is None else _dtype(config[field], field)
    count, layers = _layers_of(list(shapes))
    weights = []
    for name, shape in shapes.items():
        in_layers = (0, count - 1) if is_tied and name == embedding else (layers[name],)
        weights.append(Weight(TensorInfo(name, shape, dtype), _split_of(name, shapes), in_layers))
    return Model(tuple(weights), count, pp_divides, tp_divides)


def _from_table(table: Mapping[str, Any], dtype: str | None) -> Model:
    entries = {str(n): _entry(n, value) for n, value in table.items() if n != "__metadata__"}
    if not entries:
        raise LayoutError("The model has no model_type and no tensors.")
    shapes = {name: _shape(name, entry.get("shape")) for name, entry in entries.items()}
    count, layers = _layers_of(list(shapes))
    weights, tp_divides = [], {}
    for name, entry in entries.items():
        shape = shapes[name]
        kind = dtype or _dtype(entry.get("dtype", "float32"), f"The dtype of {name!r}")
        split = _split_of(name, shapes)
        if "tp_dim" in entry:
            split = _given_split(name, shape, entry["tp_dim"])
        if split is not None and not split.padded and all(shape):
            size, field = shape[split.dim], f"dimension {split.dim} of {name!r}"
            if size % split.sections:
                raise LayoutError(
                    f"{name!r} is taken to be {split.sections} fused tensors, but its dimension "
                    f"{split.dim} is {size}. Give it a tp_dim."
                )
            field = f"each fused part of {field}" if split.sections > 1 else field
            tp_divides[field] = size // split.sections
        weights.append(Weight(TensorInfo(name, shape, kind), split, (layers[name],)))
    field = "the count of numbered layers, as in 'layers.0.weight'"
    return Model(tuple(weights), count, {field: count}, tp_divides)


def _entry(name: str, value: Any) -> Mapping[str, Any]:
    """A table's entry as a mapping. It may have been a tensor, a shape or a mapping."""
    if hasattr(value, "shape"):
        return {"shape": value.shape, "dtype": value.dtype}
    if not isinstance(value, Mapping):
        return {"shape": value}
    unknown = [field for field in value if field not in _ENTRY_FIELDS]
    if unknown:
        raise LayoutError(
            f"{name!r} has the field {unknown[0]!r}. A table's entry is a shape, or an object "
            "with shape, dtype and tp_dim."
        )
    return value


def _shape(name: str, value: object) -> Shape:
    if not isinstance(value, (list, tuple)):
        raise LayoutError(
            f"The shape of {name!r} is {reprlib.repr(value)}, and must be a list such as "
            "[4096, 1024]. If this is a config and not a table, it needs a model_type."
        )
    check_name(name)
    check_amount(len(value), MAX_DIMS, repr(name), "dimensions")
    sizes = [whole_number(n, f"Dimension {d} of {name!r}", 0) for d, n in enumerate(value)]
    return check_shape(sizes, repr(name))


def _given_split(name: str, shape: Shape, dim: object) -> Split | None:
    if dim is None:
        return None
    dim = whole_number(dim, f"The tp_dim of {name!r}", -len(shape), len(shape) - 1)
    return Split(dim % len(shape))


def _dtype(value: object, field: str) -> str:
    name = _DTYPES.get(dtype_name(str(value)).strip().lower())
    if name is None:
        raise LayoutError(
            f"{field} is {reprlib.repr(value)}, and must be a dtype such as bfloat16 or float32."
        )
    return name


def _split_of(name: str, shapes: Mapping[str, Shape]) -> Split | None:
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


def _layers_of(names: Sequence[str]) -> tuple[int, dict[str, int]]:
    """The number of layers, and the layer of each name.

    Of the names with no layer number, embeddings go with the first layer and others with the last.
    """
    found = {name: (m[1], int(m[2])) for name in names if (m := _LAYER.match(name))}
    stacks = {stack: at for at, stack in enumerate(dict.fromkeys(s for s, _ in found.values()))}
    layers = sorted(set(found.values()), key=lambda layer: (stacks[layer[0]], layer[1]))
    index = {layer: at for at, layer in enumerate(layers)}
    count = max(len(layers), 1)
    layer_of = {name: 0 if _is_embedding(name) else count - 1 for name in names}
    return count, layer_of | {name: index[layer] for name, layer in found.items()}


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]


def _is_embedding(name: str) -> bool:
    module = _module(name)
    return module not in _HEADS.split() and ("emb" in name or module in ("wte", "wpe"))

"""The engine's own weight files, as the base model for an adapter and as a list of names."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch

import spaces
from spaces.adapters import huggingface
from spaces.adapters.conversions import windows
from spaces.integrations._engines.feed import Views, start_of, whole
from spaces.integrations._engines.heads import setting
from spaces.integrations._engines.model import Model
from spaces.integrations._engines.recipes import Recipe
from spaces.pulling.saved import OpenCheckpoint, source_of_checkpoint
from spaces.sources.quantized.source import dequantized
from spaces_client.plan.views import View
from spaces_core.wording import abbreviate

# By how much of their largest value two copies of some weights may differ: twice the rounding of
# bf16, and of fp8.
_WIDE_ERROR, _QUANTIZED_ERROR = 2**-6, 2**-3


def open_files(model: Model) -> Views:
    """The tensors of the engine's own files, if they are on this host. They may be quantized."""
    folder: Any = model.origin
    if folder and not os.path.isdir(folder):
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):
            config = try_to_load_from_cache(folder, huggingface.CONFIG, revision=model.revision)
            folder = os.path.dirname(config) if isinstance(config, str) else None
    if not folder or not os.path.isdir(folder):
        raise spaces.CheckpointError(f"{model.origin!r} is no folder on this host.")
    stored = source_of_checkpoint(spaces.open_checkpoint(folder))
    saved = OpenCheckpoint(dequantized(stored, "float32"))
    return {name: saved.get_tensor(name) for name in saved.names()}


def check_parts(names: Collection[str], model: Model) -> None:
    """Raise if the names fill only a part of a parameter that the engine has fused.

    The engine's loader would report that parameter as loaded. Only the files can tell which parts
    there are, since some layers have no `k_proj` or `v_proj` of their own.
    """
    try:
        stored = model.parameters_for(open_files(model))
    except spaces.SpacesError:
        return
    given = model.parameters_for(names)
    fused = {parameter for name, parameter in given.items() if model.renamed(name) != parameter}
    if missing := [name for name in stored if stored[name] in fused and name not in given]:
        raise spaces.TensorNotFoundError(
            f"The space has no weights for {abbreviate(missing)}. Check `prefix` and `exclude`."
        )


def check_base(files: Views, layouts: Mapping[str, View], recipe: Recipe, model: Model) -> None:
    """Raise unless the files have the recipe's samples of the base, apart from rounding."""
    error = _QUANTIZED_ERROR if setting(model.config, "quantization_config") else _WIDE_ERROR
    for name, view in layouts.items():
        shapes = {part.info.name: list(part.info.shape) for part in view.parts}
        if not (shapes.keys() & recipe.base.keys() and files[name].dtype.is_floating_point):
            continue
        box = start_of(whole(view.shape))
        stored = files[name][box].local_copy(dtype=torch.float32)
        for key, part, window in windows(view.subscript(box), stored):
            shape, values = recipe.base.get(key, (None, []))
            if shape != shapes[key] or any(part.offset) or part.length[-1] != part.volume:
                continue
            pairs = list(zip(values, window.flatten().tolist()))
            most = error * max(map(abs, values))
            if any(abs(theirs - ours) > most for theirs, ours in pairs):
                raise spaces.LayoutError(
                    f"The adapter is for another base model: the trainer's {key!r} differs from "
                    f"that in the files of {model.origin!r}. Start the engine from the trainer's "
                    'base model, or publish with lora="merge".'
                )

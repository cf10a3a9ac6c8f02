"""Finds a head that was trained apart from the embedding that the engine's config ties it to.

vLLM passes over such a head without a word, and would serve the embedding in its place.
"""

from __future__ import annotations

import json
from collections.abc import Mapping

import torch

import spaces

_COMPARED_ELEMENTS = 2 << 20


def tied_heads(views: Mapping[str, spaces.RemoteTensor], config: str) -> list[str]:
    """The names of the heads that an engine with this config does not load."""
    settings = json.loads(config)
    settings = (settings.get("text_config") or {}) | settings
    if not settings.get("tie_word_embeddings"):
        return []
    heads = [name for name in views if f".{name}".endswith(".lm_head.weight")]
    # With no embedding beside it, the head is the only copy of both.
    return [head for head in heads if _embeddings(views, head)]


def _embeddings(views: Mapping[str, spaces.RemoteTensor], head: str) -> list[spaces.RemoteTensor]:
    shape = views[head].shape
    return [view for name, view in views.items() if name != head and view.shape == shape]


def check_tied(reader: spaces.Reader, views: Mapping[str, spaces.RemoteTensor], head: str) -> None:
    """Raise unless the head has the values of an embedding."""
    if not any(_same_values(reader, views[head], view) for view in _embeddings(views, head)):
        raise spaces.LayoutError(
            f"The engine's config ties {head!r} to the embedding, but the trainer's values differ. "
            "Start vLLM with tie_word_embeddings=False, or call model.tie_weights() in the trainer."
        )


def _same_values(
    reader: spaces.Reader, one: spaces.RemoteTensor, other: spaces.RemoteTensor
) -> bool:
    step = max(1, _COMPARED_ELEMENTS // one.shape[-1])
    for start in range(0, one.shape[0], step):
        mapping = {"one": one[start : start + step], "other": other[start : start + step]}
        rows = {name: torch.empty(view.shape, device="cpu") for name, view in mapping.items()}
        # One pull, so that both come from one version.
        reader.pull(rows, mapping=mapping, cast=True)
        if not torch.equal(rows["one"], rows["other"]):
            return False
    return True

"""Finds a head that was trained apart from the embedding that the engine's config ties it to.

An engine passes over such a head without a word, and would serve the embedding in its place.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

import spaces

_COMPARED_ELEMENTS = 2 << 20


def setting(config: str, name: str) -> Any:
    """A field of a config.json, which a model of several parts may keep with its text model."""
    settings = json.loads(config)
    return ((settings.get("text_config") or {}) | settings).get(name)


def tied_heads(views: Mapping[str, spaces.RemoteTensor], config: str) -> list[str]:
    """The names of the heads that an engine with this config does not load."""
    if not setting(config, "tie_word_embeddings"):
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
            "Start the engine with tie_word_embeddings=False, or call model.tie_weights() in the "
            "trainer."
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

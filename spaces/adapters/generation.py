"""Gives a transformers model the generation settings that were saved with its weights."""

from __future__ import annotations

import copy
from typing import Any

# These say where a generation config came from, and change nothing that a model generates.
_METADATA = ("_commit_hash", "_from_model_config", "_original_object_hash", "transformers_version")


def merged_settings(model: Any, saved: dict[str, Any]) -> Any:
    """The generation config that a model should have after it loads the `saved` fields.

    Fields that the user has set on the model stay. If the saved fields only repeat the defaults
    from the model's config, nothing changes.
    """
    current = model.generation_config
    kind = type(current)
    try:
        defaults = _fields(kind.from_model_config(model.config))
    except NotImplementedError:
        defaults = _fields(kind())
    try:
        merged = kind.from_dict(dict(saved))
    except (ValueError, TypeError):
        # A model may hold settings that the constructor refuses, and a checkpoint records them.
        merged = kind()
        vars(merged).update(saved)
    if _fields(merged) == defaults:
        return current
    merged._original_object_hash = hash(merged)
    merged.compile_config = current.compile_config
    if _was_edited(current):
        for name, value in _fields(current).items():
            if repr(value) != repr(defaults.get(name)):
                setattr(merged, name, copy.copy(value))
    return merged


def _was_edited(settings: Any) -> bool:
    """Whether the settings differ from the hash that transformers noted when it made them."""
    try:
        return getattr(settings, "_original_object_hash", None) != hash(settings)
    except TypeError:
        # The hash is that of the JSON, and only a user sets what JSON cannot hold.
        return True


def _fields(settings: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(settings).items() if name not in _METADATA}

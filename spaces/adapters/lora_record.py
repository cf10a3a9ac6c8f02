"""What a checkpoint records of a PEFT model, so that it can be exported later without PEFT."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from torch import nn

from spaces.adapters import lora
from spaces.adapters.peft import Adapted, is_adapted
from spaces_core.errors import LayoutError

# The record's name among the config files of the model's prefix.
RECORD = "peft.json"


def record_of(module: nn.Module) -> str | None:
    """The record's text, or None for a module without adapters.

    It has an entry for each kind of export. That is the reason, as text, if there can be none.
    """
    if not is_adapted(module):
        return None
    model = Adapted(module)
    record: dict[str, Any] = {}
    for mode, describe in (("adapter", _adapter), ("merge", _merged)):
        try:
            record[mode] = describe(model)
        except LayoutError as error:
            record[mode] = str(error)
    return json.dumps(record, separators=(",", ":"))


def count_of(adapter: str, keys: Iterable[str]) -> int:
    """How many of the keys name an adapter. A record is one rank's, and others may have more."""
    return sum(f".{adapter}." in f"{key}." for key in keys)


def _adapter(model: Adapted) -> dict[str, Any]:
    name = model.active()
    return {
        "name": name,
        "tensors": count_of(name, model.leaves),
        "config": model.adapter_config(name),
        "keys": model.adapter_keys(name),
    }


def _merged(model: Adapted) -> dict[str, Any]:
    merges = lora.merges_of(model)
    return {"prefix": model.base_stem, "unties": lora.unties(model, merges), "merges": merges}

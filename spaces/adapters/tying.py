"""Ties two weights of a transformers model, or parts them, as `from_pretrained` would."""

from __future__ import annotations

import gc
from typing import Any

from torch import nn
from torch.optim import Optimizer

from spaces.adapters.modules import contents, submodules


def can_replace(root: nn.Module, *weights: object) -> bool:
    """Whether these are plain parameters of a module that FSDP does not manage."""
    is_plain = all(type(weight) is nn.Parameter and not weight.is_meta for weight in weights)
    return is_plain and not contents(root).units


def is_in_training(weight: object) -> bool:
    """Whether an optimizer or DDP has the parameter, and so would not notice its replacement.

    A parameter does not know who uses it, so this searches all objects. Call it rarely.
    """
    for user in gc.get_objects():
        if issubclass(type(user), Optimizer):
            groups = vars(user).get("param_groups", ())
            held = [param for group in groups for param in group["params"]]
        elif issubclass(type(user), nn.parallel.DistributedDataParallel):
            held = list(user.parameters())
        else:
            continue
        if any(param is weight for param in held):
            return True
    return False


def replace_weight(model: Any, key: str, weight: object, tied_to: str | None) -> None:
    """Put `weight` under a key, and tell transformers which key it is now tied to, if any."""
    path, dot, name = key.rpartition(".")
    setattr(dict(submodules(model))[path + dot], name, weight)
    record = getattr(model, "all_tied_weights_keys", {})
    if tied_to is None:
        record.pop(key, None)
    else:
        record[key] = tied_to

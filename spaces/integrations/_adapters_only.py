"""The part of a PEFT model that a checkpoint must hold. The frozen base model is left out."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

import spaces

_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


def changing_names(model: Any) -> tuple[str, ...] | None:
    """The tensors that training changes or PEFT saves. None if the whole model must be saved."""
    adapters = getattr(model, "peft_config", None)
    if not adapters or any(isinstance(part, FullyShardedDataParallel) for part in model.modules()):
        return None
    from peft import get_peft_model_state_dict

    tensors = _tensors(model)
    # PEFT also saves frozen embeddings if they have been resized.
    saved = [get_peft_model_state_dict(model, dict(tensors), name) for name in adapters]
    ids = {id(tensor) for state in saved for tensor in state.values()}
    for part in model.modules():
        if getattr(part, "track_running_stats", False):
            ids.update(map(id, part.buffers()))
    return tuple(
        name
        for name, tensor in tensors.items()
        if tensor.requires_grad or id(tensor) in ids or adapters.keys() & name.split(".")
    )


def with_trained(model: nn.Module, names: Collection[str]) -> tuple[str, ...]:
    """These names, and those of the parameters that have been unfrozen since."""
    known = set(names)
    return tuple(
        name for name, one in _tensors(model).items() if one.requires_grad or name in known
    )


def part_of(model: nn.Module, names: Collection[str]) -> nn.Module:
    """A module that shares these tensors with the model, under the same names."""
    tensors, root = _tensors(model), nn.Module()
    trained = {name for name, tensor in tensors.items() if tensor.requires_grad}
    differing = sorted(trained.difference(names) | set(names).difference(tensors))
    if differing:
        raise spaces.LayoutError(
            f"The checkpoint's adapters are not the model's: only one has {differing[0]!r}. Build "
            "the model with the PEFT config that it was saved with."
        )
    for name in names:
        *steps, last = name.split(".")
        owner, tensor = root, tensors[name]
        for step in steps:
            if step not in vars(owner)["_modules"]:
                # `add_module` would refuse an adapter that has the name of a method, like "train".
                vars(owner)["_modules"][step] = nn.Module()
            owner = vars(owner)["_modules"][step]
        kind = "_parameters" if isinstance(tensor, nn.Parameter) else "_buffers"
        vars(owner)[kind][last] = tensor
    return root


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    for part in model.modules():
        if isinstance(part, FSDPModule):
            # After an evaluation, a module may still hold gathered copies of its parameters.
            part.reshard()
    named = [
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ]
    return {
        ".".join(step for step in name.split(".") if step not in _WRAPPERS): tensor
        for name, tensor in named
    }

"""Finds and runs the code that a user has attached to `load_state_dict`.

Filling the tensors alone would skip that code. The hooks of torch and transformers are left out.
They rename keys and upgrade old versions, and a load does both by itself.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import deepspeed, fsdp1, huggingface
from spaces.adapters.modules import Visited, bare_key, contents, submodules

_NOT_THE_USERS = ("torch.", "transformers.", "spaces.")

_HOOKS = itemgetter(
    "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)


def is_users(function: Any) -> bool:
    """Whether the function, inside torch's wrapper or a `partial`, is the user's own code."""
    function = getattr(function, "hook", function)
    function = getattr(function, "func", function)
    return not (getattr(function, "__module__", None) or "").startswith(_NOT_THE_USERS)


def _has_users(thing: object, attribute: str) -> bool:
    return any(map(is_users, getattr(thing, attribute, {}).values()))


class ModuleHooks:
    """Finds a model's hooks, and runs them by passing the loaded values to `load_state_dict`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # The prefixes of the modules that may look at or change values before they are loaded.
        self.editors = [""] if is_users(type(model).load_state_dict) else []
        has_post_hook = False
        for prefix, module in submodules(model):
            overrides = is_users(type(module)._load_from_state_dict)
            if overrides or _has_users(module, "_load_state_dict_pre_hooks"):
                self.editors.append(prefix)
            has_post_hook |= _has_users(module, "_load_state_dict_post_hooks")
        self.exist = has_post_hook or bool(self.editors)

    def run(
        self,
        staged: Mapping[str, torch.Tensor],
        rewind: Iterable[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        """Call the model's `load_state_dict` with the loaded values, so that its hooks run.

        `staged` has the loaded values that are not in the model yet; all others are in place.
        `rewind` has FSDP1 shards, each with the old values that the hooks should find in it.
        """
        with self._sharded_state_dicts():
            state = self._model.state_dict()
            if staged:
                for key in state:
                    state[key] = staged.get(bare_key(self._model, key), state[key])
            for shard, old in rewind:
                shard.copy_(old)
            self._model.load_state_dict(state)

    def _sharded_state_dicts(self) -> AbstractContextManager[Any]:
        """A block in which FSDP1 uses sharded state dicts, and does not gather the whole model."""
        if not any(adapter is fsdp1 for adapter, _ in contents(self._model).units):
            return nullcontext()
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        return FullyShardedDataParallel.state_dict_type(
            self._model, StateDictType.SHARDED_STATE_DICT
        )


def run_optimizer_hooks(optimizer: Optimizer) -> None:
    """Run the user's load hooks of an optimizer that has just been given its state."""
    overrides = is_users(type(optimizer).load_state_dict)
    if overrides or _has_users(optimizer, "_optimizer_load_state_dict_pre_hooks"):
        optimizer.load_state_dict(optimizer.state_dict())
        return
    # Call these directly, as `load_state_dict` would convert the state to the parameters' dtypes.
    for hook in list(getattr(optimizer, "_optimizer_load_state_dict_post_hooks", {}).values()):
        if is_users(hook):
            hook(optimizer)


def are_plain(visited: Visited) -> bool:
    """Tell quickly that loading a model takes nothing but filling its parameters and buffers.

    The answer is False for any model that may have hooks, extra state or conversions.
    """
    modules = list(map(itemgetter(1), visited))
    if not all(map(_is_plain_class, set(map(type, modules)))):
        return False
    # Few modules have hooks, so those are found by a loop in C.
    for state_hooks, *load_hooks in filter(any, map(_HOOKS, map(vars, modules))):
        if state_hooks or any(is_users(hook) for hooks in load_hooks for hook in hooks.values()):
            return False
    return True


def _is_plain_class(kind: type[nn.Module]) -> bool:
    inherited = ("state_dict", "load_state_dict", "_save_to_state_dict", "get_extra_state")
    return (
        not issubclass(
            kind, (fsdp1.unit_class(), deepspeed.engine_class(), huggingface.model_class())
        )
        and all(getattr(kind, name) is getattr(nn.Module, name) for name in inherited)
        and not is_users(kind._load_from_state_dict)
    )

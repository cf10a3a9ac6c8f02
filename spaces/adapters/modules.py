"""A module's live parameters and buffers, under the names that they have with no wrapper."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from torch import nn

from spaces.adapters import fsdp1
from spaces.adapters.leaves import Leaf, is_instance

# The attributes under which FSDP1, activation checkpointing and torch.compile keep a module.
_WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})


def module_leaves(model: nn.Module, prefix: str = "") -> dict[str, Leaf]:
    """What `state_dict` would list, found without its copies, collectives and hooks."""
    leaves: dict[str, Leaf] = {}
    flattened: fsdp1.Flattened = {}
    for path, module in walk(model, prefix):
        if fsdp1.is_unit(module):
            fsdp1.add_flattened(module, flattened)
        taken = flattened.get(id(module), {})
        for name, leaf in {**module._parameters, **taken}.items():
            if leaf is not None and name != fsdp1.FLAT_PARAMETER:
                leaves[path + name] = leaf
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                leaves[path + name] = buffer
    return leaves


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module after its parents, with the prefix of its keys. A shared one comes twice."""
    yield path, module
    wraps = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    for name, child in module._modules.items():
        if child is not None:
            hidden = name in _WRAPPED or (wraps and name == "module")
            yield from walk(child, path if hidden else f"{path}{name}.")


def warn_of_hidden_state(model: nn.Module) -> None:
    """State that only exists once state_dict() has computed it has no memory to publish."""
    hidden = [
        path.rstrip(".") or type(module).__name__
        for path, module in walk(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
        or is_instance(module, "torch.ao.nn.quantized.modules.utils", "WeightedQuantizedModule")
    ]
    if hidden:
        warnings.warn(
            f"Only parameters and buffers are published. {', '.join(hidden[:5])} also keeps state "
            "that state_dict() computes: save or register that separately.",
            stacklevel=3,
        )

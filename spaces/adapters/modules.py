"""A module's live parameters and buffers, under the names that they have with no wrapper."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from spaces.adapters import deepspeed, fsdp1, fsdp2
from spaces.adapters.leaves import Leaf
from spaces.adapters.shards import is_instance
from spaces_core.documents import too_deep
from spaces_core.wording import first_few, warn

# The attributes under which FSDP1, activation checkpointing and torch.compile keep a module.
WRAPPED = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_FIELDS = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")

Visited = list[tuple[str, nn.Module]]


class ModuleState(NamedTuple):
    """What one walk through a model finds."""

    leaves: dict[str, Leaf]
    # Each module that FSDP or DeepSpeed manages, with its adapter, such as the module `fsdp1`.
    units: list[tuple[ModuleType, nn.Module]]
    # For each module's id, the shards that FSDP keeps in place of its parameters, by name.
    taken: dict[int, dict[str, Any]]

    def prepare_for_writes(self) -> None:
        """Drop FSDP's gathered parameters, which the next forward would use instead of the shards.

        A forward with no backward leaves some of them behind. Dropping them makes no collective.
        """
        for adapter, unit in self.units:
            adapter.drop_gathered(unit)


def contents(
    model: nn.Module, prefix: str = "", visited: Visited | None = None, *, notable: bool = False
) -> ModuleState:
    """Walk through a model. If `visited` is given, each module and its prefix are added to it.

    With `notable`, a module is left out of `visited` if its class is there already, and it has no
    hook for saving or loading.

    This runs at every update and every pull, so it avoids Module's slow attribute lookup.
    """
    leaves, units, taken = found = ModuleState({}, [], {})
    first, second = fsdp1.unit_class(), fsdp2.unit_class()
    special = (first, second, deepspeed.engine_class(), *_DATA_PARALLEL)
    ordinary: set[type] = set()

    def visit(path: str, module: nn.Module) -> None:
        wrapped, fields = WRAPPED, module.__dict__
        if visited is not None and (
            not notable
            or type(module) not in ordinary
            or fields["_state_dict_hooks"]
            or fields["_load_state_dict_pre_hooks"]
            or fields["_load_state_dict_post_hooks"]
        ):
            visited.append((path, module))
        if type(module) not in ordinary:
            if "_parameters" not in fields:
                # A traced module is a proxy.
                fields = {name: getattr(module, name) for name in _FIELDS}
            elif not isinstance(module, special):
                ordinary.add(type(module))
            elif _keeps_module(module):
                wrapped = frozenset({"module"})
            else:
                adapter = fsdp1 if isinstance(module, first) else fsdp2
                adapter.add_hidden(module, taken)
                units.append((adapter, module))
        params = fields["_parameters"]
        if taken:
            params = {**params, **taken.get(id(module), {})}
        for name, leaf in params.items():
            if leaf is not None and name != fsdp1.FLAT_PARAMETER:
                leaves[path + name] = leaf
        if buffers := fields["_buffers"]:
            for name, buffer in buffers.items():
                if buffer is not None and name not in fields["_non_persistent_buffers_set"]:
                    leaves[path + name] = buffer
        if children := fields["_modules"]:
            for name, child in children.items():
                if child is not None:
                    visit(path if name in wrapped else f"{path}{name}.", child)  # noqa: F821

    try:
        visit(prefix, model)
    except RecursionError:
        raise too_deep("The model") from None
    # The function refers to itself, and that cycle would keep the tensors until a collection.
    del visit
    if deepspeed.is_in_use() and deepspeed.add_partitions(model, leaves):
        units.append((deepspeed, model))
    return found


def _keeps_module(wrapper: object) -> bool:
    """Whether this is a wrapper that has the model in its attribute `module`."""
    return isinstance(wrapper, _DATA_PARALLEL) or deepspeed.is_engine(wrapper)


def module_leaves(model: nn.Module, prefix: str = "") -> dict[str, Leaf]:
    """What `state_dict` would list, found without its copies, collectives and hooks."""
    return contents(model, prefix).leaves


def submodules(model: nn.Module) -> Visited:
    """Each module with the prefix of its keys, parents first. A shared module is listed twice."""
    visited: Visited = []
    contents(model, "", visited)
    return visited


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP, FSDP1, activation checkpointing and torch.compile."""
    while True:
        names = {"module"} if _keeps_module(module) else WRAPPED & set(module._modules)
        if not names:
            return module
        module = module.get_submodule(min(names))


def class_of(module: nn.Module) -> type:
    """The class that a module had before fully_shard replaced it."""
    kind = type(module)
    return kind.__bases__[-1] if fsdp2.unit_class() in kind.__bases__ else kind


def broadcasts_buffers(module: nn.Module) -> bool:
    """Whether each forward gives every rank the buffers of rank 0."""
    return isinstance(module, nn.parallel.DistributedDataParallel) and module.broadcast_buffers


def bare_key(model: nn.Module, key: str) -> str:
    """A key of the model's `state_dict`, without the parts that DDP and torch.compile add."""
    node: Any = model
    kept = []
    for step in key.split("."):
        if step not in WRAPPED and not (step == "module" and _keeps_module(node)):
            kept.append(step)
        node = getattr(node, step, None) if isinstance(node, nn.Module) else None
    return ".".join(kept)


def after_lazy_init(model: nn.Module, callback: Callable[[], None]) -> None:
    """Call back once after the first forward, in which FSDP may cast buffers and move shards."""
    units = contents(model).units
    if not units or units[0][0].has_run(units[0][1]):
        return

    def hook(*_: object) -> None:
        handle.remove()
        callback()

    handle = units[0][1].register_forward_hook(torch.compiler.disable(hook))


def warn_of_hidden_state(model: nn.Module) -> None:
    """Warn of state that only `state_dict()` computes, which has no memory to publish."""
    hidden = [
        path.rstrip(".") or type(module).__name__
        for path, module in submodules(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
        or is_instance(module, "torch.ao.nn.quantized.modules.utils", "WeightedQuantizedModule")
    ]
    if hidden:
        warn(
            f"Only parameters and buffers are published. {first_few(hidden, 5)} also keeps state "
            "that state_dict() computes: save or register that separately."
        )

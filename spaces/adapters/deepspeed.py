"""DeepSpeed's engines, and the partitions that ZeRO-3 keeps in place of a module's parameters.

Nothing here imports DeepSpeed or makes a collective. For `modules.contents`, this module is an
adapter like `fsdp1` and `fsdp2`, whose one unit is the whole model.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn

from spaces.adapters.deepspeed_masters import masters_of, refusal
from spaces.adapters.shards import FlatShard, loaded_class
from spaces_core.errors import LayoutError

_ENGINE = "deepspeed.runtime.engine"
_engines: WeakSet[Any] = WeakSet()
# The storages of empty tensors that were found not to be ZeRO-3's.
_really_empty: WeakSet[torch.UntypedStorage] = WeakSet()


def engine_class() -> Any:
    return loaded_class(_ENGINE, "DeepSpeedEngine")


def is_engine(thing: object) -> bool:
    return isinstance(thing, engine_class())


def is_in_use() -> bool:
    """Other libraries import DeepSpeed on sight, but only its users start its communication."""
    return getattr(sys.modules.get("deepspeed.comm.comm"), "cdb", None) is not None


def inside(thing: Any) -> Any:
    """An engine's module. Anything else is returned as it is."""
    return thing.module if is_engine(thing) else thing


def check(engine: Any) -> None:
    """Refuse an engine whose ranks keep different weights under one name."""
    if engine.pipeline_parallelism:
        raise refusal("pipeline parallelism")
    if engine.has_moe_layers:
        raise refusal("expert parallelism")
    if engine.mp_world_size > 1 or engine.autotp_size() > 1:
        raise refusal("tensor parallelism")


def engines_of(model: nn.Module, params: Collection[Any] | None = None) -> list[Any]:
    """The engines that have any of a model's parameters, even if the model is a part of theirs."""
    if not is_in_use():
        return []
    # An engine leaves a hook on its module, which spares the search and survives `gc.freeze`.
    for hook in vars(inside(model)).get("_forward_pre_hooks", {}).values():
        if getattr(hook, "__module__", None) == _ENGINE:
            _engines.update(filter(is_engine, (c.cell_contents for c in hook.__closure__ or ())))
    found = [engine for engine in _engines if engine.module is inside(model)]
    if not found:
        own = set(map(id, model.parameters() if params is None else params))
        found = [one for one in all_engines() if not own.isdisjoint(map(id, one.param_names))]
    return [engine for engine in found if not vars(engine).get("_destroyed")]


def all_engines() -> list[Any]:
    """The engines of this process. The first call searches all objects, in about 0.2 s."""
    if is_in_use() and engine_class():
        _collect_engines()
    return list(_engines)


@cache
def _collect_engines() -> None:
    kind = engine_class()
    construct = kind.__init__

    @wraps(construct)
    def construct_and_note(engine: Any, *arguments: Any, **options: Any) -> None:
        construct(engine, *arguments, **options)
        _engines.add(engine)

    kind.__init__ = construct_and_note
    engines = (thing for thing in gc.get_objects() if issubclass(type(thing), kind))
    _engines.update(engine for engine in engines if "param_names" in vars(engine))


def add_partitions(model: nn.Module, leaves: dict[str, Any]) -> bool:
    """Put this rank's range in place of each of ZeRO-3's parameters, even a gathered one.

    Returns whether DeepSpeed manages any of the model.
    """
    engines = engines_of(model, leaves.values())
    for engine in engines:
        check(engine)
    ranges: dict[int, FlatShard] = {}
    rank_in = cache(dist.get_rank)
    for name, leaf in leaves.items():
        if _is_partitioned(leaf):
            if id(leaf) not in ranges:
                ranges[id(leaf)] = _partition(leaf, rank_in(leaf.ds_process_group))
            leaves[name] = ranges[id(leaf)]
    return bool(engines or ranges)


def _is_partitioned(leaf: object) -> bool:
    return getattr(leaf, "__dict__", {}).get("ds_tensor") is not None


def _partition(param: Any, rank: int) -> FlatShard:
    part = param.ds_tensor
    if part.final_location == "nvme":
        raise refusal("NVMe offload")
    if hasattr(part, "ds_quant_scale"):
        raise refusal("zero_quantized_nontrainable_weights")
    if part.numel() != part.ds_numel:
        raise refusal("offload_states()", "Call reload_states() first.")
    start = min(rank * part.ds_numel, param.ds_numel)
    length = min(part.ds_numel, param.ds_numel - start)
    return FlatShard(tuple(param.ds_shape), start, length, part, 0)


def whole_shape(tensor: torch.Tensor) -> torch.Size:
    """A tensor's shape, which under ZeRO-3 is not the one that it shows."""
    shape: torch.Size = getattr(tensor, "ds_shape", tensor.shape)
    return shape


def kept_tensor(param: Any) -> torch.Tensor:
    """The tensor in which a parameter's values stay between steps."""
    tensor: torch.Tensor = param.ds_tensor if _is_partitioned(param) else param
    return tensor


def groups_sharing(model: nn.Module) -> set[Any]:
    """The process groups over which ZeRO-3 divides a model's parameters."""
    params: list[Any] = list(filter(_is_partitioned, model.parameters()))
    return {param.ds_process_group or dist.group.WORLD for param in params}


def refuse_placeholder(tensor: torch.Tensor, label: str) -> None:
    """Given a tensor of shape [0], raise if it stands for a parameter of ZeRO-3.

    `state_dict` detaches the parameters, so only the storage tells where such a tensor came from.
    """
    if not is_in_use() or tensor.untyped_storage() in _really_empty:
        return
    storage = tensor.untyped_storage()
    params = (thing for thing in gc.get_objects() if issubclass(type(thing), nn.Parameter))
    known = (param for engine in _engines for param in engine.param_names)
    for found in ([tensor], known, params):
        if any(_is_partitioned(one) and one.untyped_storage() is storage for one in found):
            raise LayoutError(
                f"{label} is the empty tensor that DeepSpeed's ZeRO-3 leaves in place of a "
                "parameter. Pass the engine or its module, and not a state dict or a parameter."
            )
    _really_empty.add(storage)


def has_run(model: nn.Module) -> bool:
    return True


def drop_gathered(model: nn.Module) -> None:
    """Make sure that no other copy of the weights will hide or undo a write to them."""
    for engine in engines_of(model):
        masters = masters_of(engine.optimizer)
        if masters is not None:
            masters.expect_new_weights()
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        if hasattr(offload, "partition_all_parameters"):
            # This also waits for the gathers that were started ahead of their use.
            offload.partition_all_parameters()
    params: list[Any] = list(filter(_is_partitioned, model.parameters()))
    for param in params:
        if param.ds_status.name != "NOT_AVAILABLE":
            param.partition()
        param.ds_secondary_tensor = None


def take_new_weights(model: nn.Module) -> None:
    """Bring the masters up to date with the writes that `drop_gathered` has announced."""
    for engine in engines_of(model):
        masters = masters_of(engine.optimizer)
        if masters is not None:
            masters.take_new_weights()

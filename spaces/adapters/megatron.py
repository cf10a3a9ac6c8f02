"""Refuses Megatron's own objects where they would pass for whole. It never imports Megatron."""

from __future__ import annotations

from torch import nn

from spaces.adapters.shards import is_instance, loaded_class
from spaces_core.errors import LayoutError

_CURE = "Use spaces.integrations.megatron.MegatronState(model, optimizer) in its place."
_KINDS = ("tensor", "pipeline", "expert")


def refuse_split_model(model: nn.Module) -> None:
    """Each rank has its own share of such a model as plain tensors, under the same names."""
    config_class = loaded_class("megatron.core.model_parallel_config", "ModelParallelConfig")
    if not config_class:
        return
    for module in model.modules():
        config = vars(module).get("config")
        if isinstance(config, config_class):
            for kind in _KINDS:
                if getattr(config, f"{kind}_model_parallel_size") > 1:
                    raise LayoutError(
                        f"Megatron has split this {type(module).__name__} by {kind} parallelism, "
                        f"so one rank's share would be taken for the whole model. {_CURE}"
                    )


def refuse_distributed_optimizer(node: object) -> None:
    module = "megatron.core.optimizer"
    if is_instance(node, module, "MegatronOptimizer"):
        parts = vars(node).get("chained_optimizers", [node])
        if any(is_instance(part, module, "DistributedOptimizer") for part in parts):
            raise LayoutError(
                "The state dict of Megatron's distributed optimizer has neither the moments nor "
                f"the master weights. {_CURE}"
            )

"""A checkpoint engine that takes FSDP's shards where they lie, and gathers nothing.

verl shows its training engine only to the backend that is called `delta_sharded`. So this module
takes over that name, in the jobs whose config names the module.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from spaces.adapters import lora, modules
from spaces.adapters.peft import Adapted
from spaces.integrations.verl import SpacesEngine, Weights, unmerged_lora

# isort: split
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.model import convert_weight_keys

__all__ = ["ShardedSpacesEngine"]


class ShardedSpacesEngine(SpacesEngine):
    """`SpacesEngine`, except that each rank under FSDP or FSDP2 publishes its own shards.

    verl's other training engines, and quantization-aware training, convert the weights as they
    gather them. Their tensors move as with `SpacesEngine`.
    """

    def _publish(self, engine: Any) -> dict[str, Any]:
        config = engine.engine_config
        is_quantized = getattr(getattr(config, "qat", None), "enable", False)
        if config.strategy not in ("fsdp", "fsdp2") or is_quantized:
            return super()._publish(engine.get_per_tensor_param()[0])
        model, space, version = engine.module, self._space, self._version
        plain = getattr(model, "_fsdp_wrapped_module", model)
        if not hasattr(plain, "peft_config"):
            space.snapshot(model, dtype=self._dtype, version=version)
            keys = list(modules.module_leaves(model, ""))
        elif engine.model_config.lora.get("merge", False):
            space.snapshot(model, dtype=self._dtype, version=version, lora="merge")
            keys = list(lora.merges_of(Adapted(model)))
        else:
            raise unmerged_lora()
        names = convert_weight_keys({key: key for key in keys}, plain)
        return {"names": names, "model_type": engine.model_config.hf_config.model_type}

    def _converted(
        self, weights: Weights, contents: dict[str, Any]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Split fused experts, as verl does after its own gather."""
        if "model_type" not in contents:
            yield from weights
            return
        # This import is slow, and rollout workers need it for nothing else.
        from verl.workers.engine.fsdp.utils import unfuse_moe_params

        yield from unfuse_moe_params(weights, contents["model_type"])


CheckpointEngineRegistry.register("delta_sharded")(ShardedSpacesEngine)

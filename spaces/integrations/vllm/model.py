"""One vLLM worker's model, as the shared code sees it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
import vllm
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from spaces.integrations._engines.model import Model, Place, Plan, Spec, Weights

_log = init_logger("vllm.tensor_spaces")
# These leave a weight as it was loaded, unless they change its shape.
_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")


def _plain(name: str) -> str:
    """A parameter's name without the wrappers that LoRA adds."""
    return name.replace(".base_layer.", ".")


def _is_as_loaded(layer: Any, name: str, blank: torch.Tensor) -> bool:
    method, live = getattr(layer, "quant_method", None), getattr(layer, name, None)
    if live is None or (method is not None and type(method).__name__ not in _PLAIN_METHODS):
        return False
    return bool((live.shape, live.dtype) == (blank.shape, blank.dtype))


class VllmModel(Model):
    def __init__(self, module: Any, config: Any, device: torch.device) -> None:
        self._module, self._settings = module, config.model_config
        settings, group = self._settings, get_world_group()
        self.config, self.device = settings.hf_config.to_json_string(), device
        self.group = group.cpu_group if group.world_size > 1 else None
        self.origin, self.revision = settings.model, settings.revision
        self.has_lora, self.can_sleep = config.lora_config is not None, settings.enable_sleep_mode
        self.quantizes = settings.quantization is not None
        self.fused = {**self.fused, **(getattr(module, "packed_modules_mapping", None) or {})}
        mapper = getattr(module, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        # For each parameter that a checkpoint fills, its module and how that has first made it.
        # This leaves out the parameters that vLLM derives after loading.
        self._made = {
            _plain(f"{path}.{name}".lstrip(".")): (layer, name, blank)
            for path, layer in module.named_modules(remove_duplicate=False)
            for name, blank in get_layerwise_info(layer).restore_metadata[0].items()
        }
        # This is found now, since an update gives every parameter its first shape again.
        self._as_loaded = {key for key, made in self._made.items() if _is_as_loaded(*made)}
        # The tensors for which `_plan` was made.
        self._tensors: object = None
        self._plan: Plan = {}
        self._planned: set[str] = set()

    def parameters(self) -> dict[str, torch.Tensor]:
        found = {key: getattr(layer, name, None) for key, (layer, name, _) in self._made.items()}
        return {key: live for key, live in found.items() if isinstance(live, torch.nn.Parameter)}

    def load(self, weights: Weights) -> Iterable[str] | None:
        loaded = self._module.load_weights(weights)
        return None if loaded is None else map(_plain, loaded)

    def begin(self) -> None:
        start_reload(self._module)

    def plan(self, tensors: Mapping[str, Spec]) -> Plan:
        if tensors is not self._tensors:
            self._plan, self._tensors = self._trace(tensors), tensors
            self._planned = {place.parameter for one in self._plan.values() for place in one}
        for name in self._planned:
            mark_loaded(self._module, name)
        return self._plan

    def finish(self) -> None:
        finish_reload(self._module, self._settings, self.device)
        if self.device.type == "cpu" and vllm.__version__.partition("+")[0] == "0.35.0":
            # That release packs a CPU's experts for their kernel only at the start.
            for layer in self._module.modules():
                kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
                if kernel and type(kernel.fused_experts).__name__.endswith("CPUUnquantizedExperts"):
                    kernel.fused_experts.process_weights_after_loading(layer)

    def abandon(self) -> None:
        """End a failed layerwise reload, or its tensors would mix with the next version's."""
        if not reloads_directly(self._module):
            # A layer that has got nothing is given its old tensors back, which cannot fail.
            for info in map(get_layerwise_info, self._module.modules()):
                info.loaded_weights.clear()
                info.load_numel = 0
            with suppress(Exception):
                finish_reload(self._module, self._settings, self.device)

    def plan_at_rest(self, tensors: Mapping[str, Spec]) -> Plan:
        """vLLM traces only inside a reload, whose end would repack the weights a second time."""
        if self.quantizes or any(map(self.is_repacked, self.parameters())):
            return {}
        self._module._direct_reload_begun = True  # noqa: SLF001
        try:
            return self._trace(tensors)
        finally:
            del self._module._direct_reload_begun  # noqa: SLF001

    def is_repacked(self, parameter: str) -> bool:
        return parameter not in self._as_loaded

    def is_kept(self, parameter: str) -> bool:
        patterns = self._settings.sleep_preserve_parameter_names
        # Under LoRA, the patterns are for the wrapped names.
        return any(fnmatchcase(parameter, _plain(pattern)) for pattern in patterns)

    def is_fp8(self, parameter: str, live: torch.Tensor) -> bool:
        return super().is_fp8(parameter, self._made[parameter][2])

    def renamed(self, name: str) -> str:
        names: list[str] = self._mapper.apply_list([name]) if self._mapper else []
        return names[0] if names else name

    def _trace(self, tensors: Mapping[str, Spec]) -> Plan:
        metas = [ParamMeta(name, dtype, shape) for name, (shape, dtype) in tensors.items()]
        try:
            traced = plan_loads(self._module, metas)
        except RuntimeError as error:
            _log.info("Whole tensors will go through load_weights: %s", error)
            return {}
        return {
            name: [
                Place(
                    tuple(slice(start, stop) for start, stop in box),
                    tensor,
                    _plain(f"{write.module}.{write.tensor}".lstrip(".")),
                )
                for (box, tensor), write in zip(places, traced.entries[name].writes)
            ]
            for name, places in traced.dests.items()
        }

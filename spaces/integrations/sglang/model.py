"""One scheduler's share of an SGLang model. Its load plan comes from a rehearsal of its loader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from sglang.srt.layers.quantization import unquant
from sglang.srt.lora.layers import BaseLayerWithLoRA
from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights
from sglang.srt.runtime_context import get_exec, get_lora, get_parallel
from torch import nn

import spaces
from spaces.adapters.loaders import Rehearsal, layout_of, rehearse
from spaces.integrations._engines.model import Model, Place, Plan, Spec, Weights
from spaces.integrations.sglang.layouts import (
    Staging,
    built,
    is_rebuilt,
    own_parameters,
)
from spaces_core.wording import abbreviate

# The scales of the KV cache, which few checkpoints have.
_OPTIONAL = (".k_scale", ".v_scale", ".q_scale", ".prob_scale")


class SGLangModel(Model):
    plans_first_load = True

    def __init__(self, module: Any, config: Any, device: Any, *, is_loaded: bool = True) -> None:
        self._module, self.dtype, self.origin = module, config.dtype, config.model_path
        self.config, self.has_lora = config.hf_config.to_json_string(), bool(get_lora().enable_lora)
        self.device = torch.empty(0, device=device).device
        workers = get_parallel().tp_group
        self.group = workers.cpu_group if workers.world_size > 1 else None
        self.can_sleep = get_exec().features.enable_memory_saver
        is_stored = getattr(config.hf_config, "quantization_config", None) is not None
        self._is_quantized = config.quantization is not None
        self.quantizes = self._is_quantized and not is_stored
        # If it is not, the load format processes the weights after `finish`.
        self.is_loaded = is_loaded
        # Why SGLang allows no update of this model, if it allows none.
        self.rejection: str | None = None
        self._wrappers = [
            (parent, name, child)
            for parent in module.modules()
            for name, child in parent.named_children()
            if isinstance(child, BaseLayerWithLoRA)
        ]
        with self._unwrapped():
            self._modules: dict[str, nn.Module] = dict(module.named_modules(remove_duplicate=False))
        rebuilt = {one for one in self._modules.values() if is_rebuilt(one)}
        self._stagings = {one: Staging(one, self.device) for one in rebuilt}
        self._holders = {f"{path}.".lstrip("."): m for path, m in self._modules.items() if built(m)}
        # The last rehearsal, and the tensors for which it was made.
        self._rehearsal, self._rehearsed = Rehearsal(), object()
        # The last plan, and the memory for which it was made.
        self._plan: tuple[object, Plan] | None = None

    def parameters(self) -> Mapping[str, torch.Tensor]:
        """Of a quantized model, it also gives those that SGLang derives after a load."""
        return {
            path + name: parameter
            for path, module in self._holders.items()
            for name, parameter in own_parameters(module).items()
            if self._is_quantized or name in built(module)
        }

    def is_fp8(self, parameter: str, live: torch.Tensor) -> bool:
        path, _, name = parameter.rpartition(".")
        as_built = built(self._modules[path]).get(name)
        return as_built is not None and super().is_fp8(parameter, as_built.first)

    def is_kept(self, parameter: str) -> bool:
        return parameter.endswith(_OPTIONAL)

    def is_repacked(self, parameter: str) -> bool:
        """Some methods shuffle a weight in its own memory, so only the known ones are trusted."""
        module = self._modules[parameter.rpartition(".")[0]]
        method = getattr(module, "quant_method", None)
        if module in self._stagings:
            return True
        if isinstance(method, unquant.UnquantizedFusedMoEMethod):
            is_shuffled = getattr(module.w13_weight, "is_shuffled", False)
            is_plain = not (is_shuffled or method.w13_swiglu_interleaved)
            return not (is_plain and self.device.type in ("cpu", "cuda"))
        plain = unquant.UnquantizedLinearMethod, unquant.UnquantizedEmbeddingMethod
        return method is not None and type(method) not in plain

    def rehearse(self, tensors: Mapping[str, Spec]) -> None:
        if self.rejection is not None:
            raise spaces.SettingError(self.rejection)
        # The load balancer moves experts between the workers.
        if tensors is self._rehearsed and not get_exec().moe.enable_eplb:
            return
        self._drop_halves()
        try:
            with self._unwrapped(), self._as_built(), self._without_post_load():
                found = rehearse(self._module, self._module.load_weights, tensors)
                if found.filled is not None:
                    self._check_filled(found.filled)
        finally:
            self._drop_halves()
        self._rehearsal, self._rehearsed, self._plan = found, tensors, None

    def _check_filled(self, filled: set[str]) -> None:
        parameters = self.parameters()
        tied = {id(parameters.get(name)) for name in filled}
        missing = [
            name
            for name, parameter in parameters.items()
            if id(parameter) not in tied and parameter.numel() and not self.is_kept(name)
            # A quantized model has parameters that no checkpoint holds.
            if not self._is_quantized or name.endswith(("weight", "bias", "_scale_inv"))
        ]
        if missing:
            raise spaces.TensorNotFoundError(
                f"The space has no weights for {abbreviate(missing)}. Check `prefix` and `exclude`."
            )

    def begin(self) -> None:
        if not self.is_loaded:
            return
        before = {one: _layouts(one) for one in self._stagings}
        DefaultModelLoader.restore_weights_before_loading(self._module, self.device)
        for module, staging in self._stagings.items():
            # SGLang undoes some layouts by itself.
            if _layouts(module) == before[module]:
                staging.enter(on_meta=False)

    def plan(self, tensors: Mapping[str, Spec]) -> Plan:
        assert tensors is self._rehearsed
        owners = self._owners()
        memory = [owner.data_ptr() for owner in owners.values()]
        if self._plan is None or self._plan[0] != memory:
            self._plan = memory, self._places(owners)
        for region in self._rehearsal.zeros:
            region.of(owners[region.owner]).zero_()
        return self._plan[1]

    def plan_at_rest(self, tensors: Mapping[str, Spec]) -> Plan:
        self.rehearse(tensors)
        with self._as_built():
            return self._places(self._owners())

    def _owners(self) -> dict[str, torch.Tensor]:
        """The parameters and the buffers that the plan writes, as they are now."""
        owners, layouts = {}, self._rehearsal.layouts
        for name in layouts:
            path, _, attribute = name.rpartition(".")
            owners[name] = owner = getattr(self._modules[path], attribute)
            if layout_of(owner) != layouts[name]:
                raise spaces.LayoutError(f"SGLang has changed the layout of {name!r}. Restart it.")
        return owners

    def _places(self, owners: Mapping[str, torch.Tensor]) -> Plan:
        return {
            name: [
                Place(
                    tuple(slice(start, start + length) for start, length in zip(*box)),
                    region.of(owners[region.owner]),
                    region.owner,
                )
                for box, region in copies
            ]
            for name, copies in self._rehearsal.copies.items()
        }

    def load(self, weights: Weights) -> Iterable[str] | None:
        with ExitStack() as stack:
            stack.enter_context(self._unwrapped())
            if self._rehearsal.filled is not None:
                stack.enter_context(self._without_post_load())
            self._module.load_weights(weights)
        if halves := self._drop_halves():
            raise spaces.TensorNotFoundError(f"The space has half of {abbreviate(halves)}.")
        filled = self._rehearsal.filled
        return None if filled is None else filled - self._rehearsal.layouts.keys()

    def finish(self) -> None:
        try:
            if self._rehearsal.filled is not None:
                if self._rehearsal.sets_attributes and not self.is_loaded:
                    self.load(iter(()))
                with self._unwrapped():
                    post_load_weights(self._module)
            if self.is_loaded:
                DefaultModelLoader.postprocess_weights(self._module, self.device)
            for staging in self._stagings.values():
                staging.keep()
        finally:
            self.abandon()
        # A failed update from disk sets this, which stops the model from running.
        vars(self._module).pop("_weights_invalid_error", None)

    def abandon(self) -> None:
        for staging in self._stagings.values():
            staging.leave()

    def _drop_halves(self) -> list[str]:
        """A loader that joins two tensors keeps the first until it gets the second."""
        modules: set[Any] = set(self._modules.values())
        holders = (one for one in modules if hasattr(one, "discard_pending_weight_halves"))
        return list(chain(*(one.discard_pending_weight_halves() for one in holders)))

    @contextmanager
    def _unwrapped(self) -> Iterator[None]:
        """The loader does not know the names that LoRA's wrappers give to the parameters."""
        try:
            for parent, name, wrapper in self._wrappers:
                setattr(parent, name, wrapper.base_layer)
            yield
        finally:
            for parent, name, wrapper in self._wrappers:
                setattr(parent, name, wrapper)

    @contextmanager
    def _as_built(self) -> Iterator[None]:
        """Between updates, give the rebuilt modules their first layout, with no memory."""
        try:
            for staging in self._stagings.values():
                staging.enter(on_meta=True)
            yield
        finally:
            self.abandon()

    @contextmanager
    def _without_post_load(self) -> Iterator[None]:
        """It derives tensors from the weights, so `finish` runs it once all of them are there."""
        if not hasattr(self._module, "post_load_weights"):
            yield
            return
        self._module.post_load_weights = lambda *_, **__: None
        try:
            yield
        finally:
            del self._module.post_load_weights


def _layouts(module: nn.Module) -> list[object]:
    return [(id(one), layout_of(one)) for one in own_parameters(module).values()]

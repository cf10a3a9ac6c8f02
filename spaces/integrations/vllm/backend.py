"""The classes that vLLM calls in each worker."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import spaces
from spaces.integrations import _require
from spaces.integrations.vllm.connection import Slices, TrainerConnection, Weights
from spaces.integrations.vllm.drivers import NAME, PREPARE, VERSION

_require("vllm", "0.35")

import vllm
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import ParamMeta, WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.reload import finish_reload, plan_loads, start_reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded, reloads_directly
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.v1.worker.worker_base import WorkerBase

_log = init_logger("vllm.tensor_spaces")


class _Plan(NamedTuple):
    # What goes straight into the model's memory, and the names of the parameters that it fills.
    slices: Slices
    planned: set[str]
    # What goes through the model's `load_weights`.
    whole: Mapping[str, spaces.RemoteTensor]


_PULL_OPTIONS = ("version", "min_version", "timeout")
# The loader and the backend of one worker share their connection and their settings.
_trainer = TrainerConnection()
_is_registered = False


def register() -> None:
    global _is_registered
    if not _is_registered:
        WeightTransferEngineFactory.register_engine(NAME, TransferBackend)
        register_model_loader(NAME)(SpaceLoader)
        setattr(WorkerBase, PREPARE, _prepare)
        setattr(WorkerBase, VERSION, lambda worker: _trainer.version)
    _is_registered = True


def _prepare(worker: Any, info: str) -> dict[str, Any]:
    """Reach the trainer, and end an update whose caller has gone away. It never raises."""
    try:
        if not isinstance(worker.weight_transfer_engine, TransferBackend):
            raise spaces.SettingError(f"Start it with the weight transfer backend {NAME!r}.")
        with suppress(Exception):
            worker.finish_weight_update()
        return {"newest": _reach(json.loads(info), worker.model_config).newest, "error": None}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _together(step: Callable[[], Any]) -> Any:
    """Run a step in every worker. If it fails in one, all raise, so that none waits for ever."""
    result, failure, group = None, None, get_world_group().cpu_group
    try:
        result = step()
    except Exception as error:
        failure = error
    causes: list[str | None] = [None] * dist.get_world_size(group)
    dist.all_gather_object(causes, failure and f"{type(failure).__name__}: {failure}", group)
    if failure is not None:
        raise failure
    for rank, cause in enumerate(causes):
        if cause is not None:
            raise spaces.SpacesError(f"On vLLM's worker {rank}: {cause}")
    return result


class _Reached(NamedTuple):
    views: dict[str, spaces.RemoteTensor]
    # The arguments that apply to this one update only.
    options: dict[str, Any]
    newest: int


def _reach(info: Mapping[str, Any], config: Any) -> _Reached:
    """Apply the settings, and wait for the trainer. If that fails, the old settings come back."""
    given, before = dict(info), asdict(_trainer.settings)
    options = {name: given.pop(name) for name in _PULL_OPTIONS if name in given}

    def find() -> _Reached:
        _trainer.configure(given)
        if _trainer.settings.relay and config.enable_sleep_mode:
            raise spaces.SettingError(
                "A relay reads its weights whenever a follower asks, and sleep mode unmaps them. "
                "Leave out one of the two."
            )
        least = max(operator.index(options.get(name) or 0) for name in ("version", "min_version"))
        newest = _trainer.await_version(least, options.get("timeout"))
        return _Reached(_trainer.views(config.hf_config.to_json_string()), options, newest)

    try:
        reached: _Reached = _together(find)
    except Exception:
        _trainer.configure(before)
        raise
    return reached


def _memories(model: Any) -> dict[str, int]:
    """For each parameter that a checkpoint must fill, a number that is equal for tied ones.

    It leaves out the parameters that vLLM derives after loading. Call it before any reload, since a
    layerwise one unties the tied parameters.
    """
    made = {
        ".".join(filter(None, (path, name)))
        for path, module in model.named_modules(remove_duplicate=False)
        for name in get_layerwise_info(module).restore_metadata[0]
    }
    return {
        n: id(param) for n, param in model.named_parameters(remove_duplicate=False) if n in made
    }


def _fill(
    model: Any, config: Any, params: Mapping[str, int], plan: _Plan, options: Mapping[str, Any]
) -> int:
    """Bring the model to one version, and give its number. Raises if a parameter got no weights."""
    slices, planned, whole = plan
    reports: list[Iterable[str] | None] = [planned]

    def load(weights: Weights) -> None:
        reports.append(model.load_weights(weights))

    group = get_world_group()
    shared = group.cpu_group if group.world_size > 1 else None
    pulled = _trainer.pull(slices, whole, load, group=shared, **options)
    moved = pulled.bytes_by_route, pulled.wire_bytes, len(whole)
    _log.info("Filled %s in place with %d bytes on the wire, and loaded %d whole tensors.", *moved)
    # A quantized model has parameters that no checkpoint holds.
    if config.quantization is None and None not in reports:
        filled = {params.get(name) for report in reports for name in report or ()}
        if missing := [name for name, memory in params.items() if memory not in filled]:
            raise spaces.TensorNotFoundError(
                f"The space has no weights for {missing[:8]} under the prefix "
                f"{_trainer.settings.prefix!r}. Check `prefix` and `exclude`."
            )
    return pulled.version


class SpaceLoader(BaseModelLoader):  # type: ignore[misc]
    """The load format. vLLM makes no plan for a first load, so each worker reads whole tensors."""

    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        if model_config.runner_type == "draft":
            raise spaces.SettingError("Give the draft model files, through `draft_load_config`.")
        views, options, _ = _reach(self.load_config.model_loader_extra_config or {}, model_config)
        fill = partial(
            _fill, model, model_config, _memories(model), _Plan({}, set(), views), options
        )
        _trainer.version = _together(fill)
        _log.info("Loaded version %d of the space.", _trainer.version)


class TransferBackend(WeightTransferEngine):  # type: ignore[misc]
    """The weight transfer backend. vLLM calls start, update and finish in every worker."""

    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The views for which `_plan` was made.
        self._views: object = None
        self._plan = _Plan({}, set(), {})
        self._is_reloading = False
        self._params = _memories(self.model)
        # The version that the update has brought, or why it has not.
        self._outcome: int | Exception = 0

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        try:
            _trainer.configure(init_info)
        except Exception as error:
            self._raise_once(error)

    def start_weight_update(self) -> None:
        """The model is left alone until the trainer has been reached."""
        self._outcome = spaces.SettingError("Call update_weights before finish_weight_update.")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """A pull's copies have ended when it returns, so no device is synchronised."""
        self.receive_weights(update_info)

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        """A failure is kept for `finish_weight_update`, so all workers end the update alike."""
        try:
            views, options, _ = _reach(update_info, self.model_config)
            _trainer.version = None
            plan = _together(partial(self._begin, views))
            fill = partial(_fill, self.model, self.model_config, self._params, plan, options)
            self._outcome = _together(fill)
        except Exception as error:
            _log.error("The update has failed: %s", error)
            self._outcome = error

    def finish_weight_update(self) -> None:
        try:
            if isinstance(self._outcome, Exception):
                self._drop_half_loaded_layers()
                raise self._outcome
            self._is_reloading = False
            _together(self._finish)
        except Exception as error:
            self._raise_once(error)
        else:
            _trainer.version = self._outcome
            _log.info("Updated to version %d of the space.", self._outcome)

    def _raise_once(self, error: Exception) -> None:
        """Raise only in the last worker that answers each caller.

        vLLM reads no answers after the first error, and would take them for the next call's.
        """
        config = self.parallel_config
        has_own_caller = config.distributed_executor_backend == "external_launcher"
        if has_own_caller or (get_world_group().rank + 1) % config.world_size == 0:
            advice = (
                "" if isinstance(error, spaces.SpacesError) else " Check `prefix` and `exclude`."
            )
            raise spaces.SpacesError(f"{type(error).__name__}: {error}{advice}") from error

    def shutdown(self) -> None:
        _trainer.close()

    def _begin(self, views: dict[str, spaces.RemoteTensor]) -> _Plan:
        self._drop_half_loaded_layers()
        start_reload(self.model)
        self._is_reloading = True
        if views is not self._views:
            self._plan, self._views = _make_plan(self.model, views), views
        for name in self._plan.planned:
            mark_loaded(self.model, name)
        return self._plan

    def _finish(self) -> None:
        finish_reload(self.model, self.model_config, self.device)
        if self.device.type == "cpu" and vllm.__version__.partition("+")[0] == "0.35.0":
            # That release packs a CPU's experts for their kernel only at the start.
            for layer in self.model.modules():
                kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
                if kernel and type(kernel.fused_experts).__name__.endswith("CPUUnquantizedExperts"):
                    kernel.fused_experts.process_weights_after_loading(layer)

    def _drop_half_loaded_layers(self) -> None:
        """End a failed layerwise reload, or its tensors would mix with the next version's."""
        if self._is_reloading and not reloads_directly(self.model):
            with suppress(Exception):
                finish_reload(self.model, self.model_config, self.device)
        self._is_reloading = False


def _make_plan(model: Any, views: dict[str, spaces.RemoteTensor]) -> _Plan:
    try:
        plan = plan_loads(model, [ParamMeta(n, v.dtype, tuple(v.shape)) for n, v in views.items()])
    except RuntimeError as error:
        _log.info("Whole tensors will go through load_weights: %s", error)
        return _Plan({}, set(), views)
    slices, whole, planned = {}, {}, set[str]()
    for name, view in views.items():
        places = plan.get_dest(name)
        if places is None:
            whole[name] = view
            continue
        for index, (box, tensor) in enumerate(places):
            part = view[tuple(slice(start, stop) for start, stop in box)]
            slices[f"{name}#{index}"] = _alike(tensor, part)
        for write in plan.entries[name].writes:
            planned.add(".".join(filter(None, (write.module, write.tensor))))
    return _Plan(slices, planned, whole)


def _alike(
    tensor: torch.Tensor, view: spaces.RemoteTensor
) -> tuple[torch.Tensor, spaces.RemoteTensor]:
    """Give both one shape. Reshaping the view cuts it into rows, so that is the second choice."""
    try:
        return tensor.view(view.shape), view
    except RuntimeError:
        return tensor, view.reshape(tensor.shape)

"""The hooks in SGLang's processes: the server's front, its schedulers, and the load format.

SGLang's own session of `begin_weight_update` and `end_weight_update` is not used. It lets requests
in between its steps, changes the weights' layout before anything can be refused, and carries no
reply. So the hooks take the `plugin_weight_update` requests that have our name, and pass on all
others.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

import spaces
from spaces.integrations import _require
from spaces.integrations._engines.driver import NAME
from spaces.integrations._engines.worker import Worker

_require("sglang", "1.0")

from sglang.srt.managers import io_struct
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel, is_control_broadcast_local
from sglang.srt.server_args import add_load_format_choices

from spaces.integrations.sglang.layouts import remember_layouts
from spaces.integrations.sglang.model import SGLangModel

_FRONT = "managers.tokenizer_control_mixin.TokenizerControlMixin"
_SCHEDULER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"

# The load format and the updates of one scheduler share it.
_worker = Worker()


def register() -> None:
    add_load_format_choices([NAME])
    for target, hook, kind in (
        (f"{_FRONT}.plugin_weight_update", _in_front, HookType.AROUND),
        (f"{_SCHEDULER}.plugin_weight_update", _in_scheduler, HookType.AROUND),
        ("configs.load_config.LoadConfig._verify_load_format", _choose_loader, HookType.BEFORE),
        ("model_loader.loader._initialize_model", remember_layouts, HookType.AFTER),
    ):
        HookRegistry.register(f"sglang.srt.{target}", hook, kind)


def _reply(message: str, *, success: bool = True) -> Any:
    return io_struct.PluginWeightUpdateReqOutput(success=success, message=message)


def _check_parallelism() -> None:
    """These workers get a request at different times, so they cannot agree on a version."""
    if get_parallel().pp_size > 1 or is_control_broadcast_local():
        raise spaces.SettingError(
            "Tensor spaces cannot update an SGLang engine that has pipeline stages, or that "
            "broadcasts control requests within each attention group. Start it without them."
        )


async def _in_front(original: Callable[..., Any], manager: Any, asked: Any, *rest: Any) -> Any:
    if asked.handler != NAME:
        return await original(manager, asked, *rest)
    try:
        _check_parallelism()
        manager.auto_create_handle_loop()
        return _reply(await _take_step(manager, asked))
    except spaces.SpacesError as error:
        return _reply(str(error), success=False)


async def _take_step(manager: Any, asked: Any) -> str:
    step, text = asked.payload.get("step"), asked.payload.get("text")
    if not isinstance(text, str):
        raise spaces.ProtocolError("The request has no text. Use spaces.integrations.sglang.")
    if step == "state":
        state = {"version": str(manager.config_value("weight_version"))}
        has_replicas = get_parallel().dp_size > 1
        return json.dumps(
            state | {"is_running": not manager.is_pause, "has_replicas": has_replicas}
        )
    if step == "ask":
        replies = await _from_schedulers(manager, asked)
        return max(replies, key=_has_failed)
    if step == "write":
        await _write(manager, asked)
    elif step == "report":
        change = io_struct.UpdateWeightVersionReqInput(new_version=text, abort_all_requests=False)
        await manager.update_weight_version(change)
    elif step == "pause":
        await _pause(manager)
    elif step == "resume":
        await manager.continue_generation(io_struct.ContinueGenerationReqInput())
    else:
        raise spaces.ProtocolError(f"There is no step {step!r}. Use the server's tensor-spaces.")
    return ""


def _has_failed(reply: str) -> bool:
    fields = json.loads(reply)
    return bool(fields.get("error") or fields.get("failure"))


async def _from_schedulers(manager: Any, asked: Any) -> list[str]:
    """Each replica's reply. It takes no lock, so requests go on being served."""
    replies = await manager.plugin_weight_update_communicator(asked)
    for reply in replies:
        if not reply.success:
            raise spaces.SpacesError(reply.message)
    return [reply.message for reply in replies]


async def _pause(manager: Any) -> None:
    """SGLang can abort, retract or freeze its running requests. This lets them end instead."""
    async with manager.is_pause_cond:
        was_paused, manager.is_pause = manager.is_pause, True
    if not was_paused:
        # Each running request holds this lock as a reader.
        async with manager.model_update_lock.writer_lock:
            pass
    # A caller that was interrupted meanwhile has resumed the server.
    if manager.is_pause:
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))


async def _write(manager: Any, asked: Any) -> None:
    if manager.is_pause:
        # Requests that another caller has frozen hold a cache of the old weights.
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
        await _from_schedulers(manager, asked)
    else:
        async with manager.model_update_lock.writer_lock:
            await _from_schedulers(manager, asked)
    if manager.mm_processor is not None:
        manager.mm_processor.clear_preprocess_cache()


def _in_scheduler(original: Callable[..., Any], updater: Any, asked: Any) -> Any:
    """An exception would end the engine, so each becomes a reply."""
    if asked.handler != NAME:
        return original(updater, asked)
    runner, text = updater.tp_worker.model_runner, asked.payload["text"]
    try:
        model = _model_of(runner)
        model.is_asleep = "weights" in updater.offload_tags
        model.rejection = runner.weight_updater.load_rejection("A weight update")
        updater.scheduler.wait_for_launched_forward()
        with runner.weight_updater.weight_scope(), set_default_torch_dtype(model.dtype):
            if asked.payload["step"] == "ask":
                return _reply(_worker.answer(model, text))
            _worker.write(model, text)
        _flush(updater)
        if _worker.failure is not None and get_parallel().dp_size > 1:
            # The caller then keeps the other replicas from serving too.
            raise _worker.failure
    except Exception as error:
        return _reply(f"{type(error).__name__}: {error}", success=False)
    return _reply("")


def _flush(updater: Any) -> None:
    # Releasing the cache has emptied it, and its memory is unmapped.
    if "kv_cache" not in updater.offload_tags and not updater.flush_cache(empty_cache=False):
        raise spaces.SpacesError(
            "SGLang has the new weights, but cannot empty its cache while it has requests. Let "
            "them end, and update again."
        )


@cache
def _model_of(runner: Any) -> SGLangModel:
    return SGLangModel(runner.model, runner.model_config, runner.device)


def _choose_loader(load_config: Any) -> None:
    if load_config.load_format == NAME:
        load_config.load_format = SpaceLoader


class SpaceLoader(DefaultModelLoader):  # type: ignore[misc]
    """The load format. Its extra config holds the arguments of `update`."""

    def __init__(self, load_config: Any) -> None:
        self.load_config = load_config

    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def load_weights(self, *, model: Any, model_config: Any, device_config: Any) -> Any:
        _check_parallelism()
        if model_config.is_draft_model:
            raise spaces.SettingError(
                "Give the draft model files, with --speculative-draft-load-format auto."
            )
        described = partial(SGLangModel, model, model_config, device_config.device)
        settings = self.load_config.model_loader_extra_config or {}
        with set_default_torch_dtype(model_config.dtype):
            _worker.load_first(described(is_loaded=False), settings)
            # The plan is gone by now, so each weight that this replaces is freed at once.
            self.postprocess_weights(model, torch.device(device_config.device))
        _worker.seal(described())
        return model.eval()

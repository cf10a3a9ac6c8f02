"""The classes and methods that vLLM calls in each worker."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import wraps
from typing import Any

import spaces
from spaces.integrations import _require
from spaces.integrations._engines.driver import NAME
from spaces.integrations._engines.messages import described, rebuilt, request
from spaces.integrations._engines.worker import Worker
from spaces.integrations.vllm.drivers import ANSWER, CONFIRM, VERSION

_require("vllm", "0.35")

from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.logger import init_logger
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.v1.worker.worker_base import WorkerBase

from spaces.integrations.vllm.model import VllmModel

_log = init_logger("vllm.tensor_spaces")
# The loader and the backend of one worker share their connection and their settings.
_worker = Worker()
_is_registered = False


def register() -> None:
    global _is_registered
    if not _is_registered:
        WeightTransferEngineFactory.register_engine(NAME, TransferBackend)
        register_model_loader(NAME)(SpaceLoader)
        setattr(WorkerBase, ANSWER, _answer)
        setattr(WorkerBase, CONFIRM, lambda worker: worker.weight_transfer_engine.confirm())
        setattr(WorkerBase, VERSION, lambda worker: _worker.version)
        WorkerBase.__init__ = _watching_sleep(WorkerBase.__init__)
    _is_registered = True


def _watching_sleep(init: Any) -> Any:
    """Only vLLM's executor knows which memory is unmapped, and a write to that is a crash."""

    @wraps(init)
    def init_and_watch(worker: Any, *args: Any, **kwargs: Any) -> None:
        init(worker, *args, **kwargs)
        transfer = worker.vllm_config.weight_transfer_config
        if transfer is None or transfer.backend != NAME or not hasattr(worker, "sleep"):
            return
        sleep, wake_up, discard = worker.sleep, worker.wake_up, worker.discard

        def note_sleep(level: int = 1) -> None:
            # The pause is now the sleep's, and waking up ends it.
            worker.weight_transfer_engine.share.is_asleep, _worker.owes_resume = True, False
            sleep(level)

        def note_waking(tags: list[str] | None = None) -> None:
            wake_up(tags)
            if not tags or "weights" in tags:
                worker.weight_transfer_engine.share.is_asleep = False

        def note_discard(tags: tuple[str, ...]) -> None:
            discard(tags)
            worker.weight_transfer_engine.share.is_asleep |= "weights" in tags
            _worker.owes_resume = False

        worker.sleep, worker.wake_up, worker.discard = note_sleep, note_waking, note_discard

    return init_and_watch


def _answer(worker: Any, asked: str) -> str:
    backend = worker.weight_transfer_engine
    if not isinstance(backend, TransferBackend):
        error = spaces.SettingError(f"Start it with the weight transfer backend {NAME!r}.")
        return json.dumps({"error": described(error)})
    if json.loads(asked)["step"] in ("prepare", "outcome"):
        # This ends an update whose caller has gone away.
        with suppress(Exception):
            worker.finish_weight_update()
    with set_current_vllm_config(worker.vllm_config):
        backend.reply = _worker.answer(backend.share, asked)
    if json.loads(backend.reply).get("is_intact"):
        # vLLM would call itself unready after any failed update, even one that wrote nothing.
        worker._incomplete_weight_updates.discard(False)  # noqa: SLF001
    return backend.reply


class SpaceLoader(BaseModelLoader):  # type: ignore[misc]
    """The load format. vLLM makes no plan for a first load, so each worker reads whole tensors."""

    def download_model(self, model_config: Any) -> None:
        """There are no files."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        if model_config.runner_type == "draft":
            raise spaces.SettingError("Give the draft model files, through `draft_load_config`.")
        config = get_current_vllm_config()
        share = VllmModel(model, config, config.device_config.device)
        _worker.load_first(share, self.load_config.model_loader_extra_config or {})
        _log.info("Loaded version %d of the space.", _worker.version)


class TransferBackend(WeightTransferEngine):  # type: ignore[misc]
    """The weight transfer backend. vLLM calls start, update and finish in every worker."""

    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.share = VllmModel(self.model, self.vllm_config, self.device)
        # This worker's last answer to the calling process.
        self.reply = "{}"
        _worker.seal(self.share)

    def parse_init_info(self, init_dict: dict[str, Any]) -> dict[str, Any]:
        return init_dict

    def init_transfer_engine(self, init_info: dict[str, Any]) -> None:
        try:
            _worker.trainer.configure(init_info)
        except Exception as error:
            self._raise_once(described(error))

    def start_weight_update(self) -> None:
        """The model is left alone until the trainer has been reached."""
        _worker.failure = spaces.SettingError("Call update_weights before finish_weight_update.")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """A pull's copies have ended when it returns, so no device is synchronised."""
        self.receive_weights(update_info)

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        """A failure is kept for `finish_weight_update`, so all workers end the update alike."""
        _worker.write(self.share, request("write", update_info))

    def finish_weight_update(self) -> None:
        if _worker.failure is None:
            _worker.seal(self.share)
            _log.info("Updated to version %d of the space.", _worker.version)
        else:
            self._raise_once(described(_worker.failure))

    def confirm(self) -> None:
        """Raise if the last answer was an error."""
        if error := json.loads(self.reply).get("error"):
            self._raise_once(error)

    def shutdown(self) -> None:
        _worker.trainer.close()

    def _raise_once(self, error: list[str]) -> None:
        """Raise only in the last worker that answers each caller.

        vLLM reads no answers after the first error, and would take them for the next call's.
        """
        config = self.parallel_config
        has_own_caller = config.distributed_executor_backend == "external_launcher"
        if has_own_caller or (get_world_group().rank + 1) % config.world_size == 0:
            raise rebuilt(error)

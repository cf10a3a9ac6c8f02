"""TRL's trainers, with a weight sync that gathers nothing.

At each sync, every rank takes a snapshot of its own shards, and rank 0 then has the vLLM server
fetch that version. Other engines may follow the same snapshots.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlparse

import torch

import spaces
from spaces.adapters.lora_start import changes_base
from spaces.integrations import _require
from spaces.integrations.vllm import update
from spaces.integrations.vllm.drivers import driver_for
from spaces.job.addresses import source_towards

_require("trl", "1.21", or_later=False)

import trl
from accelerate.utils import gather_object
from trl.generation import vllm_client, vllm_generation
from trl.trainer import async_grpo_trainer

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer", "WeightSyncMixin"]

# At run time the mixin has no base, so that it fits in front of any trainer.
_Base: Any = trl.GRPOTrainer if TYPE_CHECKING else object
_BACKEND = "tensor_spaces"
# A server that has started in one of these ways has not read its model's weight files.
_NO_FILES = ("dummy", _BACKEND)


class WeightSyncMixin(_Base):  # type: ignore[misc]
    """Makes a TRL trainer send its weights to its vLLM server through a space.

    List it before a trainer that generates on a server, as in
    `class MyTrainer(WeightSyncMixin, RLOOTrainer)`, and use that trainer on every rank. The space
    opens at the first sync. When training ends, the server gets the final weights, and the space
    closes. A version's number is the global step, unless that would repeat a number.

    Args:
        space_options: Arguments for `spaces.Spaces`. Only rank 0 uses `port` and `stream_port`.
        lora: What a PEFT model publishes, as for `Spaces.snapshot`. The default is "adapter" if
            the trainer and the server have loaded one base model from files of the same name, and
            "merge" if their base weights may differ.
    """

    __space: spaces.Spaces | None = None
    __version = -1

    def __init__(
        self,
        *args: Any,
        space_options: Mapping[str, Any] | None = None,
        lora: Literal["merge", "adapter"] | None = None,
        **options: Any,
    ) -> None:
        if lora not in (None, "merge", "adapter"):
            raise spaces.SettingError(f'`lora` is {lora!r}. Pass "merge", "adapter" or None.')
        for given in (*args, *options.values()):
            # Ask first, since TRL would spend minutes on starting an engine in this process.
            if hasattr(given, "use_vllm") and not (given.use_vllm and given.vllm_mode == "server"):
                mode = f"vllm_mode={given.vllm_mode!r}" if given.use_vllm else "use_vllm=False"
                raise _needs_a_server(mode)
        with _without_stock_sync():
            super().__init__(*args, **options)
        self.__is_async = isinstance(self, trl.AsyncGRPOTrainer)
        if self.__is_async:
            # TRL would set up NCCL through this object.
            self.weight_transfer = None
        elif getattr(self, "vllm_generation", None) is not None:
            self.vllm_generation.sync_weights = self.__sync
        else:
            raise _needs_a_server(f"{type(self).__name__}, which generates on no vLLM server")
        self.__url, server = self.__on_main_rank(self.__describe_server)
        self.__dtype: torch.dtype = getattr(torch, server["dtype"].removeprefix("torch."))
        model = args[0] if args else options.get("model")
        revision = (getattr(self.args, "model_init_kwargs", None) or {}).get("revision")
        self.__lora = lora or _lora_mode(self.model, model, revision, server)
        self.__options = dict(space_options or {})

    @property
    def space(self) -> spaces.Spaces | None:
        """This rank's space, from the first sync until training ends."""
        return self.__space

    def train(self, *args: Any, **options: Any) -> Any:
        """Train as TRL does. When this returns, the server has the final weights."""
        with ExitStack() as stack:
            stack.push(self.__close)
            result = super().train(*args, **options)
            step = self.state.global_step
            if self.__version != step or self.args.load_best_model_at_end:
                self.__sync()
            self._last_loaded_step = step
        return result

    def __close(self, *failure: Any) -> None:
        """Tell the space of a failure, so that its followers do not take that for the end."""
        space, self.__space, self.__version = self.__space, None, -1
        if failure[0] is not None:
            self._last_loaded_step = -1
        if space is not None:
            space.__exit__(*failure)

    def __describe_server(self) -> tuple[str, dict[str, str]]:
        if self.__is_async:
            client, url = self.vllm_client, self.vllm_client.server_url
            client.wait_for_server_ready()
        else:
            client = self.vllm_generation.vllm_client
            url = client.base_url
        config = client.get_server_info()
        if (config["weight_transfer_config"] or {}).get("backend") != _BACKEND:
            raise spaces.SettingError(
                f"The vLLM server at {url} has another weight transfer backend, or none. Start it "
                f'with --weight-transfer-config \'{{"backend": "{_BACKEND}"}}\'.'
            )
        served = {key: config["model_config"][key] for key in ("model", "revision", "dtype")}
        return url, served | {"load_format": config["load_config"]["load_format"]}

    def __open(self) -> spaces.Spaces:
        options = dict(self.__options)
        if not self.accelerator.is_main_process:
            options |= {"port": 0, "stream_port": 0}
        if not ({"host", "advertise"} & options.keys() or os.environ.get("SPACES_HOST")):
            # A job on one host would listen only on loopback, out of a remote server's reach.
            server = urlparse(self.__url).hostname
            source = source_towards(server)
            options["host"] = None if source == server else source
        return spaces.Spaces(**{"name": "trl", **options})

    def __publish(self) -> None:
        """When this returns, all ranks have published the version."""

        def snapshot() -> None:
            # An adapter is small, and a merge is more exact with its factors as they are.
            dtype = None if self.__lora == "adapter" else self.__dtype
            space.snapshot(self.model, dtype=dtype, version=self.__version, lora=self.__lora)

        space = self.__space = self.__space or self.__open()
        self.__version = max(self.state.global_step, self.__version + 1)
        _on_each_rank(snapshot)

    def __update(self) -> None:
        assert self.__space is not None
        update(self.__url, self.__space.address, prefix="", version=self.__version)

    def __sync(self) -> None:
        self.__publish()
        self.__on_main_rank(self.__update)

    def _sync_weight_merged(self, t0: float) -> tuple[float, float, float]:
        """The asynchronous trainer's sync. Generation stands still only while the server reads."""

        def swap() -> None:
            # Requests that are under way stay in place. Before the first sync, there are none.
            if not is_first:
                self.vllm_client.pause()
            try:
                self.__update()
            except spaces.SpacesError:
                with suppress(spaces.SpacesError, OSError):
                    if driver_for(self.__url, None).reported_version() != "incomplete":
                        self.vllm_client.resume()
                raise
            self.model_version += 1
            if self.rollout_worker:
                self.rollout_worker.update_model_version(self.model_version)
            self.vllm_client.resume()

        is_first = self.__space is None
        self.__publish()
        published = time.time()
        self.__on_main_rank(swap)
        # TRL logs the time between these marks as the pause, the barrier and the transfer.
        return t0, published, time.time()

    def __on_main_rank(self, work: Callable[[], Any]) -> Any:
        return _on_each_rank(work if self.accelerator.is_main_process else lambda: None)[0]


class GRPOTrainer(WeightSyncMixin, trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's `GRPOTrainer` in server mode, with the sync and the arguments of `WeightSyncMixin`."""


class AsyncGRPOTrainer(WeightSyncMixin, trl.AsyncGRPOTrainer):  # type: ignore[misc]
    """TRL's `AsyncGRPOTrainer`, with the sync and the arguments of `WeightSyncMixin`."""


def _needs_a_server(found: str) -> spaces.SettingError:
    return spaces.SettingError(
        f"This weight sync does not work with {found}. Pass use_vllm=True and "
        'vllm_mode="server" to the config, or use TRL\'s own trainer.'
    )


def _lora_mode(
    model: Any, given: object, revision: str | None, server: Mapping[str, str]
) -> Literal["merge", "adapter"] | None:
    """`given` is what the caller has passed as the model, and TRL has made `model` of that."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return None
    # The caller may have changed a model that it has loaded itself, unless that is quantized.
    is_as_stored = isinstance(given, str) or getattr(model, "is_quantized", False)
    is_as_stored &= not any(changes_base(config.to_dict()) for config in configs.values())
    is_served = server["model"] == model.name_or_path and server["load_format"] not in _NO_FILES
    is_served &= (revision or "main") == (server["revision"] or "main")
    return "adapter" if is_as_stored and is_served else "merge"


def _on_each_rank(work: Callable[[], Any]) -> list[Any]:
    """Give each rank's result. If one rank fails, all raise, so that none waits for it later."""
    result, failure = None, None
    try:
        result = work()
    except Exception as error:
        failure = error
    outcomes = gather_object([(result, failure and f"{type(failure).__name__}: {failure}")])
    if failure is not None:
        raise failure
    for rank, (_, cause) in enumerate(outcomes):
        if cause is not None:
            raise spaces.SpacesError(f"The weight sync has failed on rank {rank}. {cause}")
    return [result for result, _ in outcomes]


@contextmanager
def _without_stock_sync() -> Iterator[None]:
    """Keep TRL's constructors from preparing its own sync, for which they have no switch.

    That sync refuses quantized engines, and sends an adapter through files.
    """
    stand_ins: list[tuple[Any, str, Any]] = [
        (vllm_client.VLLMClient, "_check_weight_transfer", lambda *_: None),
        (vllm_generation, "select_adapter_sync", lambda *_, **__: False),
        (async_grpo_trainer, "select_adapter_sync", lambda *_, **__: False),
    ]
    with ExitStack() as stack:
        for owner, name, stand_in in stand_ins:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield

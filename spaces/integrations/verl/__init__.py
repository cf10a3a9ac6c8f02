"""verl's checkpoint engine `tensor_spaces`. Naming this module in verl's config registers it.

The trainer's ranks publish snapshots, and each rollout worker reads whole tensors from them. Rank
0 also publishes a plain value that lists the tensors, so a worker knows when it has them all.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import torch

import spaces
from spaces.integrations import _require

_require("verl", "0.9", or_later=False)

import ray
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_id, get_torch_device

__all__ = ["SpacesEngine"]

Weights = Iterable[tuple[str, torch.Tensor]]

_CONTENTS = "verl.contents"
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class SpacesEngine(CheckpointEngine):  # type: ignore[misc]
    """Moves the tensors that verl gathers from any of its training engines.

    verl makes one in each worker of the trainer and of the rollout, and calls its methods. The
    trainer's ranks divide the tensors among themselves, so each keeps and serves only its share.

    Args:
        bucket_size: The most bytes that a rank holds on its device before it copies them out.
        is_master: verl passes it only to the trainer's workers.
        dtype: "bfloat16", "float16" or "float32", to convert the weights before they move.
        timeout: The most seconds for which a rollout worker waits for the trainer's ranks.
        space_options: Arguments for `spaces.Spaces`. By default it listens on the Ray node's
            address.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool | None = None,
        *,
        dtype: str | None = None,
        timeout: float = 600.0,
        space_options: dict[str, Any] | None = None,
    ) -> None:
        if dtype is not None and dtype not in _DTYPES:
            raise spaces.SettingError(f"`dtype` is {dtype!r}. Pass one of {list(_DTYPES)}.")
        self._bucket_size, self._is_trainer = bucket_size, is_master is not None
        self._dtype, self._timeout = _DTYPES.get(dtype or ""), timeout
        self._options = dict(space_options or {})
        # verl's step may be None, or repeat, so the versions count the syncs.
        self._version = 0
        self._space: spaces.Spaces
        self._reader: spaces.Reader | None = None
        self._source: list[str] = []

    def prepare(self) -> dict[str, Any]:
        if not self._is_trainer:
            return {}
        if self._version == 0:
            options = {"name": "verl", "host": ray.util.get_node_ip_address(), **self._options}
            self._space = spaces.Spaces(**options)
        self._version += 1
        return {"source": [self._space.address, self._space.token], "version": self._version}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        trainers, rollouts = (
            {key: [value] * size for key, value in metadata[0].items()}
            for size in (actor_wg_world_size, rollout_world_size)
        )
        return trainers, rollouts

    def init_process_group(self, source: list[str], version: int) -> None:
        """There is no group, so rollout workers may come and go between syncs at no cost."""
        self._version = version
        if not self._is_trainer and source != self._source:
            if self._reader is not None:
                self._reader.close()
            self._reader = spaces.connect(source[0], source[1], timeout=self._timeout)
            self._source = source

    def finalize(self) -> None:
        """The connections and the snapshot's memory stay for the next sync."""

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        contents: dict[str, Any] = {"error": "It was interrupted."}
        try:
            contents = self._publish(weights)
        except Exception as error:
            contents = {"error": f"{type(error).__name__}: {error}"}
            raise
        finally:
            if self._space.rank == 0:
                self._space.snapshot({_CONTENTS: json.dumps(contents)}, version=self._version)

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        reader, version = self._reader, self._version
        assert reader is not None, "verl calls init_process_group first."
        found: dict[str, Any] = {_CONTENTS: None}
        reader.pull(found, version=version)
        contents = json.loads(found[_CONTENTS])
        if "error" in contents:
            raise spaces.SpacesError(f"The trainer has sent no weights. {contents['error']}")
        views = {name: reader.get_tensor(source) for name, source in contents["names"].items()}
        # verl's adapters hand a tensor to the engine through the device's memory.
        device = get_device_id() if get_torch_device().is_available() else "cpu"
        with reader.pin(version=version, views=views) as pinned:
            weights = ((name, tensor.to(device)) for name, tensor in pinned.items())
            for pair in self._converted(weights, contents):
                yield pair

    def _publish(self, weights: Any) -> dict[str, Any]:
        """Take this rank's snapshots. Returns, under "names", where each of verl's tensors is."""
        names, loads = {}, [0] * self._space.world_size
        bucket: dict[str, torch.Tensor] = {}
        held = 0
        # Each rank must take every tensor, since the generator makes collectives.
        for name, tensor in weights:
            if ".base_layer." in name:
                raise unmerged_lora()
            names[name], holder = name, loads.index(min(loads))
            loads[holder] += tensor.nbytes
            if holder != self._space.rank:
                continue
            if bucket and held + tensor.nbytes > self._bucket_size:
                self._space.snapshot(bucket, dtype=self._dtype, version=self._version)
                bucket, held = {}, 0
            # The generator may use the tensor's memory again.
            bucket[name] = tensor.detach().clone()
            held += tensor.nbytes
        self._space.snapshot(bucket, dtype=self._dtype, version=self._version)
        return {"names": names}

    def _converted(
        self, weights: Weights, contents: dict[str, Any]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors as the engine takes them."""
        return iter(weights)


def unmerged_lora() -> spaces.SettingError:
    return spaces.SettingError(
        "verl sends no LoRA adapter through a checkpoint engine, so the rollout would serve the "
        "base model. Set actor_rollout_ref.model.lora.merge=True."
    )


CheckpointEngineRegistry.register("tensor_spaces")(SpacesEngine)

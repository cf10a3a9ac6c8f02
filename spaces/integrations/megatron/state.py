"""`MegatronState`, and the parts of a run that need more than their own `load_state_dict`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, Literal

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel
from megatron.core.tensor_parallel.random import convert_cuda_rng_state, get_cuda_rng_tracker
from megatron.core.transformer.module import Float16Module
from torch import nn

import spaces
from spaces.adapters.windows import with_weights
from spaces.checkpoint.state.optional import IfSaved
from spaces.integrations.megatron import layout
from spaces.integrations.megatron.names import config_of, pretrained_module, renamed
from spaces.integrations.megatron.optimizer import MOMENTS, Masters, OptimizerState


class MegatronState(dict[str, Any]):
    """A Megatron run as a state for `Checkpoints`, `save` and `load`, on any parallel sizes.

    Every rank makes one, once its model is wrapped and its optimizer is built. It copies nothing,
    and stays current as the run goes on. Add your own keys, such as a data loader, as to any dict.
    `state["model"]` stands for the weights alone. All ranks must load together, because a load
    ends with the distributed optimizer's all-gather.

    Args:
        model: The model, or the list of this rank's chunks of it.
        optimizer: What `get_megatron_optimizer` gave. The weights are then its float32 masters.
        scheduler: The `OptimizerParamScheduler`.
        increment: What each step passes to `scheduler.step`, which is usually the global batch
            size. Only a resume from another framework's checkpoint needs it.
        vocab_size: The size of the vocabulary before it was padded.
        names: With "hf", the tensors have the names and the shapes of the transformers model that
            computes the same. With "megatron", they have those of `sharded_state_dict()`.

    Attributes:
        config: The config of that transformers model, or None. Set its token ids before you export.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Any = None,
        scheduler: Any = None,
        *,
        increment: int | None = None,
        vocab_size: int | None = None,
        names: Literal["hf", "megatron"] = "hf",
    ) -> None:
        if names not in ("hf", "megatron"):
            raise spaces.SettingError(f'`names` is {names!r}. Pass "hf" or "megatron".')
        if increment is not None and (type(increment) is not int or increment < 1):
            raise spaces.SettingError(f"`increment` is {increment!r}. Pass a number above 0.")
        self._chunks: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
        bare = [_unwrapped(chunk, has_optimizer=optimizer is not None) for chunk in self._chunks]
        _check_vocabulary(bare[0], vocab_size)
        self._optimizer, self._masters = optimizer, Masters(optimizer)
        self._spaces: list[spaces.Spaces] = []
        self.config = config_of(bare[0], vocab_size) if names == "hf" else None
        pieces, extras = layout.describe(bare)
        if self.config is not None:
            pieces = list(renamed(pieces, self.config))
        pieces, padding = layout.unpadded(pieces, vocab_size)
        by_name = layout.grouped(pieces, lambda piece: piece.name)
        weights = {name: self._masters.tensor(own) for name, own in by_name.items()}
        if self.config is None:
            self._module = with_weights(nn.Module(), weights)
        else:
            self._module = pretrained_module(self.config, weights)
        self["model"] = _Through(lambda: self._module, self._spread_weights)
        if optimizer is not None:
            self["optimizer"] = OptimizerState(self._masters, by_name, weights)
        own = self._padding(padding) | _random_state() | {"extra_state": extras}
        if scheduler is not None:
            own["scheduler"] = schedule = _Schedule(scheduler, self.get("optimizer"), increment)
        for number, one in enumerate(self._masters.optimizers):
            if getattr(one, "grad_scaler", None) and one.grad_scaler.state_dict():
                own[f"grad_scaler_{number}"] = one.grad_scaler
        self["megatron"] = {key: IfSaved(value) for key, value in own.items()}
        if scheduler is not None:
            # An empty entry is loaded from any checkpoint, and this one is loaded last.
            self["megatron"]["end"] = _Through(dict, schedule.catch_up)

    def snapshot(
        self,
        space: spaces.Spaces,
        prefix: str = "",
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """Publish a frozen copy of the weights. All ranks call it, as for `Spaces.snapshot`."""
        space.snapshot(self._module, prefix, dtype, **options)

    def publish(self, space: spaces.Spaces, prefix: str = "") -> None:
        """Publish the weights without a copy. All ranks call it.

        From now on, each `optimizer.step()` and each load makes a new version.
        """
        space.register_module(self._module, prefix)
        if self._optimizer is not None and space not in self._spaces:
            self._spaces.append(space)
            self._optimizer.step = _as_update(space, self._optimizer.step)

    def _padding(self, pieces: Sequence[layout.Piece]) -> dict[str, Any]:
        """The padded rows are trained too. Their keys say how many there are, as that varies."""
        found = {}
        for name, own in layout.grouped(pieces, lambda piece: piece.name).items():
            found[f"padding.{name}.values"] = self._masters.tensor(own)
            if self._masters.shares(own):
                found |= {f"padding.{name}.{k}": self._masters.tensor(own, k) for k in MOMENTS}
        return found

    def _spread_weights(self, _: object) -> None:
        self._masters.copy_to_model()
        for chunk in self._chunks:
            is_wrapped = isinstance(chunk, DistributedDataParallel)
            if is_wrapped and chunk.ddp_config.use_distributed_optimizer:
                _gather(chunk)


def _gather(chunk: Any) -> None:
    """With a gather in flight, Megatron would only wait for that one, which has the old weights."""
    groups = chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    if any(group.param_gather_handle is not None for group in groups):
        chunk.start_param_sync(force_sync=True)
    chunk.start_param_sync(force_sync=True)


class _Through:
    """An entry of a state that is made of two functions."""

    def __init__(self, take: Callable[[], Any], give: Callable[[Any], object]) -> None:
        self.state_dict, self.load_state_dict = take, give


def _unwrapped(chunk: Any, *, has_optimizer: bool) -> Any:
    is_overlapped = False
    while isinstance(chunk, (DistributedDataParallel, Float16Module)):
        if isinstance(chunk, DistributedDataParallel):
            is_overlapped |= chunk.ddp_config.overlap_param_gather
        chunk = chunk.module
    if "FullySharded" in type(chunk).__name__:
        raise spaces.SettingError(
            f"MegatronState cannot handle {type(chunk).__name__}. Use Megatron's "
            "DistributedDataParallel, with the distributed optimizer."
        )
    if not isinstance(chunk, nn.Module) or not hasattr(chunk, "sharded_state_dict"):
        raise spaces.ArgumentError(
            f"`model` is a {type(chunk).__name__}. Pass a megatron-core model, or a list of them."
        )
    for name in ("fp8_param", "fp4_param"):
        if getattr(chunk.config, name):
            raise spaces.SettingError(f"MegatronState cannot handle {name}. Turn it off.")
    has_masters = any(hasattr(param, "main_param") for param in chunk.parameters())
    if not has_optimizer and (has_masters or is_overlapped):
        raise spaces.SettingError(
            "This model's weights are a copy of those in its optimizer. Pass the optimizer too, "
            'and use state["model"] where you want only the weights.'
        )
    return chunk


def _check_vocabulary(model: Any, vocab_size: int | None) -> None:
    padded: Any = getattr(model, "vocab_size", vocab_size)
    if vocab_size is not None and (type(vocab_size) is not int or not 0 < vocab_size <= padded):
        raise spaces.SettingError(
            f"`vocab_size` is {vocab_size!r}, and the model has {padded} rows. Pass the number of "
            "the tokenizer's tokens."
        )


class _Schedule:
    """The scheduler's state. Another framework's checkpoint has none, but it has Adam's count."""

    def __init__(self, scheduler: Any, optimizer: Any, increment: int | None) -> None:
        self._scheduler, self._optimizer, self._increment = scheduler, optimizer, increment
        self.state_dict, self._was_loaded = scheduler.state_dict, False

    def load_state_dict(self, state: Any) -> None:
        # Megatron adds the saved count to the present one.
        self._scheduler.num_steps = 0
        self._scheduler.load_state_dict(state)
        self._was_loaded = True

    def catch_up(self, _: object) -> None:
        """All ranks call this at the end of a load."""
        was_loaded, self._was_loaded = self._was_loaded, False
        if was_loaded or self._optimizer is None:
            return
        # A rank that optimizes nothing has loaded no count.
        counts = [0] * dist.get_world_size()
        dist.all_gather_object(counts, self._optimizer.loaded_steps)
        steps = max(counts)
        if steps and self._increment is None:
            raise spaces.SettingError(
                f"The checkpoint's optimizer has taken {steps} steps, but it has no state for "
                "Megatron's scheduler, which would start again. Give MegatronState the `increment` "
                "that each step passes to `scheduler.step`."
            )
        self._scheduler.num_steps = 0
        self._scheduler.step(steps * (self._increment or 0))


def _random_state() -> dict[str, Any]:
    """The generators, under keys that only a job of the same parallel sizes has.

    Which ranks must draw the same numbers depends on those sizes, so another job keeps its seeds.
    """
    tracker = get_cuda_rng_tracker()

    def take() -> dict[str, Any]:
        return {name: convert_cuda_rng_state(one) for name, one in tracker.get_states().items()}

    def give(saved: dict[str, Any]) -> None:
        is_graphable = any(isinstance(s, torch.Generator) for s in tracker.get_states().values())
        tracker.set_states({n: convert_cuda_rng_state(s, is_graphable) for n, s in saved.items()})

    sizes = (
        f"tp{parallel_state.get_tensor_model_parallel_world_size()}_"
        f"pp{parallel_state.get_pipeline_model_parallel_world_size()}_"
        f"cp{parallel_state.get_context_parallel_world_size()}_"
        f"ep{parallel_state.get_expert_model_parallel_world_size()}_"
        f"dp{parallel_state.get_data_parallel_world_size()}"
    )
    return {
        f"random_{sizes}": spaces.RandomState(),
        f"tracker_{sizes}": spaces.PerRank(_Through(take, give)),
    }


def _as_update(space: spaces.Spaces, step: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's step runs several torch optimizers, and readers must see all or none of them."""

    @wraps(step)
    def step_in_update(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            with suppress(spaces.ClosedError):
                stack.enter_context(space.update())
            return step(*args, **kwargs)

    return step_in_update

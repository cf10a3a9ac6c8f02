"""Shows one of DeepSpeed's optimizers as the torch optimizer that the unwrapped model would have.

DeepSpeed's own Adams count steps in an int, and keep the kind of weight decay outside the groups.
They are shown as torch's Adam or AdamW, so that either can resume from the other.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, MutableMapping
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.optim import Optimizer

from spaces.adapters import deepspeed
from spaces.adapters.deepspeed_masters import Masters, masters_of, refusal
from spaces.adapters.shards import is_instance

_DECOUPLED = "decoupled_weight_decay"
# The ids of the torch optimizers that are being stepped by a `StandIn`.
inner_steps: set[int] = set()


def stand_in(optimizer: Any) -> StandIn | None:
    """The stand-in for one of DeepSpeed's optimizers, or None for any other object.

    It may be given in accelerate's wrapper, or as the torch optimizer inside it.
    """
    if isinstance(optimizer, StandIn):
        return optimizer
    if is_instance(optimizer, "accelerate.utils.deepspeed", "DeepSpeedOptimizerWrapper"):
        optimizer = optimizer.optimizer
    if isinstance(optimizer, Optimizer):
        engines = (one for one in deepspeed.all_engines() if one.basic_optimizer is optimizer)
        optimizer = next((engine.optimizer for engine in engines), None)
    masters = masters_of(optimizer)
    if masters is None:
        return None
    if "_spaces_stand_in" not in vars(optimizer):
        optimizer._spaces_stand_in = StandIn(masters)
    found: StandIn = optimizer._spaces_stand_in
    return found


def _is_own_adam(inner: Optimizer) -> bool:
    return hasattr(inner, "adam_w_mode")


def _as_torch(inner: Any, group: dict[str, Any]) -> dict[str, Any]:
    """A group's settings, as torch's optimizer of the same algorithm would have them."""
    settings = {key: value for key, value in group.items() if key != "param_names"}
    if _is_own_adam(inner):
        settings |= {"amsgrad": False, _DECOUPLED: bool(inner.adam_w_mode)}
        settings.pop("step", None)
        if settings.get("bias_correction"):
            del settings["bias_correction"]
    return settings


class _Group(MutableMapping[str, Any]):
    """A live view of a group. Its "params" are all that a step writes: masters and weights."""

    def __init__(self, zero: Any, number: int, params: list[torch.Tensor]) -> None:
        self._zero, self._number, self._params = zero, number, params

    def _own(self) -> dict[str, Any]:
        group: dict[str, Any] = self._zero.optimizer.param_groups[self._number]
        return group

    def _shown(self) -> dict[str, Any]:
        return _as_torch(self._zero.optimizer, self._own()) | {"params": self._params}

    def __getitem__(self, key: str) -> Any:
        return self._shown()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if not _is_own_adam(self._zero.optimizer) or key not in ("amsgrad", _DECOUPLED):
            self._own()[key] = value
        elif bool(value) != self[key]:
            raise refusal(f"Adam with {key}={value}", "Give DeepSpeed torch's Adam instead.")

    def __delitem__(self, key: str) -> None:
        del self._own()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown())

    def __len__(self) -> int:
        return len(self._shown())


class _State(MutableMapping[torch.Tensor, dict[str, Any]]):
    """A live view of the state of each master."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        # Each master's count of steps stays in one tensor, which may have been published.
        self._steps: dict[torch.Tensor, torch.Tensor] = {}
        # The count that was last written there. A load may have filled the tensor since then.
        self._shown: dict[torch.Tensor, int] = {}

    def __getitem__(self, master: torch.Tensor) -> dict[str, Any]:
        state: dict[str, Any] | None = self._zero.optimizer.state.get(master)
        if state is None:
            raise KeyError(id(master))
        if not _is_own_adam(self._zero.optimizer) or "step" not in state:
            return state
        step = self._steps.setdefault(master, torch.zeros((), dtype=torch.float32, device="cpu"))
        if self._shown.get(master) != state["step"]:
            step.fill_(state["step"])
            self._shown[master] = state["step"]
        return state | {"step": step}

    def __setitem__(self, master: torch.Tensor, state: dict[str, Any]) -> None:
        if _is_own_adam(self._zero.optimizer) and "step" in state:
            state = state | {"step": int(state["step"])}
            self._shown.pop(master, None)
        self._zero.optimizer.state[master] = state

    def __delitem__(self, master: torch.Tensor) -> None:
        del self._zero.optimizer.state[master]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(list(self._zero.optimizer.state))

    def __len__(self) -> int:
        return len(self._zero.optimizer.state)


class StandIn(Optimizer):
    """Has no state of its own. Its `step` runs torch's step hooks around a step of the engine."""

    def __init__(self, masters: Masters) -> None:
        self.masters, zero = masters, masters.zero
        written: list[list[torch.Tensor]] = [[] for _ in zero.optimizer.param_groups]
        for group, tensor, parts in masters.tensors:
            written[group] += (tensor, *(param for param, _ in parts))
        vars(self).update(
            defaults=_as_torch(zero.optimizer, zero.optimizer.defaults),
            state=_State(zero),
            param_groups=[_Group(zero, *pair) for pair in enumerate(written)],
            _optimizer_step_pre_hooks=OrderedDict(),
            _optimizer_step_post_hooks=OrderedDict(),
        )

    @property
    def inner(self) -> Optimizer:
        """The torch optimizer that DeepSpeed steps."""
        inner: Optimizer = self.masters.zero.optimizer
        return inner

    @Optimizer.profile_hook_step
    def step(self, *, work: Callable[[], object]) -> None:  # type: ignore[override]
        try:
            inner_steps.add(id(self.inner))
            work()
        finally:
            inner_steps.discard(id(self.inner))


def announce_steps() -> None:
    """From now on, have an engine's whole step count as one step of its optimizer's stand-in.

    The torch optimizer inside is stepped once for each master, and the weights change afterwards.
    """
    if deepspeed.engine_class():
        _wrap_step(deepspeed.engine_class())


@cache
def _wrap_step(kind: Any) -> None:
    take_step = kind._take_model_step

    @wraps(take_step)
    def take_announced_step(engine: Any, *arguments: Any, **options: Any) -> None:
        work = partial(take_step, engine, *arguments, **options)
        optimizer = stand_in(engine.optimizer)
        if optimizer is None:
            work()
        else:
            optimizer.step(work=work)

    kind._take_model_step = take_announced_step

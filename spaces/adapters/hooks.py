"""Tells listeners of every optimizer step and every `load_state_dict` in the process.

The hooks are installed once, for the first listener. While there is no listener, they do nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from functools import cache, wraps
from types import FrameType
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from spaces.adapters import deepspeed_optimizer
from spaces.adapters.fingerprint import TensorPointers

# What a load writes to: modules, optimizers and tensors, or the pointers that a pull has taken.
Written = Collection[object] | TensorPointers
# The positional and the keyword arguments of a step. The first positional one is the optimizer.
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    def before_step(
        self, optimizer: Optimizer, step: FrameType, arguments: StepArguments
    ) -> StepArguments:
        """Returns the step's arguments.

        `step` is a frame that runs for as long as the step does.
        """

    def after_step(self, optimizer: Optimizer, step: FrameType) -> None:
        """Called after a step, unless the step raises."""

    def end_round(self) -> None:
        """Called when no more optimizers will step in this iteration."""

    def after_own_load(self, written: Written) -> None:
        """Called after a load from the listener's own space, in place of `block_for`.

        Such a load cannot be an update, because a rank cannot read its own space inside one.
        """

    def block_for(self, written: Written) -> AbstractContextManager[None] | None:
        """The block that must surround a load into these things, if any."""


_listeners: dict[Listener, None] = {}
_optimizers: WeakSet[Optimizer] = WeakSet()


def listen(listener: Listener) -> None:
    _install()
    deepspeed_optimizer.announce_steps()
    _listeners[listener] = None


def stop_listening(listener: Listener) -> None:
    _listeners.pop(listener, None)


class Loading(ExitStack):
    """A block that may load into published memory, and must call `begin` before its first write.

    A load that fails or waits before it has begun disturbs no reader.
    """

    def __init__(self, source: object = None) -> None:
        """`source` is the listener whose own space the load reads, if there is one."""
        super().__init__()
        self._source, self._has_begun = source, False

    def begin(self, written: Written) -> None:
        """Tell the listeners what is about to be written. Only the first call counts."""
        if self._has_begun:
            return
        self._has_begun = True
        for listener in list(_listeners):
            if listener is self._source:
                self.callback(listener.after_own_load, written)
                continue
            block = listener.block_for(written)
            if block is not None:
                self.enter_context(block)


def all_optimizers() -> list[Optimizer]:
    """All optimizers in this process. The first call searches all objects, in about 0.1 s."""
    _collect_optimizers()
    # Leave out wrappers and optimizers whose constructor has raised. Neither has groups of its own.
    return [optimizer for optimizer in list(_optimizers) if "param_groups" in vars(optimizer)]


def note_optimizer(optimizer: Optimizer) -> None:
    """Remember an optimizer that has turned up, since `gc.freeze` may hide it from the search."""
    _optimizers.add(optimizer)


@cache
def _collect_optimizers() -> None:
    Optimizer.__init__ = _followed(Optimizer.__init__, note_optimizer)  # type: ignore[method-assign]
    Optimizer.__setstate__ = _followed(Optimizer.__setstate__, note_optimizer)  # type: ignore[method-assign]
    # `isinstance` would ask each object for its `__class__`, which runs the code of proxies.
    _optimizers.update(thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer))


def _followed(method: Callable[..., Any], afterwards: Callable[[Any], None]) -> Callable[..., Any]:
    """Wrap a method so that `afterwards(self)` is called each time that it returns."""

    @wraps(method)
    def call(self: object, *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        afterwards(self)
        return result

    return call


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the backward pass that is running has ended, unless it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@cache
def _install() -> None:
    # torch.compile would try to trace the hooks, and warn of what it finds in them.
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))
    register_optimizer_step_post_hook(torch._disable_dynamo(_after_step))
    # torch's own hooks for loads belong to one object, are copied with it, and miss an exception.
    nn.Module.load_state_dict = _announced(nn.Module.load_state_dict)  # type: ignore[method-assign]
    Optimizer.load_state_dict = _announced(Optimizer.load_state_dict)  # type: ignore[method-assign]
    # A step that the scaler skips runs no hook, so the scaler's update has to end the round.
    GradScaler.update = _followed(GradScaler.update, _end_rounds)  # type: ignore[method-assign]


def _end_rounds(_: object) -> None:
    for listener in list(_listeners):
        listener.end_round()


def _step_frame() -> FrameType:
    """The frame in which torch calls the hooks and the step."""
    frame = sys._getframe()
    while frame.f_globals.get("__name__") != Optimizer.__module__ and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _listeners_of(optimizer: Optimizer) -> list[Listener]:
    """Nobody hears of the steps that DeepSpeed takes inside the step of its engine."""
    return [] if id(optimizer) in deepspeed_optimizer.inner_steps else list(_listeners)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments:
    # DeepSpeed may have been imported after the last listener came.
    deepspeed_optimizer.announce_steps()
    arguments = args, kwargs
    for listener in _listeners_of(optimizer):
        arguments = listener.before_step(optimizer, _step_frame(), arguments)
    return arguments


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for listener in _listeners_of(optimizer):
        listener.after_step(optimizer, _step_frame())


def _announced(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def load_state_dict(self: object, *arguments: Any, **options: Any) -> Any:
        with Loading() as loading:
            loading.begin([self])
            return load(self, *arguments, **options)

    return load_state_dict

"""Hears of every optimizer step and every `load_state_dict` in the process.

The hooks are installed once, for the first listener. With no listener they do nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from functools import cache, wraps
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# The positional and the keyword arguments of a step. The first positional one is the optimizer.
StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Listener(Protocol):
    def before_step(
        self, optimizer: Optimizer, step: FrameType, arguments: StepArguments
    ) -> StepArguments:
        """`step` is a frame that runs for as long as the step does."""

    def after_step(self, optimizer: Optimizer, step: FrameType) -> None:
        """It is not called if the step raises."""

    def block_for(self, written: Collection[object]) -> AbstractContextManager[None] | None:
        """What has to surround a load into these modules, optimizers and tensors, if anything."""


_listeners: dict[Listener, None] = {}


def listen(listener: Listener) -> None:
    _install()
    _listeners[listener] = None


def stop_listening(listener: Listener) -> None:
    _listeners.pop(listener, None)


class Loading(ExitStack):
    """A block that may load into published memory. It calls `begin` before its first write.

    So a load that fails or waits before it writes disturbs no reader.
    """

    def __init__(self, unheard_by: object = None) -> None:
        super().__init__()
        self._unheard_by, self._has_begun = unheard_by, False

    def begin(self, written: Collection[object]) -> None:
        """Only the first call counts."""
        if self._has_begun:
            return
        self._has_begun = True
        for listener in list(_listeners):
            block = None if listener is self._unheard_by else listener.block_for(written)
            if block is not None:
                self.enter_context(block)


def all_optimizers() -> list[Optimizer]:
    """Those that exist in this process. Finding them takes about a tenth of a second."""
    # `isinstance` would ask each object for its `__class__`, which runs the code of proxies.
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer)]
    # A wrapper has no groups of its own, and nor has an optimizer whose constructor has raised.
    return [optimizer for optimizer in found if "param_groups" in vars(optimizer)]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the backward pass that is running has ended, unless it raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    # torch's own hooks for loads belong to one object, are copied with it, and miss an exception.
    nn.Module.load_state_dict = _announced(nn.Module.load_state_dict)  # type: ignore[method-assign]
    Optimizer.load_state_dict = _announced(Optimizer.load_state_dict)  # type: ignore[method-assign]


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> StepArguments:
    arguments = args, kwargs
    for listener in list(_listeners):
        arguments = listener.before_step(optimizer, sys._getframe(1), arguments)
    return arguments


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for listener in list(_listeners):
        listener.after_step(optimizer, sys._getframe(1))


def _announced(load: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(load)
    def load_state_dict(self: object, *arguments: Any, **options: Any) -> Any:
        with Loading() as loading:
            loading.begin([self])
            return load(self, *arguments, **options)

    return load_state_dict

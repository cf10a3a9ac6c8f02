"""Makes an update of each optimizer step, load and block that changes published memory."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from spaces.adapters import hooks
from spaces.adapters.hooks import StepArguments, Written
from spaces.publish.optimizer_rounds import OptimizerRounds
from spaces.publish.publisher import Publisher
from spaces.publish.replays import Replays
from spaces.publish.updates import UpdateBlock, Updates
from spaces.publish.writers import Writers
from spaces_core.arguments import integer
from spaces_core.device import devices


def _writes_after_closure(optimizer: Optimizer) -> bool:
    """Whether a step is known to call its closure once, before it changes anything.

    Lightning runs the forward and the backward pass in the closure, and those need not keep readers
    out.
    """
    home = type(optimizer).step.__module__
    return home.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


class Steps:
    """One rank's `hooks.Listener`. Only the threads that train use it."""

    def __init__(self, updates: Updates, publisher: Publisher) -> None:
        self._updates, self._publisher, self._writers = updates, publisher, Writers(publisher)
        self._rounds = OptimizerRounds(updates, self._writers)
        self._replays = Replays(updates, self._writers, self._number)
        # For each optimizer that was tracked with one, the function that gives a step's version.
        self._numbers: WeakKeyDictionary[Optimizer, Callable[[], int]] = WeakKeyDictionary()

    def watch(self, model: nn.Module | None = None) -> None:
        """Start to listen. Call this whenever live memory is published, with its module if any."""
        if model is not None:
            self._writers.add_model(model)
        hooks.listen(self)
        self._replays.watch()

    def track(self, optimizer: Optimizer, number: Callable[[], int] | None = None) -> None:
        """Make each of this optimizer's steps an update, whatever the step writes."""
        self._writers.add_optimizer(optimizer)
        if number is not None:
            self._numbers[optimizer] = number
        self.watch()

    def block(self, version: int | None) -> AbstractContextManager[None]:
        """The user's `update()` block. Inside a capture, it only marks the CUDA graph."""

        def begin(update: object, is_open: Callable[[], bool]) -> None:
            if devices.is_capturing():
                self._replays.mark_captured_block(version)
            else:
                self._updates.begin(update, is_open, version)

        return UpdateBlock(begin, self._finish_block, self._updates.fail)

    def close(self) -> None:
        hooks.stop_listening(self)
        self._rounds.detach()
        self._replays.close()
        self._numbers.clear()

    def before_step(
        self, optimizer: Optimizer, step: FrameType, arguments: StepArguments
    ) -> StepArguments:
        if devices.is_capturing():
            self._replays.mark_captured(optimizer)
            return arguments
        if not self._writers.writes(optimizer):
            return arguments
        # The model may have moved to a GPU since it was published.
        self._replays.watch()
        self._rounds.before_step(optimizer)
        args, kwargs = arguments
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None and self._makes_no_version(optimizer):
            return arguments
        if closure is None or not _writes_after_closure(optimizer):
            self._updates.begin_in(step)
            return arguments

        def closure_and_begin() -> object:
            loss = closure()
            self._updates.begin_in(step)
            return loss

        return args[:1], kwargs | {"closure": closure_and_begin}

    def after_step(self, optimizer: Optimizer, step: FrameType) -> None:
        if self._updates.is_open(step):
            self._number(step, [optimizer])
            self._rounds.after_step(optimizer, step)

    def end_round(self) -> None:
        self._rounds.end()

    def after_own_load(self, written: Written) -> None:
        if self._writers.is_published(written):
            self._publisher.refresh_with_buffers()

    def block_for(self, written: Written) -> AbstractContextManager[None] | None:
        if not self._writers.is_published(written):
            return None
        self._rounds.end()
        # A load is no training step. Readers check that all ranks have made as many such updates.
        begin = partial(self._updates.begin, is_extra=True)
        return UpdateBlock(begin, self._updates.finish, self._updates.fail)

    def _finish_block(self, update: object) -> None:
        if self._updates.is_open(update) or not devices.is_capturing():
            self._rounds.before_block_ends(update)
            self._updates.finish(update)

    def _makes_no_version(self, optimizer: Optimizer) -> bool:
        """Only torch's own optimizers are known to write nothing when they have no gradients."""
        return (
            self._rounds.is_idle_partner(optimizer)
            and optimizer not in self._numbers
            and _writes_after_closure(optimizer)
        )

    def _number(self, update: object, optimizers: Collection[Optimizer]) -> None:
        """Give the update the version that the user's function says, if these steps have one."""
        for optimizer in optimizers:
            number = self._numbers.get(optimizer)
            if number is not None:
                self._updates.number(update, integer(number(), "version()"))

"""Makes an update of each optimizer step and each load that changes published memory.

When several optimizers train one model, their steps make one version together. The update stays
open after a step while another of them has yet to step. It ends early if the job shows that it
regards the model as whole: by a forward pass, a snapshot, or a second step of the same optimizer.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import cast
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from spaces.adapters import hooks
from spaces.adapters.hooks import StepArguments
from spaces.publish.publisher import Publisher
from spaces.publish.replays import Replays
from spaces.publish.update_block import UpdateBlock
from spaces.publish.updates import Updates
from spaces.publish.writers import Writers, parameters_of
from spaces_core.arguments import integer
from spaces_core.interrupts import with_cleanup
from spaces_core.system import devices


def _writes_after_closure(optimizer: Optimizer) -> bool:
    """Whether a step is known to call its closure once, before it changes anything.

    Lightning runs the forward and the backward pass in it, which need not keep readers out.
    """
    home = type(optimizer).step.__module__
    return home.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(parameter.grad is not None for parameter in parameters_of(optimizer))


class _Round:
    """An update that spans the steps of several optimizers."""

    def __init__(self) -> None:
        self.thread, self.in_backward = threading.get_ident(), hooks.is_in_backward()
        self.stepped: WeakSet[Optimizer] = WeakSet()
        self.forward_hook: RemovableHandle | None = None


class Steps:
    """Used by the threads that train."""

    def __init__(self, updates: Updates, publisher: Publisher) -> None:
        self._updates, self._writers = updates, Writers(publisher)
        self._replays = Replays(self._replay, updates.is_updating, self._writers)
        self._numbers: WeakKeyDictionary[Optimizer, Callable[[], int]] = WeakKeyDictionary()
        self._round: _Round | None = None
        # The optimizers that stepped in the last round.
        self._stepped_together: WeakSet[Optimizer] = WeakSet()

    def watch(self, model: nn.Module | None = None) -> None:
        """Call it whenever live memory is published, with its module if there is one."""
        if model is not None:
            self._writers.add_model(model)
        hooks.listen(self)
        self._replays.watch()

    def track(self, optimizer: Optimizer, number: Callable[[], int] | None = None) -> None:
        """Make this optimizer's steps updates, whatever they write."""
        self._writers.add_optimizer(optimizer)
        if number is not None:
            self._numbers[optimizer] = number
        self.watch()

    def close(self) -> None:
        hooks.stop_listening(self)
        self._take_round()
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
        if self._round is not None and optimizer in self._round.stepped:
            self.end_round()
        args, kwargs = arguments
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None or not _writes_after_closure(optimizer):
            self._updates.begin_in(step)
            return arguments

        def closure_and_begin() -> object:
            loss = closure()
            self._updates.begin_in(step)
            return loss

        return args[:1], kwargs | {"closure": closure_and_begin}

    def after_step(self, optimizer: Optimizer, step: FrameType) -> None:
        if not self._updates.is_open(step):
            return
        self._number(step, [optimizer])
        if self._round is not None:
            self._round.stepped.add(optimizer)
        if self._more_will_step(optimizer, step):
            self._round = self._round or self._begin_round(optimizer)
            self._updates.hand_over(step)
            return
        if (ended := self._take_round()) is not None:
            self._updates.hand_over(ended)
        # A step leaves its results on the current stream, where the next forward runs.
        self._updates.finish(step, all_streams=False)

    def block_for(self, written: Collection[object]) -> AbstractContextManager[None] | None:
        if not self._writers.is_published(written):
            return None
        self.end_round()
        return cast(AbstractContextManager[None], UpdateBlock(self, None))

    def begin(self, update: object, is_open: Callable[[], bool], version: int | None) -> None:
        """For an `UpdateBlock`, as `finish` and `fail` are."""
        if devices.is_capturing():
            self._replays.mark_captured_block(version)
        else:
            self._updates.begin(update, is_open, version)

    def finish(self, update: object) -> None:
        if self._updates.is_open(update) or not devices.is_capturing():
            self._updates.finish(update)

    def fail(self, update: object) -> None:
        self._updates.fail(update)

    def end_round(self) -> None:
        """Publish the steps so far, without waiting for another optimizer's."""
        if self._round is not None and self._round.in_backward:
            # Its backward pass has raised, and has left the model half stepped.
            self._updates.fail(self._take_round())
        self._finish_round()

    def _finish_round(self) -> None:
        if self._round is not None:
            with_cleanup(
                partial(self._updates.finish, self._round, all_streams=False), self._take_round
            )

    def _take_round(self) -> _Round | None:
        ended, self._round = self._round, None
        if ended is not None:
            self._stepped_together = ended.stepped
            if ended.forward_hook is not None:
                ended.forward_hook.remove()
        return ended

    def _more_will_step(self, optimizer: Optimizer, step: FrameType) -> bool:
        if self._updates.has_others_open(step, self._round):
            return False
        if hooks.is_in_backward():
            return True
        stepped = () if self._round is None else self._round.stepped
        # A partner may have no gradient on this rank and some on another. Both must count alike.
        return any(
            partner in self._stepped_together or _has_gradients(partner)
            for partner in self._writers.partners(optimizer)
            if partner not in stepped
        )

    def _begin_round(self, first: Optimizer) -> _Round:
        begun = _Round()
        begun.stepped.add(first)

        def before_forward(*_: object) -> None:
            if threading.get_ident() == begun.thread:
                self.end_round()

        if begun.in_backward:
            hooks.after_backward(self._finish_round)
        else:
            begun.forward_hook = register_module_forward_pre_hook(before_forward)
        self._round = begun
        self._updates.begin(begun, lambda: self._round is begun, None)
        return begun

    def _number(self, update: object, optimizers: Collection[Optimizer]) -> None:
        for optimizer in optimizers:
            if (number := self._numbers.get(optimizer)) is not None:
                self._updates.number(update, integer(number(), "version()"))

    def _replay(self, frame: FrameType, replay: Callable[[], Collection[Optimizer] | None]) -> None:
        self._updates.begin_in(frame)
        if (stepped := replay()) is None:
            self._updates.cancel(frame)
        else:
            self._number(frame, stepped)
            self._updates.finish(frame, all_streams=False)

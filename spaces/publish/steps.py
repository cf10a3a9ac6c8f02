"""Makes an update of each optimizer step and each load that changes published memory.

When several optimizers train one model, their steps make one version together. The update stays
open after a step while another of them has gradients that it has not used. It ends early if the job
shows that it regards the model as whole, as by a forward pass, a snapshot or a repeated step.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import cast
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from spaces.adapters import hooks
from spaces.adapters.hooks import StepArguments, Written
from spaces.adapters.optimizers import write_count
from spaces.publish.publisher import Publisher
from spaces.publish.replays import Replays
from spaces.publish.update_block import UpdateBlock
from spaces.publish.updates import Updates
from spaces.publish.writers import Writers, parameters_of
from spaces_core.arguments import integer
from spaces_core.device import devices
from spaces_core.threads.interrupts import with_cleanup


def _writes_after_closure(optimizer: Optimizer) -> bool:
    """Whether a step is known to call its closure once, before it changes anything.

    Lightning runs the forward and the backward pass in it, which need not keep readers out.
    """
    home = type(optimizer).step.__module__
    return home.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def _gradient_of(optimizer: Optimizer) -> torch.Tensor | None:
    """One gradient, which stands for all of the optimizer's."""
    gradients = (parameter.grad for parameter in parameters_of(optimizer))
    return next((gradient for gradient in gradients if gradient is not None), None)


class _Round:
    """An update that spans the steps of several optimizers."""

    def __init__(self) -> None:
        self.thread, self.in_backward = threading.get_ident(), hooks.is_in_backward()
        self.stepped: WeakSet[Optimizer] = WeakSet()
        self.forward_hook: RemovableHandle | None = None


class _LoadBrackets:
    """Makes an update that is no training step. Readers check that all ranks have made as many."""

    def __init__(self, updates: Updates) -> None:
        self._updates = updates

    def begin(self, update: object, is_open: Callable[[], bool], version: int | None) -> None:
        self._updates.begin(update, is_open, version, is_extra=True)

    def finish(self, update: object) -> None:
        self._updates.finish(update)

    def fail(self, update: object) -> None:
        self._updates.fail(update)


class Steps:
    """Used by the threads that train."""

    def __init__(self, updates: Updates, publisher: Publisher) -> None:
        self._updates, self._publisher, self._writers = updates, publisher, Writers(publisher)
        self._replays = Replays(self._replay, updates.is_updating, self._writers)
        self._numbers: WeakKeyDictionary[Optimizer, Callable[[], int]] = WeakKeyDictionary()
        self._round: _Round | None = None
        # For each optimizer with partners: the gradient of its last step, and its write count.
        self._used: WeakKeyDictionary[Optimizer, tuple[ref[torch.Tensor], int]] = (
            WeakKeyDictionary()
        )
        # The optimizers whose steps made the last version.
        self._last_stepped: WeakSet[Optimizer] = WeakSet()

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
        if closure is None and self._is_idle_partner(optimizer):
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
        if not self._updates.is_open(step):
            return
        self._number(step, [optimizer])
        if self._round is not None:
            self._round.stepped.add(optimizer)
        if self._updates.has_others_open(step, self._round):
            # The step is inside another, or inside a block. The outer one decides what comes next.
            self._updates.finish(step, all_streams=False)
            return
        partners = list(self._writers.partners(optimizer))
        if partners and (gradient := _gradient_of(optimizer)) is not None:
            self._used[optimizer] = ref(gradient), write_count(gradient)
        if hooks.is_in_backward() or any(map(self._is_due, partners)):
            self._round = self._round or self._begin_round(optimizer)
            self._updates.hand_over(step)
            return
        if (ended := self._take_round()) is not None:
            self._updates.hand_over(ended)
        elif partners:
            self._last_stepped = WeakSet([optimizer])
        # A step leaves its results on the current stream, where the next forward runs.
        self._updates.finish(step, all_streams=False)

    def after_own_load(self, written: Written) -> None:
        if self._writers.is_published(written):
            self._publisher.refresh_with_buffers()

    def block_for(self, written: Written) -> AbstractContextManager[None] | None:
        if not self._writers.is_published(written):
            return None
        self.end_round()
        return cast(AbstractContextManager[None], UpdateBlock(_LoadBrackets(self._updates), None))

    def begin(self, update: object, is_open: Callable[[], bool], version: int | None) -> None:
        """For an `UpdateBlock`, as `finish` and `fail` are."""
        if devices.is_capturing():
            self._replays.mark_captured_block(version)
        else:
            self._updates.begin(update, is_open, version)

    def finish(self, update: object) -> None:
        if self._updates.is_open(update) or not devices.is_capturing():
            if self._round is not None and not self._updates.has_others_open(update, self._round):
                self._finish_round()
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
            self._last_stepped = ended.stepped
            if ended.forward_hook is not None:
                ended.forward_hook.remove()
        return ended

    def _is_due(self, partner: Optimizer) -> bool:
        """Whether it has yet to step in this round, with gradients that it has not used."""
        if self._round is not None and partner in self._round.stepped:
            return False
        if (gradient := _gradient_of(partner)) is None:
            return False
        used, writes = self._used.get(partner, (None, 0))
        return used is None or used() is not gradient or writes != write_count(gradient)

    def _is_idle_partner(self, optimizer: Optimizer) -> bool:
        """Whether its step writes nothing, and belongs to the version that a partner has just made.

        It may have gradients on another rank, and both ranks must count the same versions.
        """
        if not self._last_stepped or optimizer in self._last_stepped or optimizer in self._numbers:
            return False
        if self._last_stepped.isdisjoint(self._writers.partners(optimizer)):
            return False
        return _writes_after_closure(optimizer) and _gradient_of(optimizer) is None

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

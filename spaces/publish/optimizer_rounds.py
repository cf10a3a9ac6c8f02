"""Joins the steps of several optimizers that train one model into a single version.

Such optimizers are partners, and their steps of one iteration are a round. The round keeps an
update open after a step while a partner still has gradients that it has not used. The round ends
early if the job shows that it regards the model as complete: by a forward pass, a snapshot, or a
second step of the same optimizer. Steps that run inside a backward pass form a round that ends with
that pass.
"""

from __future__ import annotations

import threading
from functools import partial
from types import FrameType
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from spaces.adapters import hooks
from spaces.adapters.optimizers import write_count
from spaces.publish.updates import Updates
from spaces.publish.writers import Writers, parameters_of
from spaces_core.threads.interrupts import with_cleanup

# A gradient that a step has used, and its write count at that time.
_UsedGradient = tuple[ref[torch.Tensor], int]


def _gradient_of(optimizer: Optimizer) -> torch.Tensor | None:
    """The optimizer's first gradient, which stands for all of its gradients."""
    gradients = (parameter.grad for parameter in parameters_of(optimizer))
    return next((gradient for gradient in gradients if gradient is not None), None)


class _Round:
    """An open round. It is also the key of the round's update."""

    def __init__(self, first: Optimizer) -> None:
        self.thread, self.in_backward = threading.get_ident(), hooks.is_in_backward()
        self.stepped = WeakSet([first])
        self.forward_hook: RemovableHandle | None = None


class OptimizerRounds:
    """Decides when a step's version is published. Only the threads that train use it."""

    def __init__(self, updates: Updates, writers: Writers) -> None:
        self._updates, self._writers = updates, writers
        self._round: _Round | None = None
        # For each optimizer that has partners, the gradient of its last step.
        self._used: WeakKeyDictionary[Optimizer, _UsedGradient] = WeakKeyDictionary()
        # The optimizers whose steps made the last version.
        self._last_stepped: WeakSet[Optimizer] = WeakSet()

    def before_step(self, optimizer: Optimizer) -> None:
        """A second step of one optimizer belongs to the next round."""
        if self._round is not None and optimizer in self._round.stepped:
            self.end()

    def after_step(self, optimizer: Optimizer, step: FrameType) -> None:
        """End the step's update. Publish its version, or leave that to the round."""
        if self._round is not None:
            self._round.stepped.add(optimizer)
        if self._updates.has_others_open(step, self._round):
            # The step is inside another step or a block, whose end decides what comes next.
            self._updates.finish(step, all_streams=False)
            return
        partners = list(self._writers.partners(optimizer))
        gradient = _gradient_of(optimizer) if partners else None
        if gradient is not None:
            self._used[optimizer] = ref(gradient), write_count(gradient)
        if hooks.is_in_backward() or any(map(self._is_due, partners)):
            if self._round is None:
                self._begin(optimizer)
            self._updates.hand_over(step)
            return
        ended = self.detach()
        if ended is not None:
            self._updates.hand_over(ended)
        elif partners:
            self._last_stepped = WeakSet([optimizer])
        # A step leaves its results on the current stream, where the next forward runs.
        self._updates.finish(step, all_streams=False)

    def before_block_ends(self, update: object) -> None:
        """The outermost `update()` block ends the round that is open inside it."""
        if self._round is not None and not self._updates.has_others_open(update, self._round):
            self._finish()

    def end(self) -> None:
        """Publish the steps so far, without waiting for another optimizer's."""
        if self._round is not None and self._round.in_backward:
            # The round outlived its backward pass, so that pass raised with the model half stepped.
            self._updates.fail(self.detach())
        self._finish()

    def detach(self) -> _Round | None:
        """Forget the open round and return it. The caller ends the round's update."""
        ended, self._round = self._round, None
        if ended is not None:
            self._last_stepped = ended.stepped
            if ended.forward_hook is not None:
                ended.forward_hook.remove()
        return ended

    def is_idle_partner(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer has no gradients, and a partner has just made a version without it.

        Its step then belongs to that version. It may have had gradients on another rank, where the
        round waited for it, and both ranks must count the same versions.
        """
        if not self._last_stepped or optimizer in self._last_stepped:
            return False
        if self._last_stepped.isdisjoint(self._writers.partners(optimizer)):
            return False
        return _gradient_of(optimizer) is None

    def _is_due(self, partner: Optimizer) -> bool:
        """Whether the partner has not stepped in this round, and has gradients it has not used."""
        if self._round is not None and partner in self._round.stepped:
            return False
        gradient = _gradient_of(partner)
        if gradient is None:
            return False
        used, writes = self._used.get(partner, (None, 0))
        return used is None or used() is not gradient or writes != write_count(gradient)

    def _begin(self, first: Optimizer) -> None:
        begun = _Round(first)

        def before_forward(*_: object) -> None:
            if threading.get_ident() == begun.thread:
                self.end()

        if begun.in_backward:
            hooks.after_backward(self._finish)
        else:
            begun.forward_hook = register_module_forward_pre_hook(before_forward)
        self._round = begun
        self._updates.begin(begun, lambda: self._round is begun)

    def _finish(self) -> None:
        if self._round is not None:
            with_cleanup(partial(self._updates.finish, self._round, all_streams=False), self.detach)

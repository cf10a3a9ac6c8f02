"""Brackets changes to published memory, by hand or through an optimizer's hooks."""

# ruff: noqa: SLF001 (sys._getframe and sys._current_frames are documented)
from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Collection, Hashable
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from spaces.publish.publisher import Publisher
from spaces.publish.replays import Replays
from spaces_core.arguments import integer
from spaces_core.errors import SettingError
from spaces_core.manifest import NUMBERING_ADVICE
from spaces_core.system import devices
from spaces_server.store.versions import Versions


def _is_running(thread: int, frame: FrameType) -> bool:
    current = sys._current_frames().get(thread)
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


def _writes_after_closure(optimizer: Optimizer) -> bool:
    """Whether a step is known to call its closure once, before it changes anything.

    Lightning runs the forward and the backward pass in it, which need not keep readers out.
    """
    home = type(optimizer).step.__module__
    return home.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


def _parameters(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


class Updates:
    """Used by the threads that train."""

    def __init__(self, versions: Versions, publisher: Publisher, world_size: int) -> None:
        self._versions, self._publisher, self._world_size = versions, publisher, world_size
        self._hooks: dict[Hashable, list[RemovableHandle]] = {}
        # For each update that has begun and not ended, a test of whether its code still runs.
        self._open: dict[Hashable, Callable[[], bool]] = {}
        self._step_numbers: dict[Optimizer, Callable[[], int]] = {}
        # The tracked optimizers that have made a version of one step of theirs.
        self._stepped_alone: list[Optimizer] = []
        self.models: WeakSet[nn.Module] = WeakSet()
        self._replays = Replays(self._replay, self._is_updating)

    def begin(self, update: Hashable, is_open: Callable[[], bool], version: int | None) -> None:
        if devices.is_capturing():
            if version is not None:
                raise SettingError(
                    f"Every replay of this graph would be version {version}. Capture the block "
                    "with no version, and put `with space.update(version=):` around each replay."
                )
            self._replays.mark_captured()
            return
        try:
            self._fail_abandoned()
            self._open[update] = is_open
            self._versions.begin(update, version)
        except BaseException:
            self.fail(update)
            raise

    def finish(self, update: Hashable, *, all_streams: bool = True) -> None:
        if update not in self._open and devices.is_capturing():
            return
        try:
            unsure = self._publish(update, all_streams)
        except BaseException:
            self.fail(update)
            raise
        if unsure:
            self._warn_of_drift()

    def fail(self, update: Hashable) -> None:
        self._versions.end(update, done=False)
        self._open.pop(update, None)

    def raise_version(self, version: int, *, numbered: bool = False) -> None:
        """Publish a version at which nothing has changed but a snapshot."""
        update = object()
        try:
            self._versions.begin(update, version, for_snapshot=not numbered)
            unsure = self._publish(update, all_streams=None)
        except BaseException:
            # It has written nothing, so there is no reason to keep readers out.
            self._versions.end(update, done=True)
            raise
        if unsure:
            self._warn_of_drift()

    def track(self, optimizer: Optimizer, number: Callable[[], int] | None) -> None:
        def before(_: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # A step that raises fires no second hook. Its frame tells it from one that is running.
            step = sys._getframe(1)
            if devices.is_capturing():
                return self._replays.mark_captured(optimizer)
            begin = partial(
                self.begin, step, partial(_is_running, threading.get_ident(), step), None
            )
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            if closure is None or not _writes_after_closure(optimizer):
                return begin()

            def closure_and_begin() -> object:
                loss = closure()
                begin()
                return loss

            return args[:1], kwargs | {"closure": closure_and_begin}

        def after(*_: object) -> None:
            if (step := sys._getframe(1)) not in self._open:
                return
            self._finish_step(step, [optimizer])
            if optimizer not in self._stepped_alone and not self._versions.updating_here():
                self._stepped_alone.append(optimizer)
                self._warn_of_half_steps(optimizer)

        self._replays.track(optimizer)
        if number is not None:
            self._step_numbers[optimizer] = number
        if optimizer not in self._hooks:
            self._hooks[optimizer] = [
                optimizer.register_step_pre_hook(before),
                optimizer.register_step_post_hook(after),
            ]

    def keep_hooks(self, key: Hashable, hooks: list[RemovableHandle]) -> None:
        """Remove these hooks when the rank closes, and those that had the key before at once."""
        for hook in self._hooks.get(key, ()):
            hook.remove()
        self._hooks[key] = hooks

    def close(self) -> None:
        for key in self._hooks:
            self.keep_hooks(key, [])
        for kept in (self._hooks, self._open, self._step_numbers, self._stepped_alone):
            kept.clear()
        self._replays.close()

    def _is_updating(self) -> bool:
        """Whether this thread is inside an update. One that has raised does not count."""
        self._fail_abandoned()
        return self._versions.updating_here()

    def _finish_step(self, step: Hashable, optimizers: Collection[Optimizer]) -> None:
        for optimizer in optimizers:
            if (number := self._step_numbers.get(optimizer)) is not None:
                self._versions.begin(step, integer(number(), "version()"))
        # A step leaves its results on the current stream, where the next forward runs.
        self.finish(step, all_streams=False)

    def _replay(self, replay: Callable[[], Collection[Optimizer] | None]) -> None:
        update = sys._getframe()
        self.begin(update, partial(_is_running, threading.get_ident(), update), None)
        if (stepped := replay()) is not None:
            self._finish_step(update, stepped)
        else:
            self._versions.end(update, done=True, wrote=False)
            self._open.pop(update, None)

    def _publish(self, update: Hashable, all_streams: bool | None) -> bool:
        """Gives whether this version is the first whose number is in doubt.

        It follows the kernels on all streams, on the current ones, or with None on none.
        """
        self._fail_abandoned()
        self._publisher.refresh()
        writers = () if all_streams is None else self._publisher.writers()
        events = devices.record(writers, all_streams=bool(all_streams))
        before = self._versions.numbering.unsure_since
        self._versions.end(update, done=True, after=events)
        self._open.pop(update, None)
        return not before and self._versions.numbering.unsure_since > 0

    def _warn_of_drift(self) -> None:
        if self._world_size > 1:
            warnings.warn(
                "An update or a snapshot raised on this rank before its version "
                f"{self._versions.numbering.unsure_since}. Unless it was repeated, this rank's "
                "versions now mean other steps than the other ranks', and a pull mixes two steps. "
                f"{NUMBERING_ADVICE}",
                stacklevel=4,
            )

    def _fail_abandoned(self) -> None:
        for update, is_open in list(self._open.items()):
            if not is_open():
                self.fail(update)

    def _warn_of_half_steps(self, optimizer: Optimizer) -> None:
        mine = _parameters(optimizer)
        models = [set(map(id, model.parameters())) for model in self.models]
        mine_in = [model for model in models if model & mine]
        for other in self._stepped_alone:
            theirs = _parameters(other)
            # One that takes over all of the other's parameters is its successor.
            if theirs <= mine or (mine_in and not any(model & theirs for model in mine_in)):
                continue
            warnings.warn(
                f"Two tracked optimizers, {type(other).__name__} and {type(optimizer).__name__}, "
                "each publish a version with their step, so a reader can get a model that only one "
                "of them has stepped. Put both steps inside one `with space.update():`.",
                stacklevel=4,
            )
            return

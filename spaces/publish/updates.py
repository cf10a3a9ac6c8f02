"""Brackets changes to published memory, by hand or through an optimizer's hooks."""

# ruff: noqa: SLF001 (sys._getframe and sys._current_frames are documented)
from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch.utils.hooks import RemovableHandle

from spaces.publish.publisher import Publisher
from spaces_server.store.versions import Versions


def _is_running(thread: int, frame: FrameType) -> bool:
    current = sys._current_frames().get(thread)
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


class Updates:
    """Used by the threads that train."""

    def __init__(self, versions: Versions, publisher: Publisher) -> None:
        self._versions, self._publisher = versions, publisher
        self._hooks: dict[Hashable, list[RemovableHandle]] = {}
        # The frame that called the first hook, for each step whose second has not fired.
        self._steps: dict[FrameType, int] = {}

    @contextmanager
    def update(self, version: int | None) -> Iterator[None]:
        update = object()
        try:
            self._begin(update, None if version is None else operator.index(version))
            yield
            self._finish(update)
        except BaseException:
            self._end_failed_steps()
            self._versions.end(update, done=False)
            raise

    def track(self, optimizer: torch.optim.Optimizer) -> None:
        def before(*_: object) -> None:
            step = sys._getframe(1)
            self._steps[step] = threading.get_ident()
            try:
                self._begin(step, None)
            except BaseException:
                self._versions.end(step, done=False)
                raise

        def after(*_: object) -> None:
            if (step := sys._getframe(1)) in self._steps:
                try:
                    self._finish(step)
                except BaseException:
                    self._versions.end(step, done=False)
                    raise
                del self._steps[step]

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
        self._hooks.clear()
        self._steps.clear()

    def _begin(self, update: Hashable, version: int | None) -> None:
        self._end_failed_steps()
        self._versions.begin(update, version)

    def _finish(self, update: Hashable) -> None:
        self._end_failed_steps()
        self._publisher.refresh()
        self._publisher.finish_writes()
        self._versions.end(update, done=True)

    def _end_failed_steps(self) -> None:
        """A step that raises fires no second hook. Its frame tells it from one that is running."""
        for frame, thread in list(self._steps.items()):
            if not _is_running(thread, frame):
                self._versions.end(frame, done=False)
                self._steps.pop(frame, None)

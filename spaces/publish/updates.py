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
        self._begin(None if version is None else operator.index(version))
        try:
            yield
        except BaseException:
            self._end_failed_steps()
            self._versions.end(done=False)
            raise
        self._end()

    def track(self, optimizer: torch.optim.Optimizer) -> None:
        def before(*_: object) -> None:
            self._begin(None)
            self._steps[sys._getframe(1)] = threading.get_ident()

        def after(*_: object) -> None:
            if self._steps.pop(sys._getframe(1), None) is not None:
                self._end()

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

    def _begin(self, version: int | None) -> None:
        self._end_failed_steps()
        self._versions.begin(version)

    def _end(self) -> None:
        done = False
        try:
            self._end_failed_steps()
            self._publisher.refresh()
            self._publisher.finish_writes()
            done = True
        finally:
            self._versions.end(done=done)

    def _end_failed_steps(self) -> None:
        """A step that raises fires no second hook. Its frame tells it from one that is running."""
        for frame, thread in list(self._steps.items()):
            if not _is_running(thread, frame):
                del self._steps[frame]
                self._versions.end(done=False)

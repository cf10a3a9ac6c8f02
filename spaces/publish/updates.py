"""Opens and ends the updates of a rank, and publishes a version at the end of each."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from functools import partial, wraps
from types import FrameType
from typing import Any

from spaces.adapters.groups import collectives_so_far
from spaces.publish.publisher import Publisher
from spaces_core.device import devices
from spaces_server.store.versions import Versions


def _is_running(thread: int, frame: FrameType) -> bool:
    current = sys._current_frames().get(thread)  # noqa: SLF001
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


class Updates:
    """The open updates. Those that overlap publish one version together.

    Each update has a key, which may be any object. An update whose code stops running without
    ending it, as after a Ctrl-C, is failed by the next call. Only the threads that train use this.
    """

    def __init__(self, versions: Versions, publisher: Publisher, world_size: int) -> None:
        self._versions, self._publisher = versions, publisher
        # Readers compare the ranks' counts of collectives. A single rank needs none.
        self._count_collectives = collectives_so_far if world_size > 1 else lambda: 0
        # The first count installs the hooks that leave out sends and receives, so make it now.
        self._count_collectives()
        # For each update that has begun and not ended, a test of whether its code still runs.
        self._open: dict[Hashable, Callable[[], bool]] = {}

    def is_open(self, update: Hashable) -> bool:
        return update in self._open

    def has_others_open(self, *known: Hashable) -> bool:
        return not self._open.keys() <= set(known)

    def is_updating(self) -> bool:
        """Whether this thread is inside an update. One that has raised does not count."""
        self._fail_abandoned()
        return self._versions.updating_here()

    def begin(
        self,
        update: Hashable,
        is_open: Callable[[], bool],
        version: int | None = None,
        *,
        is_extra: bool = False,
    ) -> None:
        """Keep readers out. `is_open` tells whether the update's code still runs.

        An update that `is_extra`, such as a load, stands for no training step.
        """
        try:
            self._fail_abandoned()
            self._open[update] = is_open
            self._versions.begin(update, version, is_extra=is_extra)
        except BaseException:
            self.fail(update)
            raise

    def begin_in(self, frame: FrameType) -> None:
        """Begin an update whose key is `frame`. The update fails if the frame ends first."""
        self.begin(frame, partial(_is_running, threading.get_ident(), frame))

    def number(self, update: Hashable, version: int) -> None:
        """Give an open update the version that it is to publish."""
        self._versions.begin(update, version)

    def finish(self, update: Hashable, *, all_streams: bool = True) -> None:
        """End an update that has succeeded. The last open update to end publishes the version."""
        try:
            self._publish(update, all_streams)
        except BaseException:
            self.fail(update)
            raise

    def hand_over(self, update: Hashable) -> None:
        """End an update, and leave the publishing to another that is still open."""
        self._versions.end(update, done=True, after=devices.record(self._publisher.writers()))
        self._open.pop(update, None)

    def cancel(self, update: Hashable) -> None:
        """End an update that has written nothing."""
        self._versions.end(update, done=True, wrote=False)
        self._open.pop(update, None)

    def fail(self, update: Hashable) -> None:
        """End an update that has raised. Readers stay out until another update succeeds."""
        self._versions.end(update, done=False)
        self._open.pop(update, None)

    def raise_version(self, version: int, *, numbered: bool = False) -> None:
        """Publish a version at which nothing has changed but a snapshot."""
        update = object()
        try:
            self._versions.begin(update, version, is_extra=not numbered)
            self._publish(update, all_streams=False)
        except BaseException:
            # This update has written nothing, so there is no reason to keep readers out.
            self._versions.end(update, done=True)
            raise

    def close(self) -> None:
        self._open.clear()

    def _publish(self, update: Hashable, all_streams: bool) -> None:
        """Readers see the version after the kernels on all streams, or on the current ones."""
        self._fail_abandoned()
        self._publisher.refresh()
        events = devices.record(self._publisher.writers(), all_streams=all_streams)
        self._versions.end(update, done=True, after=events, collectives=self._count_collectives())
        self._open.pop(update, None)

    def _fail_abandoned(self) -> None:
        for update, is_open in list(self._open.items()):
            if not is_open():
                self.fail(update)


class _WatchedExit:
    """Binds `__exit__`, and notes a weak reference to the result in the block's `statement`."""

    def __get__(self, block: UpdateBlock | None, kind: object) -> Callable[..., None]:
        if block is None:
            return UpdateBlock.leave
        bound = partial(block.leave)
        block.statement = weakref.ref(bound)
        return bound


class UpdateBlock:
    """A context manager and a decorator, which passes the key of its update to three functions.

    `begin` also gets a test of whether the block still runs. `finish` is called when the block
    ends, or `fail` if it raises.

    A Ctrl-C during the last line of a block is raised on the way into `__exit__`, before any of
    that method's code. The update would stay open, and all later updates would count as nested in
    it. But a `with` statement keeps the bound `__exit__` for exactly as long as the statement runs.
    So a weak reference to the bound method shows whether the block is still running.
    """

    __exit__ = _WatchedExit()

    def __init__(
        self,
        begin: Callable[[Hashable, Callable[[], bool]], None],
        finish: Callable[[Hashable], None],
        fail: Callable[[Hashable], None],
    ) -> None:
        self._begin, self._finish, self._fail, self._update = begin, finish, fail, object()
        self.statement: Callable[[], object] = lambda: None

    def __enter__(self) -> None:
        # A block whose `__enter__` is called by hand stays open until it is left or freed.
        alive = weakref.ref(self) if self.statement() is None else self.statement
        self._begin(self._update, lambda: alive() is not None)

    def leave(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._finish(self._update)
        else:
            self._fail(self._update)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def updating(*arguments: Any, **options: Any) -> Any:
            with UpdateBlock(self._begin, self._finish, self._fail):
                return function(*arguments, **options)

        return updating

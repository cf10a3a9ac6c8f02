"""Releases what an object owned once it is gone, on a thread of the library's own.

`weakref.finalize` would run Python on whichever thread frees the object. That may hold any lock,
and on the main thread it would swallow a Ctrl-C.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from spaces_core.limits import STALL_SECONDS
from spaces_core.threads.interrupts import start_thread_soon

_log = logging.getLogger("spaces")


class _Watch(weakref.ref[object]):
    __slots__ = ("release",)
    release: Callable[[], object]


class _Finalizers:
    """The thread holds the lock for as long as it runs."""

    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}
        self._freed: SimpleQueue[_Watch | None] = SimpleQueue()
        self._running = threading.Lock()

    def add(self, thing: object, release: Callable[[], object]) -> None:
        watch = _Watch(thing, self._freed.put)
        watch.release = release
        self._watches[id(watch)] = watch
        if not self._running.locked():
            start_thread_soon(self._run, "spaces-free", lambda _: None)

    def stop(self) -> None:
        """A thread that frees a tensor while the interpreter ends would abort the process."""
        self._freed.put(None)
        self._running.acquire(timeout=STALL_SECONDS)

    def _run(self) -> None:
        if self._running.acquire(blocking=False):
            while self._release_next():
                pass
            self._running.release()

    def _release_next(self) -> bool:
        if (watch := self._freed.get()) is None:
            return False
        try:
            self._watches.pop(id(watch)).release()
        except Exception as error:
            _log.debug("Memory was not released: %r", error)
        return True


# The last is this process's. A forked child must leave its parent's mappings and CUDA alone.
_generations = [_Finalizers()]
os.register_at_fork(after_in_child=lambda: _generations.append(_Finalizers()))
atexit.register(lambda: _generations[-1].stop())


def when_freed(thing: object, release: Callable[[], object]) -> None:
    """Releases run in the order in which their things were freed, and must not block."""
    _generations[-1].add(thing, release)

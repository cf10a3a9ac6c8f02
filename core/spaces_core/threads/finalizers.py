"""Releases what an object owned once that object is gone, on a thread of the library's own.

`weakref.finalize` would run Python code on whichever thread frees the object. That thread may hold
any lock, and if it is the main thread, the finalizer would swallow a Ctrl-C.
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
    """One process's watched objects. Its thread holds `_running` for as long as it runs."""

    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}
        self._freed: SimpleQueue[_Watch | None] = SimpleQueue()
        self._running = threading.Lock()

    def add(self, thing: object, release: Callable[[], object]) -> None:
        watch = _Watch(thing, self._freed.put)
        watch.release = release
        self._watches[id(watch)] = watch
        if not self._running.locked():
            start_thread_soon(self._run, "spaces-free")

    def stop(self) -> None:
        """End the thread at exit, since freeing a tensor any later would abort the process."""
        self._freed.put(None)
        self._running.acquire(timeout=STALL_SECONDS)

    def _run(self) -> None:
        if self._running.acquire(blocking=False):
            while self._release_next():
                pass
            self._running.release()

    def _release_next(self) -> bool:
        watch = self._freed.get()
        if watch is None:
            return False
        try:
            self._watches.pop(id(watch)).release()
        except Exception as error:
            _log.debug("Memory was not released: %r", error)
        return True


# The last entry is this process's. A forked child starts a new one, and keeps the earlier ones
# unused, because it must leave its parent's mappings and CUDA memory alone.
_generations = [_Finalizers()]
os.register_at_fork(after_in_child=lambda: _generations.append(_Finalizers()))
atexit.register(lambda: _generations[-1].stop())


def when_freed(thing: object, release: Callable[[], object]) -> None:
    """Call `release`, which must not block, after `thing` is freed.

    Calls keep the order of the frees.
    """
    _generations[-1].add(thing, release)

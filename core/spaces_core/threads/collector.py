"""Keeps Python's garbage collector out of work that makes several objects for each tensor.

Such objects outlive a few young collections, and so bring on a full one. That takes 0.1 s once
torch is imported, and far longer beside a framework, although it finds nothing to free.
"""

import gc
import os
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import TypeVar

from spaces_core.threads.interrupts import with_cleanup

Result = TypeVar("Result")

# The ids of the threads that keep the collector off.
_pauses: set[int] = set()
# Python 3.12 freezes a few hundred objects itself. A program's `gc.freeze()` takes far more.
_FROZEN_BY_PYTHON = 1000


def without_collector(work: Callable[[], Result]) -> Result:
    """Call `work` with the collector off, except while it waits for storage, a device or a peer.

    The pause holds for all threads, so keep the rest of the work short.
    """
    if not gc.isenabled():
        return work()
    pause = threading.get_ident()

    def run() -> Result:
        _pauses.add(pause)
        gc.disable()
        return work()

    def end() -> None:
        gc.enable()
        _pauses.discard(pause)

    return with_cleanup(run, end)


def import_without_collector(name: str) -> ModuleType:
    """Import a module, and put its objects into the oldest generation without a collection."""
    if name in sys.modules or not gc.isenabled():
        return import_module(name)
    # The program's young garbage must not grow old with them.
    gc.collect(1)

    def run() -> ModuleType:
        module = import_module(name)
        if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            with_cleanup(gc.freeze, gc.unfreeze)
        return module

    return without_collector(run)


def while_collecting(wait: Callable[[], object]) -> None:
    """Suspend this thread's pause, if it has one, for a wait that may be long."""
    if threading.get_ident() not in _pauses:
        wait()
        return
    gc.enable()
    wait()
    gc.disable()


def _end_pauses() -> None:
    """A forked child lacks the thread that would end the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_pauses)

"""Keeps Python's garbage collector out of work that makes several objects for each tensor.

Such objects outlive a few young collections, and so bring on a full one. That takes 0.1 s once
torch is imported, and far longer beside a framework, although it finds nothing to free.
"""

import gc
import os
from collections.abc import Callable
from typing import TypeVar

from spaces_core.threads.interrupts import with_cleanup

Result = TypeVar("Result")

# Has an item while this module keeps the collector off.
_pauses: set[object] = set()


def without_collector(work: Callable[[], Result]) -> Result:
    """Call `work` with the collector off. That holds for all threads, so keep the work short."""
    if not gc.isenabled():
        return work()
    pause = object()

    def run() -> Result:
        _pauses.add(pause)
        gc.disable()
        return work()

    def end() -> None:
        gc.enable()
        _pauses.discard(pause)

    return with_cleanup(run, end)


def _end_pauses() -> None:
    """A forked child lacks the thread that would end the pause."""
    if _pauses:
        _pauses.clear()
        gc.enable()


os.register_at_fork(after_in_child=_end_pauses)

"""Gets the library's threads the GIL beside a busy Python loop, for as long as they have work.

A thread that waits for the GIL asks its holder to let go only after a whole switch interval, which
is 5 ms by default. CPython starts that wait afresh whenever the holder releases the GIL, even if
the holder has it back before the waiter wakes. So a loop that makes a short system call more often
than once in an interval shuts out another thread, for seconds at a time.

The interval is therefore short while any `Haste` is on, and Python's own at all other times. An
interval that the program has chosen is left alone.
"""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial

from spaces_core.threads.interrupts import retry_on_interrupt

# The odd number tells this module's interval from one that the program has chosen.
_SHORT_MICROSECONDS, _PYTHONS_MICROSECONDS = 199, 5000

# The references are weak. If a Ctrl-C skips `end`, the `Haste` still ends when it is freed.
_on: set[weakref.ref[Haste]] = set()


class Haste:
    """Keeps the switch interval short from its creation until `end`, or until its block ends.

    A starved thread can run no code to help itself. So create it before handing work over.
    """

    def __init__(self) -> None:
        self.resume()

    def resume(self) -> None:
        _on.add(weakref.ref(self, _end))
        _set_interval()

    def end(self, *_: object) -> None:
        retry_on_interrupt(partial(_end, weakref.ref(self)))

    def __enter__(self) -> Haste:
        return self

    __exit__ = end


def in_haste(work: Callable[[], object]) -> Callable[[], None]:
    """Wrap work for another thread in a `Haste`, which is on from now until the work has run."""
    haste = Haste()

    def run() -> None:
        with haste:
            work()

    return run


def _end(haste: weakref.ref[Haste]) -> None:
    _on.discard(haste)
    _set_interval()


def _set_interval() -> None:
    """Match the interval to `_on`. No lock guards either, so check again after each change."""
    while True:
        current = round(sys.getswitchinterval() * 1e6)
        if current != (_PYTHONS_MICROSECONDS if _on else _SHORT_MICROSECONDS):
            return
        wanted = _SHORT_MICROSECONDS if current == _PYTHONS_MICROSECONDS else _PYTHONS_MICROSECONDS
        # Python rounds down to whole microseconds.
        sys.setswitchinterval((wanted + 0.5) / 1e6)


def _end_all() -> None:
    """A forked child lacks the threads that have work."""
    _on.clear()
    _set_interval()


os.register_at_fork(after_in_child=_end_all)

"""Tells whether a program that closes a space without an exception was cut short all the same.

A job that is preempted often catches SIGTERM, saves, and leaves in good order. Handlers come and
go, but Python writes the number of each signal that it handles to its wakeup pipe, so that is read
instead. An exit handler is not told of the exit status, so `sys.exit` and the built-in `exit`
are wrapped to note it.
"""

from __future__ import annotations

import dis
import functools
import inspect
import os
import signal
import sys
import threading
import traceback
from _sitebuiltins import Quitter
from contextlib import suppress
from types import FrameType
from typing import NoReturn

# The two ends of the wakeup pipe, and how many SIGTERMs have been read from it.
_pipe: tuple[int, int] | None = None
_terminations = 0
# The program's outermost frame, if the main thread's last call to exit reported a failure.
_failed_in: FrameType | None = None


class ExitWatch:
    """Watches from the moment at which it is made. Only the main thread can listen for signals."""

    def __init__(self) -> None:
        _wrap_exit()
        if threading.current_thread() is threading.main_thread():
            _listen()
        self._earlier = _count_terminations()

    def is_cut_short(self) -> bool:
        return _count_terminations() > self._earlier or _has_exited_with_failure()


def _listen() -> None:
    global _pipe
    if _pipe is None:
        _pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    other = signal.set_wakeup_fd(_pipe[1], warn_on_full_buffer=False)
    if other not in (-1, _pipe[1]):
        # An event loop needs it more.
        signal.set_wakeup_fd(other)


def _stop_listening() -> None:
    """In a forked child, whose signals must not count as its parent's."""
    global _pipe
    if _pipe is not None:
        other = signal.set_wakeup_fd(-1)
        if other != _pipe[1]:
            signal.set_wakeup_fd(other)
        for end in _pipe:
            os.close(end)
        _pipe = None


def _count_terminations() -> int:
    global _terminations
    if _pipe is not None:
        with suppress(BlockingIOError):
            _terminations += os.read(_pipe[0], 1 << 20).count(signal.SIGTERM)
    return _terminations


@functools.cache
def _wrap_exit() -> None:
    original, built_in = sys.exit, Quitter.__call__

    @functools.wraps(original)
    def exit_and_note(status: str | int | None = None, /) -> NoReturn:
        _note_exit(status)
        original(status)

    def quit_and_note(self: Quitter, code: str | int | None = None) -> NoReturn:
        _note_exit(code)
        built_in(self, code)

    sys.exit = exit_and_note
    Quitter.__call__ = quit_and_note  # type: ignore[method-assign]


def _note_exit(status: object) -> None:
    global _failed_in
    if threading.current_thread() is threading.main_thread():
        *_, (outermost, _) = traceback.walk_stack(inspect.currentframe())
        _failed_in = outermost if status else None


def _has_exited_with_failure() -> bool:
    """A program that has caught the SystemExit is still running, or has returned."""
    frame = _failed_in
    if frame is None or threading.main_thread().is_alive():
        return False
    return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


os.register_at_fork(after_in_child=_stop_listening)

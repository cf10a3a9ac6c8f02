"""Raises KeyboardInterrupt at each point of a call at which a Ctrl-C could land.

CPython runs signal handlers when a Python function starts and when a C function returns, so those
are the points. Only the calling thread is interrupted, as only the main thread gets signals.
"""

import itertools
import os
import sys
import threading

import spaces
import spaces_client
import spaces_core
import spaces_protos
import spaces_server

_OURS = tuple(
    os.path.dirname(package.__file__) + os.sep
    for package in (spaces, spaces_client, spaces_core, spaces_protos, spaces_server)
)
_GENERATOR = 0x20


class Interrupt(KeyboardInterrupt):
    """Its text says where it was raised."""


def _is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(_OURS)


def _is_point(frame, event):
    if event == "c_return":
        return _is_ours(frame)
    # The profiler cannot tell a generator that resumes from one that is closed by the collector.
    if event != "call" or frame.f_code.co_flags & _GENERATOR:
        return False
    # Python drops what a finalizer raises, or the callback of a WeakSet or of Hypothesis.
    if frame.f_code.co_name in ("__del__", "_remove", "gc_callback"):
        return False
    # An interrupt can break a thread's start, an Event or a Condition from the inside.
    caller = frame.f_back
    while caller is not None and caller.f_code.co_filename == threading.__file__:
        caller = caller.f_back
    return _is_ours(frame) or _is_ours(caller)


def interrupt_at(number, call):
    """Run `call`, interrupted at its point of this number. Gives the place, or None past the last.

    It fails unless the interrupt comes out of the call as itself.
    """
    points, place = itertools.count(), None

    def profile(frame, event, _):
        nonlocal place
        if _is_point(frame, event) and next(points) == number:
            place = f"point {number}, {event} at {frame.f_code.co_filename}:{frame.f_lineno}"
            raise Interrupt(place)

    try:
        sys.setprofile(profile)
        try:
            call()
        finally:
            sys.setprofile(None)
    except Interrupt:
        return place
    assert place is None, f"The interrupt at {place} was swallowed."
    return None


def everywhere(call, stride=1, first=0):
    """Interrupt `call` at every `stride`th point in turn, and yield the place after each."""
    for number in itertools.count(first, stride):
        if (place := interrupt_at(number, call)) is None:
            assert number > first, "The call has no point at which to interrupt it."
            return
        yield place

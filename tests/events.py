"""Orders a test's events by the library's fault points."""

import threading
import time
from contextlib import contextmanager

from spaces_core.faults import inject


@contextmanager
def reaching(point):
    """The block does not end before some thread of this process has come to the fault point."""
    reached = threading.Event()
    with inject(point, lambda *_: reached.set()):
        yield
        reached.wait()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds


def after_each_step(action):
    """Have every read of this process call `action(attempt)` whenever bytes have moved."""

    def watch(attempt):
        progress = attempt.progress
        attempt.progress = lambda: (action(attempt), progress())

    return inject("read.attempt", watch)

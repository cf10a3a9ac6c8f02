"""Orders a test's events by the library's fault points."""

import threading
import time
from contextlib import contextmanager

from spaces_core.faults import inject
from tests.client.routes.steps import short_gpu_steps as short_gpu_steps
from tests.client.routes.steps import use_small_steps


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


def slow_link(me, bytes_per_second):
    """All of this process's reads move in small steps, and no faster than this."""
    use_small_steps()
    lock = threading.Lock()

    def throttle(attempt):
        def progress(nbytes, filled=None, original=attempt.progress):
            with lock:
                time.sleep(nbytes / bytes_per_second)
            original(nbytes, filled)

        attempt.progress = progress

    me.slow_link = inject("read.attempt", throttle)
    me.slow_link.__enter__()


def after_each_step(action):
    """Have every read of this process call `action(attempt)` whenever bytes have moved."""

    def watch(attempt):
        progress = attempt.progress
        attempt.progress = lambda *counts: (action(attempt), progress(*counts))

    return inject("read.attempt", watch)

"""One thread for each device, which makes all of the library's copies on a private stream.

A separate thread has three advantages. A copy overlaps with the socket or the disk. The caller can
give up on a device that is stuck. And the training threads never have their device, their stream or
their capture mode changed. Copies within host memory need no thread, so the caller makes them.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

import torch

from spaces_core.device import cuda
from spaces_core.device.devices import has_driver
from spaces_core.errors import DeviceError, device_timed_out
from spaces_core.faults import fault_point
from spaces_core.limits import DEVICE_SECONDS, STALL_SECONDS
from spaces_core.threads.interrupts import start_thread, with_cleanup
from spaces_core.threads.wakeups import Wakeups

Result = TypeVar("Result")
Work = Callable[[], object]

# How soon a wait notices a cancellation.
_TICK_SECONDS = 0.05

# On a copy thread, `synchronize` waits for the private stream of that thread.
_this_thread = threading.local()


class CopyJob:
    """Some work for a copy thread.

    The copy thread takes `claim` to run the job, and a caller that gives up takes `claim` to cancel
    the job. Whichever comes first wins.
    """

    def __init__(self, device: torch.device, work: Work) -> None:
        self.device, self.work, self.claim = device, [work], threading.Lock()
        self.ended, self.wakeups = False, Wakeups()
        self.error: Exception | None = None

    def end(self) -> None:
        # Dropping the function releases the buffers that it refers to.
        self.work.clear()
        self.ended = True
        self.wakeups.notify()

    def wait(self, seconds: float, check: Work = lambda: None) -> None:
        deadline = time.monotonic() + seconds
        while True:
            count = self.wakeups.count
            if self.ended:
                return
            check()
            left = deadline - time.monotonic()
            if left <= 0:
                raise device_timed_out(self.device, seconds)
            self.wakeups.wait(count, min(left, _TICK_SECONDS))


class CopyThread:
    """Runs the jobs of one device in order, and waits for the copies of each before the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._synchronize: Work | None = None
        self.jobs: SimpleQueue[CopyJob] = SimpleQueue()
        start_thread(self._run, "spaces-device")

    def _run(self) -> None:
        while True:
            self._carry_out(self.jobs.get())

    def _carry_out(self, job: CopyJob) -> None:
        fault_point("device.job")
        if not job.claim.acquire(blocking=False):
            return
        try:
            if self._synchronize is None:
                self._synchronize = _this_thread.synchronize = self._take_stream()
            with_cleanup(job.work[0], self._synchronize)
        except Exception as error:
            job.error = error
        job.end()

    def _take_stream(self) -> Work:
        """Give this thread a private stream, and return a function that waits for that stream."""
        device, module = self._device, torch.get_device_module(self._device)
        # A device with no streams, like MPS, runs everything in the order in which it was queued.
        if not hasattr(module, "Stream"):
            return lambda: module.synchronize()
        module.set_device(device)
        if has_driver(device):
            cuda.adopt_thread(device.index)
            stream = torch.cuda.ExternalStream(cuda.new_stream(), device)
        else:
            stream = module.Stream()
        module.set_stream(stream)
        return lambda: stream.synchronize()


# Copy threads start on first use, and last as long as the process.
_threads: dict[torch.device, CopyThread] = {}
_starting = threading.Lock()


class Pipeline:
    """The jobs of one transfer, of which at most `depth` are under way at a time.

    Each wait lasts at most `seconds`, and `check` may end a wait early by raising. Several threads
    may share a pipeline.
    """

    def __init__(
        self, seconds: float = DEVICE_SECONDS, check: Work = lambda: None, depth: int = 8
    ) -> None:
        self._seconds, self._check, self._depth = seconds, check, depth
        self._jobs: dict[CopyJob, None] = {}

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work`, which adds jobs, and wait for those jobs. On an error, abandon them."""
        try:
            result = work()
            if self._jobs:
                self.wait()
            return result
        except BaseException:
            with_cleanup(self.abandon, self.abandon)
            raise

    def add(self, device: torch.device, work: Work) -> CopyJob | None:
        """Have the device's thread call `work`. The job ends when the copies of `work` have ended.

        For the CPU, `work` runs at once and there is no job.
        """
        if device.type == "cpu":
            work()
            return None
        if device not in _threads:
            with _starting:
                _threads[device] = _threads.get(device) or CopyThread(device)
        under_way = list(self._jobs)
        excess = max(0, len(under_way) + 1 - self._depth)
        for oldest in under_way[:excess]:
            self.wait_for(oldest)
        job = CopyJob(device, work)
        self._jobs[job] = None
        _threads[device].jobs.put(job)
        return job

    def wait(self) -> None:
        for job in list(self._jobs):
            self.wait_for(job)

    def wait_for(self, job: CopyJob | None) -> None:
        if job is not None:
            job.wait(self._seconds, self._check)
            if job.error is not None:
                raise job.error
            self._jobs.pop(job, None)

    def abandon(self) -> None:
        """Drop the jobs that have not started, and wait a moment for those that have."""
        for job in list(self._jobs):
            if job.claim.acquire(blocking=False):
                job.end()
        with suppress(DeviceError):
            for job in list(self._jobs):
                job.wait(min(self._seconds, STALL_SECONDS))
        self._jobs.clear()


def finish_queued() -> None:
    """Inside a job, wait for the copies that it has queued so far."""
    synchronize = getattr(_this_thread, "synchronize", None)
    if synchronize is not None:
        synchronize()


def call_on(
    device: torch.device, function: Callable[[], Result], seconds: float = DEVICE_SECONDS
) -> Result:
    """Call a function on a device's copy thread, and return the function's result."""
    results: list[Result] = []
    pipeline = Pipeline(seconds)
    pipeline.run(lambda: pipeline.add(device, lambda: results.append(function())))
    return results.pop()

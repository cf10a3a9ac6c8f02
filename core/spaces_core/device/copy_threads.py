"""One thread for each device, which makes all of the library's copies on a private stream.

So a copy runs beside the socket or the disk, its caller can give up on a device that is stuck, and
the job's own threads never change their device, their stream or their capture mode. Work for the
CPU is done at once, by the caller.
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

_own = threading.local()


class Job:
    """Whoever takes `claim` first, the thread or a caller that gives up, decides if it runs."""

    def __init__(self, device: torch.device, work: Work) -> None:
        self.device, self.work, self.claim = device, [work], threading.Lock()
        self.ended, self.wakeups = False, Wakeups()
        self.error: Exception | None = None

    def end(self) -> None:
        # Its buffers are free from here on.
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
            if (left := deadline - time.monotonic()) <= 0:
                raise device_timed_out(self.device, seconds)
            self.wakeups.wait(count, min(left, _TICK_SECONDS))


class CopyThread:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._synchronize: Work | None = None
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        start_thread(self._run, "spaces-device")

    def _run(self) -> None:
        while True:
            self._carry_out(self.jobs.get())

    def _carry_out(self, job: Job) -> None:
        fault_point("device.job")
        if not job.claim.acquire(blocking=False):
            return
        try:
            _own.synchronize = self._synchronize = self._synchronize or self._take_stream()
            with_cleanup(job.work[0], self._synchronize)
        except Exception as error:
            job.error = error
        job.end()

    def _take_stream(self) -> Work:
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


# They last as long as the process.
_threads: dict[torch.device, CopyThread] = {}
_starting = threading.Lock()


class Pipeline:
    """The jobs of one transfer, of which at most `depth` are under way. Threads may share it.

    Each wait lasts at most `seconds`, and `check` may end it by raising.
    """

    def __init__(
        self, seconds: float = DEVICE_SECONDS, check: Work = lambda: None, depth: int = 8
    ) -> None:
        self._seconds, self._check, self._depth = seconds, check, depth
        self._jobs: dict[Job, None] = {}

    def run(self, work: Callable[[], Result]) -> Result:
        """Call `work`, which adds jobs. None of them outlives this call, if the device works."""
        try:
            result = work()
            if self._jobs:
                self.wait()
            return result
        except BaseException:
            with_cleanup(self.abandon, self.abandon)
            raise

    def add(self, device: torch.device, work: Work) -> Job | None:
        """The copies that `work` queues on the device have ended when its job has."""
        if device.type == "cpu":
            work()
            return None
        if device not in _threads:
            with _starting:
                _threads[device] = _threads.get(device) or CopyThread(device)
        for job in list(self._jobs)[: 1 - self._depth or None]:
            self.wait_for(job)
        self._jobs[job := Job(device, work)] = None
        _threads[device].jobs.put(job)
        return job

    def wait(self) -> None:
        for job in list(self._jobs):
            self.wait_for(job)

    def wait_for(self, job: Job | None) -> None:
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
    if (synchronize := getattr(_own, "synchronize", None)) is not None:
        synchronize()


def call_on(
    device: torch.device, function: Callable[[], Result], seconds: float = DEVICE_SECONDS
) -> Result:
    """Call a function on a device's thread."""
    results: list[Result] = []
    pipeline = Pipeline(seconds)
    pipeline.run(lambda: pipeline.add(device, lambda: results.append(function())))
    return results.pop()

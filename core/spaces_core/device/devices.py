"""Orders the library's work after the kernels that a job has queued, with events.

The CPU does all the waiting, with a deadline. A stream of the library never waits for a stream of
the job, because the job's stream may hold a collective that is waiting for the rank that reads.

Only CUDA devices get events. For any other device, `record` waits until the device is idle.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import torch

from spaces_core.device import cuda, graphs
from spaces_core.errors import ArgumentError, DeviceError, device_timed_out
from spaces_core.limits import DEVICE_SECONDS

Device = torch.device | str | int
Result = TypeVar("Result")

CPU = torch.device("cpu")
_LONGEST_PAUSE = 0.002


class Event(NamedTuple):
    device: torch.device
    has_passed: Callable[[], bool]


def has_driver(device: torch.device) -> bool:
    """Whether the calls in `cuda` apply. ROCm's devices have the same type, and another driver."""
    return device.type == "cuda" and torch.version.cuda is not None


def devices_of(tensors: Iterable[torch.Tensor]) -> set[torch.device]:
    """The devices, other than the CPU, on which the tensors lie."""
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def gpus_in_use() -> set[torch.device]:
    """The GPUs on which this process has a context. Using any other GPU would create a context."""
    if not torch.cuda.is_initialized():
        return set()
    indices = range(torch.cuda.device_count())
    return {torch.device("cuda", i) for i in indices if torch._C._cuda_hasPrimaryContext(i)}  # type: ignore[attr-defined]


def indexed(device: Device) -> torch.device:
    """The device with its index, which defaults to this thread's. Raises if torch cannot use it."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except TypeError:
        raise ArgumentError(f"`device` must be a device or its name, not {device!r}.") from None
    except (AssertionError, RuntimeError, ImportError) as error:
        raise DeviceError(f"`device` is {device!r}, which torch cannot use: {error}") from None


def usable(device: Device) -> torch.device:
    """Like `indexed`, but refuses a device that has no memory."""
    found = indexed(device)
    if found.type == "meta":
        raise DeviceError("`device` is 'meta', which has no memory. Pass 'cpu' or 'cuda'.")
    return found


def is_capturing() -> bool:
    """Whether this thread's kernels go into a CUDA graph, and do not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def record(devices: Iterable[torch.device], *, all_streams: bool = False) -> list[Event]:
    """Events that pass when the kernels that are queued so far have ended.

    The events cover this thread's current streams, or with `all_streams`, every stream.
    """
    events = [_record(device, all_streams) for device in devices]
    return [event for event in events if event is not None]


def _record(device: torch.device, all_streams: bool) -> Event | None:
    if device.type != "cuda":
        torch.accelerator.synchronize(device)
        return None
    with torch.cuda.device(device):
        if is_capturing():
            raise DeviceError(
                "This thread is capturing a CUDA graph, so its kernels have not run. Publish, read "
                "or save before the capture, or after a replay."
            )
        event = torch.cuda.current_stream().record_event()
    if not all_streams:
        return Event(device, partial(_query, device, event))
    graphs.watch(device)
    covers_all = graphs.between_captures(partial(_cover_all_streams, device, event))
    return Event(device, lambda: covers_all() and _query(device, event))


def _cover_all_streams(device: torch.device, event: torch.cuda.Event) -> None:
    """Make an event follow the work on all streams. It must not run during a graph capture."""
    if has_driver(device) and cuda.can_record_context():
        cuda.record_context(device.index, event.cuda_event)
    else:
        torch.accelerator.synchronize(device)


def _query(device: torch.device, event: torch.cuda.Event) -> bool:
    # A new thread starts on device 0, where the query would create a context.
    with torch.cuda.device(device):
        return bool(beside_captures(device, event.query))


def beside_captures(device: torch.device, work: Callable[[], Result]) -> Result:
    """Call `work` such that its queries and waits break no other thread's graph capture."""
    mode = cuda.relax_capture() if has_driver(device) else None
    try:
        return work()
    finally:
        if mode is not None:
            cuda.relax_capture(mode)


def wait(
    events: Iterable[Event],
    seconds: float = DEVICE_SECONDS,
    check: Callable[[], object] = lambda: None,
) -> None:
    """Wait for events for at most `seconds`. `check` may end the wait early by raising."""
    started = time.monotonic()
    for event in events:
        while not event.has_passed():
            check()
            waited = time.monotonic() - started
            if waited > seconds:
                raise device_timed_out(event.device, seconds)
            time.sleep(min(waited / 8, _LONGEST_PAUSE))


class CallerStreams:
    """The caller's current streams, and an event on each, for work that runs on another thread."""

    def __init__(self) -> None:
        gpus = gpus_in_use()
        self._streams = [torch.cuda.current_stream(device) for device in gpus]
        # During a capture, only work that touches a GPU has to be refused.
        self.events = [] if is_capturing() else record(gpus)

    def adopt(self) -> None:
        """Make the caller's streams current on this thread, which must belong to the library."""
        for stream in self._streams:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
            if has_driver(stream.device):
                cuda.relax_capture()

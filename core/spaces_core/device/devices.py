"""Orders the library's work after the kernels that a job has queued, with events.

All waiting is done by the CPU, and has a deadline. No stream of ours ever waits for one of the
job's, which may hold a collective that waits for the very rank that is reading.

Devices other than CUDA's have no events here: `record` waits for them itself.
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
    """Other than the CPU."""
    return {tensor.device for tensor in tensors if not tensor.is_cpu}


def gpus_in_use() -> set[torch.device]:
    """Those on which this process has a context. Touching another would make one."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return {torch.device("cuda", i) for i in indices if torch._C._cuda_hasPrimaryContext(i)}  # type: ignore[attr-defined]


def indexed(device: Device) -> torch.device:
    """What a device with no index means on this thread. Raises if it is not there."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except TypeError:
        raise ArgumentError(f"`device` must be a device or its name, not {device!r}.") from None
    except (AssertionError, RuntimeError, ImportError) as error:
        raise DeviceError(f"`device` is {device!r}, which torch cannot use: {error}") from None


def usable(device: Device) -> torch.device:
    """`indexed`, for a device that must have memory."""
    if (found := indexed(device)).type == "meta":
        raise DeviceError("`device` is 'meta', which has no memory. Pass 'cpu' or 'cuda'.")
    return found


def is_capturing() -> bool:
    """Whether this thread's kernels go into a CUDA graph, and do not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def record(devices: Iterable[torch.device], *, all_streams: bool = False) -> list[Event]:
    """Events after what this thread's current streams hold so far, or else all streams."""
    return [event for device in devices if (event := _record(device, all_streams))]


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
    """Have an event pass only after the work on all streams. This would break a graph's capture."""
    if has_driver(device) and cuda.can_record_context():
        cuda.record_context(device.index, event.cuda_event)
    else:
        torch.accelerator.synchronize(device)


def _query(device: torch.device, event: torch.cuda.Event) -> bool:
    # A new thread's current device is the first, on which the query would make a context.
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
    """`check` may end the wait by raising."""
    started = time.monotonic()
    for event in events:
        while not event.has_passed():
            check()
            if (waited := time.monotonic() - started) > seconds:
                raise device_timed_out(event.device, seconds)
            time.sleep(min(waited / 8, _LONGEST_PAUSE))


class CallerStreams:
    """A thread's current streams, and events on them, for work that it hands to another thread."""

    def __init__(self) -> None:
        gpus = gpus_in_use()
        self._streams = [torch.cuda.current_stream(device) for device in gpus]
        # During a capture, only work that touches a GPU has to be refused.
        self.events = [] if is_capturing() else record(gpus)

    def adopt(self) -> None:
        """Make them current on a thread of the library's own."""
        for stream in self._streams:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
            if has_driver(stream.device):
                cuda.relax_capture()

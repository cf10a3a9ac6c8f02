"""Moves a staging buffer to and from a device, beside the kernels of the job that owns it.

A copy from a piece waits for the kernels that were queued when it was registered, and for no later
ones: those may be a collective that waits for the very rank that is reading. An update waits for
its own kernels before it publishes a version, and a read for those that use its destinations.

torch.cpu has the same stream interface, as no-ops, so CPU memory takes the same path.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from spaces_core.system.staging import STAGING_BYTES, Staging


def copy_each(torch: Any, targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Queue copies between tensors that all have one dtype, in one call."""
    torch._foreach_copy_(targets, sources, non_blocking=True)


def inference_mode(torch: Any) -> Any:
    """`torch.inference_mode()` without its Python, in which a Ctrl-C would leave the mode on."""
    return torch._C._InferenceMode(True)


class DeviceStaging(Staging):
    """Adds a stream for each thread and device. This layer cannot import torch, so is handed it."""

    def __init__(self, torch: Any) -> None:
        super().__init__()
        self._torch = torch
        self._streams: dict[Any, Any] = {}
        self._pinned = False

    @contextmanager
    def side_stream(self, device: Any, after: Iterable[Any] = ()) -> Iterator[Any]:
        """Gives the buffer as a tensor of bytes. The block's copies follow the events `after`.

        They have all ended when the block does, so the buffer can be used again at once.
        """
        torch = self._torch
        module = torch.get_device_module(device)
        if not hasattr(module, "Stream"):
            # Such a device, like MPS, runs everything in the order in which it was queued.
            try:
                yield torch.from_numpy(self.array)
            finally:
                module.synchronize()
            return
        # A new thread's current device is the first, on which a stream switch would make a context.
        with torch.accelerator.device_index(device.index):
            if device not in self._streams:
                if device.type != "cpu":
                    self._pin()
                self._streams[device] = module.Stream()
            stream, done = self._streams[device], module.Event()
            for event in filter(None, after):
                stream.wait_event(event)
            try:
                with module.stream(stream):
                    yield torch.from_numpy(self.array)
            finally:
                done.record(stream)
                done.synchronize()

    def _pin(self) -> None:
        """Swap in page-locked memory, with the same contents: a block may be waiting in it."""
        if not self._pinned:
            torch = self._torch
            pinned = torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            array = pinned.numpy()
            array[:] = self.array
            self.array, self.address, self._pinned = array, pinned.data_ptr(), True

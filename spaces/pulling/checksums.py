"""Checksums of this process's own tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from spaces_core.device import devices
from spaces_core.device.checksums import crcs_of


def checksums_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The CRC-32 of each tensor's values in row-major order, after the kernels queued so far."""
    devices.wait(devices.record(devices.devices_of(tensors)))
    return crcs_of(tensors)

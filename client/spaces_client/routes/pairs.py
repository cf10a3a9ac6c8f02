"""The two ends of a copy as tensors, for the routes on which torch makes it."""

from __future__ import annotations

import torch

from spaces_client.plan.copies import CopyPattern
from spaces_core.device.copying import Pair
from spaces_core.host.tensors import torch_dtype


def target_of(pattern: CopyPattern, destination: torch.Tensor) -> torch.Tensor:
    offset, shape, strides, size = pattern.target
    start = destination.storage_offset() + offset // size
    return destination.detach().as_strided(shape, [step // size for step in strides], start)


def pair_of(pattern: CopyPattern, destination: torch.Tensor, bits: torch.Tensor) -> Pair:
    """`bits` are the source's elements as integers."""
    target, geometry = target_of(pattern, destination), pattern.geometry
    if pattern.exact:
        return target.view(bits.dtype), bits
    values = bits.view(torch_dtype(geometry.dtype))
    values = values.conj() if geometry.conj else values
    # Lazily, as the bytes may not be there yet.
    return target, torch._neg_view(values) if geometry.neg else values

"""Copies of a module's buffers, which are published in their place.

A forward pass changes buffers such as batch norm's statistics, and is no update. Readers therefore
get a copy that is refreshed only inside updates, and so belongs to the same step as the weights.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from spaces.adapters.leaves import Leaf
from spaces_core.device.copying import Copier
from spaces_core.host.tensors import has_memory

# A larger buffer of integers or of 8-bit floats is a quantized weight, which stays as it is.
_LARGE_BYTES = 1 << 20


def _is_trained(model: nn.Module) -> bool:
    """Any other model, such as a moving average, has no step at which to refresh its copies."""
    trainable = (parameter.requires_grad for parameter in model.parameters())
    return not isinstance(model, AveragedModel) and any(trainable)


class BufferCopies:
    """For one module. The publisher's lock guards it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[str, torch.Tensor] = {}

    def substitute(self, leaves: dict[str, Leaf], refresh: bool) -> Mapping[str, Leaf]:
        """The leaves with copies for the buffers. With `refresh`, those get the present values."""
        if torch.Tensor not in set(map(type, leaves.values())) or not _is_trained(self._model):
            return leaves
        copies: dict[str, torch.Tensor] = {}
        # A buffer that has several names has one copy.
        by_buffer: dict[int, torch.Tensor] = {}
        copier = Copier()
        for name, leaf in leaves.items():
            if type(leaf) is not torch.Tensor or not _may_change(leaf):
                continue
            if id(leaf) not in by_buffer:
                copy = self._copies.get(name)
                if copy is None or _kind(copy) != _kind(leaf):
                    copy = leaf.detach().clone()
                elif refresh:
                    copier.add(copy, leaf)
                by_buffer[id(leaf)] = copy
            copies[name] = by_buffer[id(leaf)]
        copier()
        self._copies = copies
        return {**leaves, **copies}


def _may_change(buffer: torch.Tensor) -> bool:
    if buffer.layout is not torch.strided or buffer.is_quantized or not has_memory(buffer):
        return False
    return buffer.nbytes <= _LARGE_BYTES or (buffer.is_floating_point() and buffer.itemsize > 1)


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device

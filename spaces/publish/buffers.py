"""Copies of a module's buffers, which are published in place of the buffers.

A forward pass changes buffers such as batch norm's statistics, but is no update. Readers therefore
get copies that are refreshed only inside updates, and so belong to the same step as the weights.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from spaces.adapters.leaves import Leaf
from spaces_core.device.copying import Copier
from spaces_core.host.tensors import has_memory

# A larger buffer of integers or 8-bit floats is taken for a quantized weight, and is not copied.
_LARGE_BYTES = 1 << 20


def _is_trained(model: nn.Module) -> bool:
    """Whether the model has steps at which to refresh copies. A moving average has none."""
    trainable = (parameter.requires_grad for parameter in model.parameters())
    return not isinstance(model, AveragedModel) and any(trainable)


class BufferCopies:
    """The copies of one module's buffers. The publisher's lock guards them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: dict[str, torch.Tensor] = {}

    def substitute(self, leaves: dict[str, Leaf], refresh: bool) -> Mapping[str, Leaf]:
        """The leaves, with a copy in place of each buffer.

        `refresh` brings the copies up to date.
        """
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

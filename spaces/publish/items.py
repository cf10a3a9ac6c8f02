"""What is published for a state dict, a module or an optimizer: leaves and packed values, by name.

These are called items. A registration asks for them again at the end of each update.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel

from spaces.adapters.leaves import PLAIN, Leaf, flatten, is_elsewhere, is_leaf
from spaces.adapters.megatron import refuse_split_model
from spaces.adapters.modules import module_leaves
from spaces.adapters.optimizers import optimizer_leaves
from spaces_core.device.copying import Copier
from spaces_core.dtypes import VALUE
from spaces_core.errors import DtypeError
from spaces_core.geometry.boxes import Box
from spaces_core.host.tensors import has_memory
from spaces_core.host.values import encode
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_server.store.pieces import Shard

# A larger buffer of integers or 8-bit floats is taken for a quantized weight, and is not copied.
_LARGE_BYTES = 1 << 20


class Packed(bytes):
    """A plain value as it is published."""

    def shard(self, name: str, memory: bytearray | None = None) -> Shard:
        """A piece that holds these bytes, in `memory` if that is given."""
        check_name(name)
        tensor = torch.frombuffer(memory or bytearray(self), dtype=torch.uint8)
        return Shard(TensorInfo(name, (len(self),), VALUE), Box.whole((len(self),)), tensor)


Items = Mapping[str, Leaf | Packed]


def state_dict_items(state_dict: Mapping[Any, Any], prefix: str) -> Items:
    return {
        name: item if is_leaf(item) else Packed(encode(item, name))
        for name, item in flatten(state_dict, prefix).items()
        if type(item) in PLAIN or not is_elsewhere(item)
    }


def optimizer_items(model: nn.Module, optimizer: Optimizer, prefix: str) -> Items:
    items: dict[str, Leaf | Packed] = {}
    for name, item in optimizer_leaves(model, optimizer, prefix).items():
        if is_leaf(item):
            items[name] = item
            continue
        # An object that is no plain value is not published. A save still finds it in the optimizer.
        with suppress(DtypeError):
            items[name] = Packed(encode(item, name))
    return items


class ModuleItems:
    """A module's items, with a copy in place of each buffer. The publisher's lock guards them.

    A forward pass changes buffers such as batch norm's statistics, but is no update. So the copies
    are refreshed only while `may_write()` is true, and belong to the same step as the weights.
    """

    def __init__(self, model: nn.Module, prefix: str, may_write: Callable[[], bool]) -> None:
        refuse_split_model(model)
        self._model, self._prefix, self._may_write = model, prefix, may_write
        self._copies: dict[str, torch.Tensor] = {}

    def __call__(self) -> Items:
        leaves, refresh = module_leaves(self._model, self._prefix), self._may_write()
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


def _is_trained(model: nn.Module) -> bool:
    """Whether the model has steps at which to refresh copies. A moving average has none."""
    trainable = (parameter.requires_grad for parameter in model.parameters())
    return not isinstance(model, AveragedModel) and any(trainable)

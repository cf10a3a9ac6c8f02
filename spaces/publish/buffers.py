"""Copies of a module's buffers, which are published in their place.

A forward pass changes buffers such as batch norm's statistics, and is no update. Readers therefore
get a copy that is refreshed only inside updates, and so belongs to the same step as the weights.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from spaces.adapters.leaves import Leaf
from spaces_core.system.copying import Copier
from spaces_core.system.tensors import has_memory

# Larger buffers are mostly constants, such as quantized weights. One is copied once it has changed.
_LARGE_BYTES = 1 << 20


class BufferCopies:
    """For one module. The publisher's lock guards it."""

    def __init__(self) -> None:
        self._copies: dict[str, torch.Tensor] = {}
        # For each large buffer that has no copy, how many writes torch had counted.
        self._writes: dict[str, int] = {}

    def substitute(self, leaves: dict[str, Leaf], refresh: bool) -> Mapping[str, Leaf]:
        """The leaves with copies for the buffers. With `refresh`, those get the present values."""
        if torch.Tensor not in set(map(type, leaves.values())):
            return leaves
        copies: dict[str, torch.Tensor] = {}
        # A buffer that has several names has one copy.
        by_buffer: dict[int, torch.Tensor] = {}
        copier = Copier()
        for name, leaf in leaves.items():
            if type(leaf) is not torch.Tensor or not self._needs_copy(name, leaf):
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

    def _needs_copy(self, name: str, buffer: torch.Tensor) -> bool:
        if buffer.layout is not torch.strided or buffer.is_quantized or not has_memory(buffer):
            return False
        if name in self._copies or buffer.nbytes <= _LARGE_BYTES:
            return True
        writes = 0 if buffer.is_inference() else buffer._version  # noqa: SLF001
        return self._writes.setdefault(name, writes) != writes


def _kind(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device

"""Blocks that reach their destinations through the staging buffer, and torch's copy out of it.

That is the way for devices, casts and short strides. Many small blocks share one trip, since a
system call or a wait for the device costs more than the bytes of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from spaces_client.plan.moves import ByteCopy
from spaces_core.boxes import Shape
from spaces_core.dtypes import CARRIERS
from spaces_core.strided import Strided
from spaces_core.system.devices import DeviceStaging, copy_each, inference_mode
from spaces_core.system.iovec import MAX_VECTORS, Vectors
from spaces_core.system.staging import ALIGNMENT, STAGING_BYTES
from spaces_core.system.tensors import convert, torch_dtype

staging = DeviceStaging(torch)


def _in_elements(layout: Strided) -> tuple[Shape, Shape, int]:
    """The arguments of `as_strided`."""
    size = layout.itemsize
    return layout.shape, tuple(s // size for s in layout.strides), layout.offset // size


class _Block(NamedTuple):
    slot: int
    dtype: torch.dtype
    carrier: torch.dtype
    conj: bool
    neg: bool
    source: tuple[Shape, Shape, int]
    target: tuple[Shape, Shape, int]


class UnpackBatch:
    """One filling of the buffer. Once complete it never changes, so threads may share it."""

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self._starts: list[int] = []
        self._sizes: list[int] = []
        self._end = 0

    def has_room(self, nbytes: int) -> bool:
        return len(self._blocks) < MAX_VECTORS and self._end + nbytes <= STAGING_BYTES

    def add(self, copy: ByteCopy, layout: Strided) -> None:
        """`layout` is that of the copy's elements among the bytes that will come for it."""
        piece, source = copy.piece, _in_elements(layout._replace(offset=self._end))
        dtypes = torch_dtype(piece.info.dtype), torch_dtype(CARRIERS[layout.itemsize])
        target = _in_elements(copy.target)
        self._blocks.append(_Block(copy.slot, *dtypes, piece.conj, piece.neg, source, target))
        self._starts.append(self._end)
        self._sizes.append(nbytes := layout.extent)
        self._end += nbytes + -nbytes % ALIGNMENT

    def vectors(self) -> Vectors:
        """Where the bytes go, in this thread's buffer."""
        base = staging.address
        return Vectors.of([base + start for start in self._starts], self._sizes)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> None:
        """Write the blocks from this thread's buffer into the destinations, converting them."""
        by_device: defaultdict[torch.device, list[_Block]] = defaultdict(list)
        for block in self._blocks:
            by_device[tensors[block.slot].device].append(block)
        # Worker threads do not inherit the caller's mode, and this one admits every kind of tensor.
        with inference_mode(torch):
            for device, blocks in by_device.items():
                with staging.side_stream(device) as buffer:
                    # The bytes cross as they lie. Strides, flags and casts are the device's work.
                    _spread(buffer[: self._end].to(device, non_blocking=True), blocks, tensors)


def _spread(data: torch.Tensor, blocks: list[_Block], tensors: Sequence[torch.Tensor]) -> None:
    typed = {dtype: data.view(dtype) for dtype in {block.carrier for block in blocks}}
    # One call takes one dtype, and cannot dispatch on two subclasses.
    exact: defaultdict[object, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for slot, dtype, carrier, conj, neg, source, (shape, strides, offset) in blocks:
        tensor, values = tensors[slot], typed[carrier].as_strided(*source)
        target = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
        if tensor.dtype is dtype and not (conj or neg or tensor.is_conj() or tensor.is_neg()):
            exact[carrier, type(tensor)].append((target.view(carrier), values))
        else:
            values = values.view(dtype).conj() if conj else values.view(dtype)
            convert(target, values.neg() if neg else values)
    for pairs in exact.values():
        copy_each(torch, *zip(*pairs))

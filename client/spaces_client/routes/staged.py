"""Blocks that reach their destinations through the staging buffer, and torch's copy out of it.

That is the way for devices, casts and short strides. Many small blocks share one trip, since a
system call or a wait for the device costs more than the bytes of each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_core.arrays import ints
from spaces_core.boxes import Shape
from spaces_core.dtypes import CARRIERS
from spaces_core.strided import Strided
from spaces_core.system.devices import DeviceStaging, copy_each, inference_mode
from spaces_core.system.iovec import Vectors
from spaces_core.system.staging import ALIGNMENT
from spaces_core.system.tensors import convert, torch_dtype

staging = DeviceStaging(torch)


def _in_elements(layout: Strided) -> tuple[Shape, Shape, int]:
    """The arguments of `as_strided`."""
    size = layout.itemsize
    return layout.shape, tuple(s // size for s in layout.strides), layout.offset // size


def staged_bytes(nbytes: int) -> int:
    """The room that a block takes in the buffer."""
    return nbytes + -nbytes % ALIGNMENT


class _Format(NamedTuple):
    """What the blocks of one pattern have in common."""

    dtype: torch.dtype
    carrier: torch.dtype
    conj: bool
    neg: bool
    source: tuple[Shape, Shape, int]
    target: tuple[Shape, Shape, int]

    @staticmethod
    def of(pattern: CopyPattern, layout: Strided) -> _Format:
        geometry, sides = pattern.geometry, map(_in_elements, (layout, pattern.target))
        dtype, carrier = torch_dtype(geometry.dtype), torch_dtype(CARRIERS[layout.itemsize])
        return _Format(dtype, carrier, geometry.conj, geometry.neg, *sides)


# A destination's slot, where the block starts in the buffer, and its format.
_Block = tuple[int, int, _Format]


class UnpackBatch:
    """One filling of the buffer. It never changes, so threads may share it."""

    def __init__(self, copies: Copies, layouts: Sequence[Strided]) -> None:
        """`layouts` has, for each pattern, that of its elements among the bytes that will come."""
        self._sizes = ints([layout.extent for layout in layouts])[copies.which]
        ends = (rooms := self._sizes + -self._sizes % ALIGNMENT).cumsum()
        self._starts, self._end = ends - rooms, int(ends[-1])
        formats = list(map(_Format.of, copies.patterns, layouts))
        each = map(formats.__getitem__, copies.which.tolist())
        self._blocks: list[_Block] = list(zip(copies.slots.tolist(), self._starts.tolist(), each))

    def vectors(self) -> Vectors:
        """Where the bytes go, in this thread's buffer."""
        return Vectors.of(self._starts + staging.address, self._sizes)

    def unpack(self, tensors: Sequence[torch.Tensor]) -> None:
        """Write the blocks from this thread's buffer into the destinations, converting them."""
        by_device: defaultdict[torch.device, list[_Block]] = defaultdict(list)
        for block in self._blocks:
            by_device[tensors[block[0]].device].append(block)
        # Worker threads do not inherit the caller's mode, and this one admits every kind of tensor.
        with inference_mode(torch):
            for device, blocks in by_device.items():
                with staging.side_stream(device) as buffer:
                    # The bytes cross as they lie. Strides, flags and casts are the device's work.
                    _spread(buffer[: self._end].to(device, non_blocking=True), blocks, tensors)


def _spread(data: torch.Tensor, blocks: list[_Block], tensors: Sequence[torch.Tensor]) -> None:
    typed = {dtype: data.view(dtype) for dtype in {form.carrier for _, _, form in blocks}}
    # One call takes one dtype, and cannot dispatch on two subclasses.
    exact: defaultdict[object, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
    for slot, start, (dtype, carrier, conj, neg, source, (shape, strides, offset)) in blocks:
        tensor = tensors[slot]
        values = typed[carrier].as_strided(*source[:2], start // carrier.itemsize)
        target = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
        if tensor.dtype is dtype and not (conj or neg or tensor.is_conj() or tensor.is_neg()):
            exact[carrier, type(tensor)].append((target.view(carrier), values))
        else:
            values = values.view(dtype).conj() if conj else values.view(dtype)
            convert(target, values.neg() if neg else values)
    for pairs in exact.values():
        copy_each(torch, *zip(*pairs))

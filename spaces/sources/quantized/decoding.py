"""Turns the codes and scales of a box of a quantized weight into its elements.

The product is taken in float32 and rounded once, as `from_pretrained` does it. The work goes in
steps that stay in the CPU's cache, and through tables, which are eight times as fast as torch's
own conversion from fp8.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from spaces.sources.quantized.schemes import PACKED, Weight
from spaces_client.plan.views import View
from spaces_core.device.copying import copy_all
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Box
from spaces_core.host.buffers import BufferPool
from spaces_core.host.tensors import torch_dtype

# The three buffers of such a step fit into 2 MiB.
STEP_ELEMENTS = 192 << 10
# Rows whose length is a power of two would compete for one line of the cache in a transpose.
_PADDING = 32
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

_Floats = NDArray[np.float32]
_Pairs = NDArray[np.int64]


class Part(NamedTuple):
    """A box of a weight and its destination, both with their dimensions in the codes' order."""

    weight: Weight
    box: Box
    out: torch.Tensor

    @property
    def unit(self) -> int:
        """The fewest columns that can be read on their own."""
        if self.weight.is_mxfp4:
            return self.weight.block[-1]
        return 2 if self.weight.codes.dtype in PACKED else 1

    def codes(self) -> View:
        """The stored codes of the box, widened to whole units."""
        codes, (offset, length) = self.weight.codes, _covering(self.box, self.unit)
        if self.weight.is_mxfp4:
            offset, length = (*offset, 0), (*length, codes.shape[-1])
        return View.of_box(codes, Box(offset, length))

    def grid(self) -> Box:
        """The blocks that the box reaches into."""
        return _covering(self.box, *self.weight.block)

    def scales(self) -> View:
        """The stored scales of the `grid`. A scale may lack dimensions in which it is constant."""
        scale, (offset, length) = self.weight.scale, self.grid()
        if all(count == 1 for count in scale.shape):
            return View.whole(scale)
        return View.of_box(scale, Box(offset[: len(scale.shape)], length[: len(scale.shape)]))

    def decode(
        self, codes: torch.Tensor, scales: torch.Tensor, pool: BufferPool, check: Callable[[], None]
    ) -> None:
        """Fill the destination. `check` is called before each write to it, and may raise."""
        (offset, length), block, grid = self.box, self.weight.block, self.grid()
        stored = codes.view(torch.uint8).numpy().reshape(*length[:-1], -1)
        factors = _as_floats(scales).reshape(grid.length)
        # For each dimension but the last, the index into `factors` of each of the box's indices.
        *outer, rows = (
            np.arange(start, start + count) // each - first
            for start, count, each, first in zip(offset[:-1], length, block, grid.offset)
        )
        dtype, skipped, columns = self.weight.codes.dtype, offset[-1] % self.unit, length[-1]
        width = stored.shape[-1] * (2 if dtype in PACKED else 1)
        step = min(len(rows), max(1, STEP_ELEMENTS // (width + _PADDING)))
        pairs = ((step * width + 1) // 2,), torch.int64
        *scratch, cast = pool.divide([pairs, pairs, ((step, columns + _PADDING), self.out.dtype)])
        indices, found = (buffer.numpy() for buffer in scratch)
        # A cast is slow if it also transposes, and a device needs no more bytes than it keeps.
        casts_first = not self.out.is_cpu or self.out.stride(-1) != 1
        for index in np.ndindex(length[:-2]):
            own = factors[tuple(blocks[at] for blocks, at in zip(outer, index))]
            for low in range(0, len(rows), step):
                where = (*index, slice(low, low + step))
                floats = _look_up(stored[where], dtype, indices, found)
                floats = floats[:, skipped : skipped + columns]
                _multiply(floats, own[rows[low : low + step]], offset[-1], block[-1])
                values = torch.from_numpy(floats)
                if casts_first:
                    values = cast[: len(floats), :columns].copy_(values)
                check()
                copy_all([(self.out[where], values)])


def nbytes_of(view: View) -> int:
    return view.numel * ITEMSIZE[view.dtype]


def _covering(box: Box, *block: int) -> Box:
    """The blocks that cover a box. `block` has their lengths in the last dimensions."""
    lengths = (*[1] * (len(box.length) - len(block)), *block)
    first = tuple(start // each for start, each in zip(box.offset, lengths))
    stops = (-(-(start + count) // each) for start, count, each in zip(*box, lengths))
    return Box(first, tuple(stop - start for start, stop in zip(first, stops)))


def _as_floats(scales: torch.Tensor) -> _Floats:
    if scales.itemsize == 1:
        return _exponents().take(scales.view(torch.uint8).numpy())
    return scales.float().numpy()


@cache
def _exponents() -> _Floats:
    """A scale of one byte is a power of two, whether its dtype says so or is uint8."""
    return _all_values("float8_e8m0fnu")


def _all_values(dtype: str) -> _Floats:
    return torch.from_numpy(np.arange(256, dtype=np.uint8)).view(torch_dtype(dtype)).float().numpy()


@cache
def _pairs(dtype: str) -> _Pairs:
    """For each two codes in a row, the bits of their two values in float32."""
    if dtype in PACKED:
        magnitudes = np.array(_FP4_MAGNITUDES, np.float32)
        values = np.concatenate([magnitudes, -magnitudes])
    else:
        values = _all_values(dtype)
    return np.stack(np.meshgrid(values, values), axis=-1).view(np.int64).reshape(-1)


def _look_up(codes: NDArray[np.uint8], dtype: str, indices: _Pairs, found: _Pairs) -> _Floats:
    """The values of some rows of codes, in the buffer `found`. New memory would be slower."""
    flat: NDArray[Any] = codes.reshape(-1)
    count = 2 * flat.size
    if dtype not in PACKED:
        count, flat = flat.size, (np.append(flat, flat[0]) if flat.size % 2 else flat).view("<u2")
    indices[: flat.size] = flat
    # An index is always in range, and "wrap" is the fastest mode.
    _pairs(dtype).take(indices[: flat.size], out=found[: flat.size], mode="wrap")
    return found.view(np.float32)[:count].reshape(len(codes), -1)


def _multiply(values: _Floats, factors: _Floats, start: int, width: int) -> None:
    """Scale rows that begin at column `start`, and so may begin and end inside a block."""
    head = min(values.shape[1], -start % width)
    whole, first = (values.shape[1] - head) // width, int(head > 0)
    tail = head + whole * width
    middle = values[:, head:tail].reshape(len(values), whole, width)
    with np.errstate(all="ignore"):
        values[:, :head] *= factors[:, :1]
        middle *= factors[:, first : first + whole, None]
        values[:, tail:] *= factors[:, -1:]

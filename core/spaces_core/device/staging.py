"""Staging buffers, for bytes that cannot be copied straight from their source to their target."""

from collections.abc import Iterator
from weakref import WeakValueDictionary

import torch

from spaces_core.device.devices import CPU
from spaces_core.geometry.boxes import Box, Shape, row_major
from spaces_core.geometry.strided import Runs, Strided, blocks
from spaces_core.host import memory
from spaces_core.host.buffers import BufferPool
from spaces_core.host.iovec import MAX_VECTORS

STAGING_BYTES = 2 << 20
# Between a device and a socket, Python's work on each trip takes longer than a smaller copy would.
SOCKET_STAGING_BYTES = 8 << 20
PINNED_BYTES = 128 << 20
# Enough for the widest dtype, complex128.
ALIGNMENT = 16
# One more remote vector costs about as much as copying this many unwanted bytes.
_READ_THROUGH = 4096
_VIEWS_KEPT = 2 * MAX_VECTORS

_ring_buffers: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


def _grow_ring(nbytes: int) -> torch.Tensor:
    buffer = memory.host_pages(nbytes)
    return _ring_buffers.setdefault(id(buffer), buffer)


_ring = BufferPool(PINNED_BYTES, STAGING_BYTES, _grow_ring)
_pageable = BufferPool(8 * STAGING_BYTES, STAGING_BYTES)


def staging_buffer(device: torch.device = CPU, nbytes: int = 0) -> torch.Tensor:
    """A host buffer for bytes on their way to or from a device. It is page-locked if possible.

    It has `STAGING_BYTES`, or `SOCKET_STAGING_BYTES` if `nbytes` would not fit into those.
    When slow readers hold every page-locked buffer, other readers get pageable ones and don't wait.
    """
    size = STAGING_BYTES if nbytes <= STAGING_BYTES else SOCKET_STAGING_BYTES
    if device.type != "cpu":
        idle = _ring.idle
        if any(buffer.nbytes == size for buffer in idle) or _ring_bytes() + size <= PINNED_BYTES:
            return _ring.lend(size, device)
        if idle:
            # The idle buffers have the other size. Without them, a later call finds room.
            _ring.clear()
    return _pageable.lend(size)


def _ring_bytes() -> int:
    buffers = (reference() for reference in _ring_buffers.valuerefs())
    return sum(buffer.nbytes for buffer in buffers if buffer is not None)


class Stage:
    """A buffer and its views, which one thread uses for trip after trip.

    Borrowing a buffer and making a view cost a good part of a trip, so both are done only once.
    """

    def __init__(self, buffer: torch.Tensor | None = None) -> None:
        self.buffer = staging_buffer() if buffer is None else buffer
        self.address = self.buffer.data_ptr()
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self._views: dict[tuple[torch.dtype, Shape, Shape, int], torch.Tensor] = {}

    def view(
        self, dtype: torch.dtype, shape: Shape, strides: Shape = (1,), start: int = 0
    ) -> torch.Tensor:
        """`strides` count elements, and `start` counts bytes."""
        key = dtype, shape, strides, start
        view = self._views.get(key)
        if view is None:
            if dtype not in self._typed:
                self._typed[dtype] = self.buffer.view(dtype)
            if len(self._views) == _VIEWS_KEPT:
                self._views.clear()
            view = self._typed[dtype].as_strided(shape, strides, start // dtype.itemsize)
            self._views[key] = view
        return view


def stageable_blocks(source: Strided, max_bytes: int = STAGING_BYTES) -> Iterator[Box]:
    """Cut `source` into blocks that one system call can read, of at most `max_bytes` each."""

    def fits(box: Box) -> bool:
        block = source.block(box)
        spans = block.runs(_READ_THROUGH)
        return (
            block.nbytes <= max_bytes
            and spans.number <= MAX_VECTORS
            and spans.number * spans.size <= max(max_bytes, STAGING_BYTES)
        )

    return blocks(source.shape, fits)


def spans_of(block: Strided, gap: int = _READ_THROUGH) -> tuple[Runs, Strided]:
    """The byte ranges to read for a block, and the block's layout within the bytes that are read.

    A range runs through gaps of up to `gap` bytes.
    """
    spans = block.runs(gap)
    strides = row_major(spans.shape, spans.size) + block.strides[len(spans.shape) :]
    return spans, Strided(0, block.shape, strides, block.itemsize)

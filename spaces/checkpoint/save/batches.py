"""The bytes of the boxes that a rank writes, in row-major order and in bounded memory.

A box is cut into slabs. One that lies contiguous in this rank's memory is written from there. The
others are put together in a few pooled buffers, from own pieces and fetched ones, while earlier
slabs are being written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from spaces.checkpoint.state.values import serialize
from spaces.checkpoint.writers.base import Write, WriteChunk
from spaces_core.device.copying import Pair, copy_all
from spaces_core.geometry.boxes import Box, carve
from spaces_core.host.buffers import ALIGNMENT, BufferPool
from spaces_core.host.slabs import Pieces, cut
from spaces_core.host.tensors import part_of, torch_dtype

# Fills each tensor with that box of that key.
Fetch = Callable[[Sequence[tuple[str, Box, torch.Tensor]]], None]

BATCH_BYTES = 4 << 20
_BATCH_SLABS = 1024
# A save chains two `prefetch`s, which keep two batches each, and the file writer keeps one more.
_BUFFERS = 6


class Serialized(NamedTuple):
    """A plain value that is already in its stored form."""

    data: bytes


def stored_form(value: object) -> bytes:
    return value.data if isinstance(value, Serialized) else serialize(value)


class _Missing(NamedTuple):
    """A slab whose bytes do not lie in one piece, and have to be put together."""

    key: str
    box: Box
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.dtype.itemsize


# The index of a write, and some of its bytes.
_Slab = tuple[int, memoryview | _Missing]


def _bytes_in_one_buffer(tensors: Sequence[torch.Tensor]) -> Iterator[memoryview]:
    """The bytes of tensors that share a pooled buffer, which stays on loan while they are in use.

    The first tensor is at the start of the buffer.
    """
    size, base = tensors[0].untyped_storage().nbytes(), tensors[0].data_ptr()
    buffer = tensors[0].view(-1).view(torch.uint8).as_strided((size,), (1,)).numpy().data
    for tensor in tensors:
        start = tensor.data_ptr() - base
        yield buffer[start : start + tensor.nbytes]


class WriteBatcher:
    """Each write is one of the plain `values`, or else comes from `own` pieces and from `fetch`."""

    def __init__(
        self,
        writes: Sequence[Write],
        fetch: Fetch,
        own: Mapping[str, Pieces],
        values: Mapping[str, object],
        device: torch.device,
    ) -> None:
        self._writes, self._fetch, self._own, self._values = writes, fetch, own, values
        self._device = device
        room = BATCH_BYTES + _BATCH_SLABS * ALIGNMENT
        self._pool = BufferPool(_BUFFERS * room, grain=room)

    def batches(self) -> Iterator[list[WriteChunk]]:
        slabs: list[_Slab] = []
        nbytes = 0
        for slab in self._slabs():
            write, data = slab
            if slabs and (nbytes + data.nbytes > BATCH_BYTES or len(slabs) == _BATCH_SLABS):
                yield self._fill(slabs, write)
                slabs, nbytes = [], 0
            slabs.append(slab)
            nbytes += data.nbytes
        if slabs:
            yield self._fill(slabs, -1)

    def _slabs(self) -> Iterator[_Slab]:
        for index, (key, meta, box) in enumerate(self._writes):
            if 0 in box.length:
                yield index, memoryview(b"")
            elif key in self._values:
                yield index, memoryview(stored_form(self._values[key]))
            else:
                dtype = torch_dtype(meta.dtype)
                for part, _, whole in cut(box, self._own.get(key, ()), dtype, BATCH_BYTES):
                    if whole is None:
                        yield index, _Missing(key, part, dtype)
                    elif len(whole) <= BATCH_BYTES:
                        yield index, whole
                    else:
                        for start in range(0, len(whole), BATCH_BYTES):
                            yield index, whole[start : start + BATCH_BYTES]

    def _fill(self, slabs: list[_Slab], following: int) -> list[WriteChunk]:
        """`following` is the index of the write with which the next batch begins."""
        filled = self._put_together([data for _, data in slabs if type(data) is _Missing])
        successors = [write for write, _ in slabs[1:]] + [following]
        return [
            WriteChunk(write, data if type(data) is memoryview else next(filled), write != after)
            for (write, data), after in zip(slabs, successors)
        ]

    def _put_together(self, missing: list[_Missing]) -> Iterator[memoryview]:
        """The bytes of each of these slabs."""
        if not missing:
            return iter(())
        blanks = self._pool.divide([(box.length, dtype) for _, box, dtype in missing], self._device)
        wanted: list[tuple[str, Box, torch.Tensor]] = []
        own: list[Pair] = []
        for (key, slab, _), blank in zip(missing, blanks):
            left = [slab]
            for held, tensor in self._own.get(key, ()):
                taken, left = carve(left, held)
                own += ((part_of(blank, slab, box), part_of(tensor, held, box)) for box in taken)
            for box in left:
                wanted.append((key, box, part_of(blank, slab, box)))
        copy_all(own)
        if wanted:
            self._fetch(wanted)
        return _bytes_in_one_buffer(blanks)

"""CRC-32s of tensors on any device, which a holder and a reader compute alike."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import nan

import torch
from zlib_ng.zlib_ng import crc32

from spaces_core.device.copying import copy_all
from spaces_core.device.devices import CPU
from spaces_core.device.staging import ALIGNMENT, SOCKET_STAGING_BYTES, staging_buffer
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import blocks
from spaces_core.host import libc
from spaces_core.host.tensors import part_of

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def crc_at(address: int, nbytes: int, crc: int = 0) -> int:
    """The CRC of host memory that the caller keeps alive, continued from `crc`."""
    return crc32(libc.memory_at(address, nbytes), crc) if nbytes else crc


def with_plain_nans(values: torch.Tensor) -> torch.Tensor:
    """The values with one bit pattern for all NaNs. Casts differ in the patterns that they give."""
    if values.dtype in _FLOATS and values.sum().isnan():
        return values.masked_fill(values.isnan(), nan)
    return values


def crcs_of(tensors: Sequence[torch.Tensor], *, were_cast: bool = False) -> list[int]:
    """The CRC of each tensor's values in row-major order. Their kernels must have ended."""
    crcs = [0] * len(tensors)
    for index, values in _packed(tensors):
        values = with_plain_nans(values) if were_cast else values
        crcs[index] = crc_at(values.data_ptr(), values.nbytes, crcs[index])
    return crcs


def crcs_of_runs(chunks: Iterable[torch.Tensor], sizes: Iterable[int]) -> Iterator[int]:
    """Yield the CRCs of consecutive runs of bytes, which the chunks have between them."""
    lengths, crc = iter(sizes), 0
    left = next(lengths, 0)
    for chunk in chunks:
        address, unread = chunk.data_ptr(), chunk.nbytes
        while unread:
            count = min(left, unread)
            crc = crc_at(address, count, crc)
            address, unread, left = address + count, unread - count, left - count
            if not left:
                yield crc
                crc, left = 0, next(lengths, 0)


def _packed(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield contiguous host blocks with their tensors' indices. Each tensor's come in order."""
    waiting: list[tuple[int, torch.Tensor]] = []
    room = SOCKET_STAGING_BYTES
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            yield index, tensor.detach()
        elif tensor.numel():
            whole, most = Box.whole(tuple(tensor.shape)), SOCKET_STAGING_BYTES // tensor.itemsize
            for box in blocks(whole.length, lambda box: box.volume <= most):  # noqa: B023
                block = part_of(tensor.detach(), whole, box)
                if block.nbytes > room:
                    yield from _staged(waiting)
                    waiting, room = [], SOCKET_STAGING_BYTES
                waiting.append((index, block))
                room -= _aligned(block.nbytes)
    yield from _staged(waiting)


def _staged(waiting: list[tuple[int, torch.Tensor]]) -> Iterator[tuple[int, torch.Tensor]]:
    """Small blocks share one trip, since a job for a device costs more than their bytes."""
    if not waiting:
        return
    indices, sources = zip(*waiting)
    device = next((block.device for block in sources if not block.is_cpu), CPU)
    buffer, start, copies = staging_buffer(device, SOCKET_STAGING_BYTES), 0, []
    for block in sources:
        copies.append(buffer[start : start + block.nbytes].view(block.dtype).view(block.shape))
        start += _aligned(block.nbytes)
    copy_all(zip(copies, sources))
    yield from zip(indices, copies)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT

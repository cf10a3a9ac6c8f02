"""Brings destinations that hold an older version up to date, block by block.

A block counts only if it then has the owner's checksum. Any other is left for a full transfer,
which overwrites whatever a delta has done to it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.network.parts import Contents, Parts
from spaces_client.routes.network.scatter import Fill
from spaces_client.routes.pairs import target_of
from spaces_core.device.copying import Copier
from spaces_core.dtypes import CARRIERS
from spaces_core.host import libc
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.manifest import ReadTerms
from spaces_protos.deltas import HEADER_BYTES, MAX_REGION_BYTES, Header, element_type


def takes_delta(pattern: CopyPattern) -> bool:
    """A converted value cannot be checked against the owner's bits."""
    return pattern.geometry.frozen and pattern.exact and not pattern.narrowed


class DeltaParts(Parts):
    """For one attempt. `filled` says of each block whether its delta has worked."""

    def __init__(self, blocks: Copies, base: int) -> None:
        super().__init__(blocks, MAX_REGION_BYTES, ReadTerms(base=base))
        self.filled: list[bool] = []
        # The header and the body of each block in the last part.
        self._received: list[tuple[bytearray, bytearray]] = []

    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        self._received = []
        for pattern, _ in self.each[index].listed():
            head = _read(fill, HEADER_BYTES)
            body = _read(fill, _header(head, pattern).body_bytes(pattern.source.itemsize))
            self._received.append((head, body))

    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        data = torch.frombuffer(bytearray().join(chain(*self._received)), dtype=torch.uint8)
        return lambda: [data]

    def finish(self, index: int, attempt: ReadAttempt) -> int:
        nbytes = 0
        for (pattern, dest_index), (head, body) in zip(self.each[index].listed(), self._received):
            header = _header(head, pattern)
            patch = partial(_patch, header, body, pattern)
            self.filled.append(
                header.changed >= 0 and _on_host(patch, pattern, dest_index, attempt)
            )
            nbytes += pattern.nbytes if self.filled[-1] else 0
        return nbytes


def _read(fill: Fill, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    if nbytes:
        fill(libc.vectors_of(data))
    return data


def _header(data: bytearray, pattern: CopyPattern) -> Header:
    return Header.of(data, pattern.nbytes // pattern.source.itemsize)


def _patch(header: Header, body: bytearray, pattern: CopyPattern, address: int) -> bool:
    memory = libc.memory_at(address, pattern.nbytes)
    header.apply(body, np.frombuffer(memory, element_type(pattern.source.itemsize)))
    return crc32(memory) == header.checksum


def _on_host(
    patch: Callable[[int], bool], pattern: CopyPattern, dest_index: int, attempt: ReadAttempt
) -> bool:
    """Give `patch` the address of a block's packed bytes, and keep what it makes of them."""
    if pattern.raw and pattern.target_runs.number == 1:
        return patch(int(attempt.addresses[dest_index]) + pattern.target.offset)
    carrier, pipeline = torch_dtype(CARRIERS[pattern.target.itemsize]), attempt.pipeline
    target = target_of(pattern, attempt.tensors[dest_index]).view(carrier)
    packed = allocate(pattern.target.shape, carrier)
    pipeline.wait_for(pipeline.add(target.device, Copier([(packed, target)])))
    if worked := patch(packed.data_ptr()):
        pipeline.add(target.device, Copier([(target, packed)]))
    return worked

"""A route that wraps a network route, and asks only for what has changed since the last pull.

The destinations are patched block by block. A block counts only if it then has the holder's
checksum. Any other block is transferred in full, which overwrites whatever its delta has done.

Deltas arrive as a row of `Parts`, each of which is applied as it arrives. Relays build on that too.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ByteCounts, ReadAttempt, Route, TransferFn
from spaces_client.routes.network.route import NetworkRoute, Receiver
from spaces_client.routes.staged import Fill, target_of
from spaces_core.device.copying import Copier
from spaces_core.dtypes import CARRIERS
from spaces_core.errors import PeerUnavailableError
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_VECTORS
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.manifest import Geometry, ReadTerms
from spaces_core.seqlock import State
from spaces_protos.deltas import HEADER_BYTES, MAX_REGION_BYTES, Header, element_type

# Once it is cut into blocks, a longer task could pass the limit on a request's regions.
MAX_TASK_BYTES = 64 << 30

# Gives the bytes of a part that has arrived, or raises if they are gone.
Contents = Callable[[], Sequence[torch.Tensor]]


class Parts(ABC):
    """Copies that are cut into parts, the terms on which to ask for them, and how to take each."""

    def __init__(self, copies: Copies, part_bytes: int, terms: ReadTerms) -> None:
        self.copies, self.terms = copies, terms
        self.each = list(copies.steps(lambda p: (p.nbytes, 1), (part_bytes, MAX_VECTORS)))

    @abstractmethod
    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        """Take a part's bytes. This is repeated if they turn out to be wrong."""

    @abstractmethod
    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        """Give a way to get the bytes of the part that was just received."""

    def finish(self, index: int, attempt: ReadAttempt) -> int:
        """Accept a part that is known to be right, and give how many bytes it has filled."""
        return self.each[index].nbytes


class Delivery:
    """One attempt to get some parts from their holder."""

    def __init__(self, route: NetworkRoute[Any], parts: Parts, attempt: ReadAttempt) -> None:
        self._route, self._parts, self._attempt = route, parts, attempt
        self._live = parts.copies.has_live
        # The first part that has not arrived.
        self._next = 0

    def run(self) -> State:
        return self._ask(self._parts.each[self._next :], self._parts.terms, self._receive_rest)

    def _ask(self, parts: list[Copies], terms: ReadTerms, receive: Callable[[Fill], None]) -> State:
        route, attempt = self._route, self._attempt
        regions = [region for part in parts for region in part.regions(attempt.records)]
        request = route.encode(regions, terms._replace(old=attempt.old))
        return route.exchange(request, Receiver(receive, self._moved, self._live), attempt)

    def _receive_rest(self, fill: Fill) -> None:
        for index in range(self._next, len(self._parts.each)):
            self._receive(index, fill)
            self._finish(index, self._route.name)

    def _receive(self, index: int, fill: Fill) -> None:
        self._parts.receive(index, fill, self._attempt)

    def _finish(self, index: int, source: str) -> int:
        filled, self._next = self._parts.finish(index, self._attempt), index + 1
        self._report(source, 0, filled)
        if self._next < len(self._parts.each) and not self._attempt.op.remaining():
            raise PeerUnavailableError("the transfer did not finish in time")
        return filled

    def _moved(self, nbytes: int) -> None:
        self._report(self._route.name, nbytes, 0)

    def _report(self, source: str, received: int, filled: int) -> None:
        """`source` is the name of the route under which the bytes are counted."""
        self._attempt.counts.append(ByteCounts(source, self._route.peer.rank, received, filled))
        self._attempt.progress(received, filled)


class DeltaRoute(Route):
    """Where no delta applies, a transfer is just that of the wrapped route."""

    def __init__(self, inner: NetworkRoute[Any]) -> None:
        super().__init__(inner.peer, inner.directory)
        self._inner, self.name = inner, inner.name
        self.interruptible, self.max_threads = inner.interruptible, inner.max_threads

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        return self._inner.carries(geometry, into_device)

    def task_count(self, nbytes: int) -> int:
        return self._inner.task_count(nbytes) + nbytes // MAX_TASK_BYTES

    def groups(self, copies: Copies) -> Iterable[Copies]:
        return self._inner.groups(copies)

    def prepare(self, copies: Copies) -> TransferFn:
        in_full = self._prepare_in_full(copies)
        if not any(map(_takes_delta, copies.patterns)):
            return in_full
        blocks = cache(partial(copies.cut, MAX_REGION_BYTES))

        def transfer(attempt: ReadAttempt) -> State:
            base, run_id = attempt.destinations.holds or (0, None)
            if run_id != attempt.run_id or not self.peer.access.makes_deltas:
                return in_full(attempt)
            tried = blocks().each(_takes_delta) > 0
            deltas = _DeltaParts(blocks()[tried], base)
            state = self._deliver(deltas, attempt)
            filled = np.zeros_like(tried)
            filled[tried] = deltas.filled
            if filled.all():
                return state
            rest = self._prepare_in_full(blocks()[~filled]) if filled.any() else in_full
            return rest(attempt)

        return transfer

    def _prepare_in_full(self, copies: Copies) -> TransferFn:
        return self._inner.prepare(copies)

    def _deliver(self, parts: Parts, attempt: ReadAttempt) -> State:
        return Delivery(self._inner, parts, attempt).run()


def _takes_delta(pattern: CopyPattern) -> bool:
    """Only snapshots have deltas, and a converted value cannot be checked against their bits."""
    return pattern.geometry.frozen and pattern.exact and not pattern.narrowed


class _DeltaParts(Parts):
    """The deltas of one attempt. `filled` says of each block whether its delta has worked."""

    def __init__(self, blocks: Copies, base: int) -> None:
        super().__init__(blocks, MAX_REGION_BYTES, ReadTerms(base=base))
        self.filled: list[bool] = []
        # For each block in the last part: its header, and the bytes of that header and of its body.
        self._received: list[tuple[Header, bytearray, bytearray]] = []

    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        self._received = []
        for pattern, _ in self.each[index].listed():
            head, itemsize = _read(fill, HEADER_BYTES), pattern.source.itemsize
            header = Header.of(head, pattern.nbytes // itemsize)
            self._received.append((header, head, _read(fill, header.body_bytes(itemsize))))

    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        joined = bytearray().join(head + body for _, head, body in self._received)
        data = torch.frombuffer(joined, dtype=torch.uint8)
        return lambda: [data]

    def finish(self, index: int, attempt: ReadAttempt) -> int:
        blocks, nbytes = self.each[index].listed(), 0
        for (pattern, dest_index), (header, _, body) in zip(blocks, self._received):
            worked = header.changed >= 0 and _apply(header, body, pattern, dest_index, attempt)
            self.filled.append(worked)
            nbytes += pattern.nbytes if worked else 0
        return nbytes


def _read(fill: Fill, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    if nbytes:
        fill(libc.vectors_of(data))
    return data


def _apply(
    header: Header, body: bytearray, pattern: CopyPattern, dest_index: int, attempt: ReadAttempt
) -> bool:
    """Patch a block in place, or else a packed copy of it. Gives whether the result is right."""

    def patch(address: int) -> bool:
        memory = libc.memory_at(address, pattern.nbytes)
        header.apply(body, np.frombuffer(memory, element_type(pattern.source.itemsize)))
        return crc32(memory) == header.checksum

    if pattern.raw and pattern.target_runs.number == 1:
        return patch(int(attempt.addresses[dest_index]) + pattern.target.offset)
    carrier, pipeline = torch_dtype(CARRIERS[pattern.target.itemsize]), attempt.pipeline
    target = target_of(pattern, attempt.tensors[dest_index]).view(carrier)
    packed = allocate(pattern.target.shape, carrier)
    pipeline.wait_for(pipeline.add(target.device, Copier([(packed, target)])))
    worked = patch(packed.data_ptr())
    if worked:
        pipeline.add(target.device, Copier([(target, packed)]))
    return worked

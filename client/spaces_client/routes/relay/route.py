"""A route that wraps a network route, and shares a pull's transfers with other readers.

Two readers can share a transfer only if they have planned the very same one. So this route divides
copies in a way that depends on neither the machine nor the addresses in the holder.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import ref

import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt, TransferFn
from spaces_client.routes.deltas import DeltaRoute
from spaces_client.routes.network.route import NetworkRoute, scatter_of, wire_dtype
from spaces_client.routes.parts import Contents, Parts
from spaces_client.routes.relay.delivery import RelayedDelivery
from spaces_client.routes.relay.node import RelayNode
from spaces_client.routes.staged import Fill
from spaces_core.dtypes import CARRIERS
from spaces_core.errors import PeerUnavailableError
from spaces_core.geometry.arrays import Ints
from spaces_core.host.tensors import strided_view, torch_dtype
from spaces_core.limits import relay_part_bytes
from spaces_core.manifest import LAYOUT_ID, ReadTerms
from spaces_core.seqlock import State

# Fewer bytes are not worth the call that finds a relay.
_MIN_BYTES = 16 << 10
_TASK_BYTES = 256 << 20


class RelayRoute(DeltaRoute):
    """Both deltas and full transfers come from another relay where the holder knows of one."""

    def __init__(self, inner: NetworkRoute[Any], node: RelayNode) -> None:
        super().__init__(inner)
        self._node = node

    def groups(self, copies: Copies) -> Iterable[Copies]:
        groups = super().groups(copies)
        return [alike for group in groups for _, alike in group.grouped(lambda p: p.exact)]

    def split(self, copies: Copies, count: int, records: Ints) -> Iterable[Copies]:
        return copies.sorted(records[LAYOUT_ID, copies.pieces]).divide(count)

    def _connection_count(self, nbytes: int) -> int:
        return min(1 + nbytes // _TASK_BYTES, 4)

    def _prepare_in_full(self, copies: Copies) -> TransferFn:
        plain = super()._prepare_in_full(copies)
        if not _is_worth_sharing(copies):
            return plain
        parts = _WholeParts(copies)

        def transfer(attempt: ReadAttempt) -> State:
            return self._deliver(parts, attempt) if attempt.destinations.is_pull else plain(attempt)

        return transfer

    def _deliver(self, parts: Parts, attempt: ReadAttempt) -> State:
        if attempt.destinations.is_pull and _is_worth_sharing(parts.copies):
            return RelayedDelivery(self._inner, parts, attempt, self._node).run()
        return super()._deliver(parts, attempt)


def _is_worth_sharing(copies: Copies) -> bool:
    """A destination that converts what it gets has nothing to pass on."""
    return copies.nbytes >= _MIN_BYTES and copies.patterns[0].exact


class _WholeParts(Parts):
    """Parts that are the pieces' bytes themselves. It never changes, so attempts may share it."""

    def __init__(self, copies: Copies) -> None:
        terms = ReadTerms(dtype=wire_dtype(copies))
        super().__init__(copies, relay_part_bytes(copies.nbytes), terms)
        self._scatters = list(map(scatter_of, self.each))

    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        self._scatters[index](fill, attempt)

    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        scratch = attempt.destinations.buffers
        ranges = [
            _WrittenRange(pattern, attempt.tensors[dest_index], keep=dest_index in scratch)
            for pattern, dest_index in self.each[index].listed()
        ]
        return lambda: [written.view() for written in ranges]


class _WrittenRange:
    """Where a copy has landed. It keeps the destination alive only if it is told to `keep` it."""

    def __init__(self, pattern: CopyPattern, destination: torch.Tensor, *, keep: bool) -> None:
        self._kept = destination if keep else None
        storage, target = destination.untyped_storage(), pattern.target
        self._storage, self._extent = ref(storage), (storage.data_ptr(), storage.nbytes())
        start = int(destination.storage_offset()) * target.itemsize
        self._layout = target._replace(offset=start + target.offset)

    def view(self) -> torch.Tensor:
        storage = self._storage()
        if storage is None or (storage.data_ptr(), storage.nbytes()) != self._extent:
            raise PeerUnavailableError("it has let go of its tensors")
        return strided_view(storage, self._layout, torch_dtype(CARRIERS[self._layout.itemsize]))

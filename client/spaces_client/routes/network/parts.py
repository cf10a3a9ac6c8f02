"""A transfer as a row of parts, so that it can change its source between any two."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from weakref import ref

import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ByteCounts, ReadAttempt
from spaces_client.routes.network.scatter import Fill, Receiver, Scatter, wire_dtype
from spaces_core.dtypes import CARRIERS
from spaces_core.errors import PeerUnavailableError
from spaces_core.host.iovec import MAX_VECTORS
from spaces_core.host.tensors import strided_view, torch_dtype
from spaces_core.limits import relay_part_bytes
from spaces_core.manifest import ReadTerms
from spaces_core.seqlock import State

# Gives the bytes of a part that has arrived, for as long as they are there.
Contents = Callable[[], Sequence[torch.Tensor]]
AskOwner = Callable[[Sequence[Copies], ReadTerms, Receiver, ReadAttempt], State]


class Parts(ABC):
    def __init__(self, copies: Copies, part_bytes: int, terms: ReadTerms) -> None:
        self.copies, self.terms = copies, terms
        self.each = list(copies.steps(lambda p: (p.nbytes, 1), (part_bytes, MAX_VECTORS)))

    @abstractmethod
    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        """It is repeated if the bytes turn out to be wrong."""

    @abstractmethod
    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        """Of the part that was just received."""

    def finish(self, index: int, attempt: ReadAttempt) -> int:
        """Once that part is known to be right. Gives how many bytes it has filled."""
        return self.each[index].nbytes


class WholeParts(Parts):
    """The bytes themselves. It never changes, so attempts may share it."""

    def __init__(self, copies: Copies) -> None:
        super().__init__(
            copies, relay_part_bytes(copies.nbytes), ReadTerms(dtype=wire_dtype(copies))
        )
        self._scatters = list(map(Scatter, self.each))

    def receive(self, index: int, fill: Fill, attempt: ReadAttempt) -> None:
        self._scatters[index].receive(attempt, fill)

    def contents(self, index: int, attempt: ReadAttempt) -> Contents:
        places = [
            _Place(pattern, attempt.tensors[dest_index], keep=dest_index in attempt.buffers)
            for pattern, dest_index in self.each[index].listed()
        ]
        return lambda: [place.view() for place in places]


class _Place:
    """Where a copy has landed. It keeps that memory alive only if it is told to."""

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


class Delivery:
    """One attempt at some parts, from their owner."""

    def __init__(
        self, parts: Parts, ask: AskOwner, attempt: ReadAttempt, tally: ByteCounts
    ) -> None:
        self._parts, self._ask, self._attempt, self._tally = parts, ask, attempt, tally
        self._live = parts.copies.has_live
        # The first part that has not arrived.
        self._next = 0

    def run(self) -> State:
        receiver = Receiver(self._receive_rest, self._moved, self._live)
        return self._ask(self._parts.each[self._next :], self._parts.terms, receiver, self._attempt)

    def _receive_rest(self, fill: Fill) -> None:
        for index in range(self._next, len(self._parts.each)):
            self._receive(index, fill)
            self._finish(index)

    def _receive(self, index: int, fill: Fill) -> None:
        self._parts.receive(index, fill, self._attempt)

    def _finish(self, index: int) -> int:
        filled, self._next = self._parts.finish(index, self._attempt), index + 1
        self._attempt.progress(0, filled)
        if self._next < len(self._parts.each) and not self._attempt.op.remaining():
            raise PeerUnavailableError("the transfer did not finish in time")
        return filled

    def _moved(self, nbytes: int) -> None:
        self._tally.from_owner += nbytes
        self._attempt.progress(nbytes, 0)

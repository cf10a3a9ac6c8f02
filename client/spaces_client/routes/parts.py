"""A network transfer as a row of parts, each of which is checked or applied as it arrives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ByteCounts, ReadAttempt
from spaces_client.routes.network.route import NetworkRoute, Receiver
from spaces_client.routes.staged import Fill
from spaces_core.errors import PeerUnavailableError
from spaces_core.host.iovec import MAX_VECTORS
from spaces_core.manifest import ReadTerms
from spaces_core.seqlock import State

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

"""A rank's answers on the stream route."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from spaces_core import limits
from spaces_core.documents import has_form
from spaces_core.errors import ProtocolError, RacedError, SpacesError
from spaces_core.host.iovec import StepCache, Vectors
from spaces_core.manifest import PieceRegion, ReadTerms, Region
from spaces_server.services.stream.listener import Connection, unpack
from spaces_server.store.packing import PackBatch, send_steps
from spaces_server.store.request import CheckedRequest
from spaces_server.store.store import RankStore

_STEPS_KEPT = 128
_REQUESTS_KEPT = 256
_REQUEST_BYTES_KEPT = 4 << 20

_Steps = Iterable[Vectors | PackBatch | bytes]
_Reply = tuple[CheckedRequest, _Steps]


def _parse_request(body: bytes) -> tuple[list[PieceRegion], ReadTerms]:
    request: Any = unpack(body, limits.MAX_REGIONS)
    if not has_form(request, {"base": int | None, "dtype": str | None}):
        raise ProtocolError("A request must be a map, with a version as base and text as dtype.")
    terms = ReadTerms(request.get("old") is True, request.get("dtype") or "", request.get("base"))
    return _parse_regions(request.get("regions")), terms


def _parse_regions(regions: Any) -> list[PieceRegion]:
    if type(regions) is tuple and _all_of(tuple, regions) and {*map(len, regions)} <= {4, 5}:
        ids = [region[0] for region in regions]
        lists = [numbers for region in regions for numbers in region[1:]]
        if _all_of(tuple, lists) and _all_of(int, chain(ids, *lists)):
            return [
                ((piece, *chain(*more)), Region(start, step, length))
                for piece, start, step, length, *more in regions
            ]
    raise ProtocolError(
        "A request's regions must be a list of [piece, start, step, length], each of which may "
        "end with a list of more pieces."
    )


def _all_of(kind: type, items: Iterable[object]) -> bool:
    return {*map(type, items)} <= {kind}


class StreamService:
    """Keeps the checked form and the I/O vectors of recent requests. The lock guards those."""

    def __init__(self, store: RankStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._replies: dict[bytes, _Reply] = {}
        self._replies_free_count = 0
        store.subscribe(self._drop_old_replies)

    def answer(self, connection: Connection, request: bytes) -> None:
        """Send a status, the request's bytes and a second status. A refusal ends that early."""
        try:
            self._send(connection, *self._reply_to(request, connection.sock.survives_frees))
        except SpacesError as error:
            connection.refuse(error)

    def _send(self, connection: Connection, checked: CheckedRequest, steps: _Steps) -> None:
        def sent(nbytes: int) -> None:
            renew()
            self._store.usage.served(connection.reader, nbytes)

        with checked.pinned(connection.sock.cut) as renew:
            before = checked.check()
            connection.accept(before, more=True)
            # Only a status can tell a race from a broken route, and it must follow all the bytes.
            races: list[str] = []
            connection.send_data(checked.packed(steps, races), sent, stable=checked.is_snapshot)
            if races:
                raise RacedError(races[0])
            connection.accept(checked.check(before))

    def _reply_to(self, request: bytes, vectored: bool) -> _Reply:
        if (reply := self._replies.get(request)) is not None:
            return reply
        free_count = self._store.seqlock.free_count
        checked = self._store.check_request(*_parse_request(request))
        if checked.base is not None:
            return checked, checked.deltas()

        def steps() -> Iterator[tuple[Vectors | PackBatch, int]]:
            for step in send_steps(checked.groups, checked.dtype, vectored=vectored):
                yield step, len(step.array) if isinstance(step, Vectors) else len(step)

        reply = checked, StepCache(steps, _STEPS_KEPT)
        with self._lock:
            if free_count == self._replies_free_count:
                self._replies[request] = reply
            while (
                len(self._replies) > _REQUESTS_KEPT
                or sum(map(len, self._replies)) > _REQUEST_BYTES_KEPT
            ):
                del self._replies[next(iter(self._replies))]
        return reply

    def _drop_old_replies(self) -> None:
        """Forget all replies once a piece has gone, as a reply keeps its pieces' memory alive."""
        seqlock = self._store.seqlock
        if seqlock.free_count != self._replies_free_count:
            with self._lock:
                self._replies, self._replies_free_count = {}, seqlock.free_count

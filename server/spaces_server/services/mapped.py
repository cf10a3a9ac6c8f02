"""The mapped route's Unix socket, which hands out shared regions and says when they have ended.

It lives on the server loop. docs/reference/protocol.md describes the exchange.
"""

from __future__ import annotations

import asyncio
import hmac
import logging
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from spaces_core import limits, shared_regions
from spaces_core.errors import (
    AuthenticationError,
    LimitError,
    ProtocolError,
    SpacesError,
    storage_moved,
)
from spaces_core.faults import fault_point
from spaces_core.manifest import CUDA_EXPORT, HOST_EXPORT
from spaces_core.net.obstacles import Obstacle
from spaces_core.shared_regions import SharedRegion
from spaces_core.threads.finalizers import when_freed
from spaces_protos import mapped_messages as messages
from spaces_server.services import capacity
from spaces_server.store.store import RankStore

_log = logging.getLogger("spaces.server")

_HELLO_SECONDS = 5.0


@dataclass
class _Reader:
    sock: socket.socket
    admitted: bool = False
    # Whether the reader has been told to leave. Only its releases are still heard then.
    dismissed: bool = False
    # The ids of the regions that it has been handed. That of a CUDA region comes with the memory,
    # which must not be freed while a reader maps it.
    kept: dict[int, object] = field(default_factory=dict)


class MappedService:
    def __init__(self, store: RankStore) -> None:
        """Raises OSError if this system cannot share memory."""
        self._store, self._page = store, store.seqlock.share()
        self._loop = asyncio.get_running_loop()
        self.name, self.key = f"spaces-{secrets.token_hex(16)}", secrets.token_bytes(32)
        self._readers: dict[socket.socket, _Reader] = {}
        # The ids of the regions whose end is watched for, and of those whose end is yet to be told.
        self._watched: set[int] = set()
        self._ended: list[int] = []
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._listener.bind(messages.address(self.name))
            self._listener.listen(limits.MAX_CONNECTIONS)
            self._listener.setblocking(False)
        except OSError:
            self._listener.close()
            raise
        self._listen()

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener)
            self._listener.close()
        for reader in list(self._readers.values()):
            self._dismiss(reader)

    def abandon(self) -> None:
        """Close a forked child's copies of the sockets, whose end tells of the holder's death."""
        for sock in (self._listener, *self._readers):
            sock.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except OSError:
            # The process is out of descriptors, which must not make the loop spin.
            self._loop.remove_reader(self._listener)
            self._loop.call_later(0.05, self._listen)
            return
        sock.setblocking(False)
        reader = self._readers[sock] = _Reader(sock)
        self._loop.add_reader(sock, self._answer, reader)
        self._loop.call_later(_HELLO_SECONDS, self._drop_stranger, reader)
        places = capacity.mapped_connections()
        if len(self._readers) > places or capacity.running_short(sock.fileno()):
            full = f"it has no room for another reader that maps; the limit is {places}"
            self._send(reader, messages.refusal(0, LimitError(full)))
            self._hang_up(reader)

    def _drop_stranger(self, reader: _Reader) -> None:
        """Hang up on a reader that has not shown the key."""
        if not reader.admitted:
            self._hang_up(reader)

    def _answer(self, reader: _Reader) -> None:
        try:
            kind, serial, body = messages.receive_request(reader.sock)
        except (OSError, SpacesError):
            self._hang_up(reader)
            return
        fault_point("export.request", kind)
        try:
            if not reader.admitted:
                self._greet(reader, kind, body)
            elif kind == messages.RELEASE:
                for region_id in body:
                    reader.kept.pop(region_id, None)
            elif not reader.dismissed:
                self._send(reader, *self._reply(reader, kind, serial, body))
        except SpacesError as error:
            self._send(reader, messages.refusal(serial, error))
        self._drop_stranger(reader)

    def _greet(self, reader: _Reader, kind: str, key: Any) -> None:
        has_key = kind == messages.HELLO and type(key) is bytes
        if not (has_key and hmac.compare_digest(key, self.key)):
            raise AuthenticationError("the first message must give the key from the manifest")
        reader.admitted = True
        self._send(reader, (messages.HELLO, 0, None), [self._page.fd])

    def _reply(
        self, reader: _Reader, kind: str, serial: int, piece_ids: Sequence[int]
    ) -> tuple[messages.Message, list[int]]:
        """Give a reply and its descriptors.

        Readers ask by piece, so they cannot reach the memory of another space in this process.
        """
        pieces = self._store.table.find_all(piece_ids, old=True)
        if kind == messages.STATUS:
            return (kind, serial, self._refusals()), []
        if kind == messages.CHECK:
            for piece in pieces:
                if not piece.in_place():
                    raise storage_moved(piece.name, self._store.rank)
            return (kind, serial, None), []
        if kind != messages.MAP or len(pieces) > messages.MAX_EXPORTS:
            raise ProtocolError(f"This socket takes no {kind[:20]!r} of {len(pieces)} pieces.")
        found = {piece.export: piece.storage for piece in pieces if piece.export is not None}
        for region, storage in found.items():
            memory = storage if region.memory is None else region.memory
            reader.kept[region.id] = memory if region.kind == CUDA_EXPORT else None
            self._watch(region)
        described = [
            messages.Described(e.id, e.kind, e.address, e.nbytes, e.handle, e.probe) for e in found
        ]
        return (kind, serial, described), [region.fd for region in found if region.fd >= 0]

    def _refusals(self) -> list[Obstacle]:
        """Why some of the memory that is meant to be mapped is not in a shared region."""
        kinds = {
            HOST_EXPORT if piece.is_cpu else CUDA_EXPORT
            for piece in self._store.table.all_pieces()
            if piece.export is None and (piece.geometry.frozen or not piece.is_cpu)
        }
        return [reason for kind, reason in shared_regions.refusals.items() if kind in kinds]

    def _watch(self, region: SharedRegion) -> None:
        if region.id not in self._watched:
            self._watched.add(region.id)
            when_freed(region, partial(self._loop.call_soon_threadsafe, self._end, region.id))

    def _end(self, region_id: int) -> None:
        self._watched.discard(region_id)
        self._ended.append(region_id)
        # A model's regions end together, and a message for each would fill the sockets.
        self._loop.call_soon(self._tell_ended)

    def _tell_ended(self) -> None:
        ended, self._ended = self._ended, []
        if ended:
            for reader in list(self._readers.values()):
                for ids in messages.in_parts([one for one in ended if one in reader.kept]):
                    self._send(reader, (messages.RELEASE, 0, ids))

    def _send(self, reader: _Reader, message: messages.Message, fds: Sequence[int] = ()) -> None:
        """Send without waiting. A reader that takes nothing is dropped, and connects again."""
        try:
            messages.send(reader.sock, message, fds)
        except OSError as error:
            _log.debug("Rank %d ended a mapped connection: %r", self._store.rank, error)
            self._dismiss(reader)

    def _dismiss(self, reader: _Reader) -> None:
        """End a connection. A reader of GPU memory may be copying, so it has to hang up itself."""
        if all(memory is None for memory in reader.kept.values()):
            self._hang_up(reader)
            return
        reader.dismissed = True
        with suppress(OSError):
            reader.sock.shutdown(socket.SHUT_WR)

    def _hang_up(self, reader: _Reader) -> None:
        if self._readers.pop(reader.sock, None) is not None:
            self._loop.remove_reader(reader.sock)
            with reader.sock, suppress(OSError):
                reader.sock.shutdown(socket.SHUT_RDWR)
        reader.kept.clear()

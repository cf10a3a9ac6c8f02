"""A reader's connection to a holder's socket for shared memory, and what it has mapped through it.

The connection's own thread does the mapping. It unmaps a region when the holder says so or dies,
even if the reader is idle.
"""

from __future__ import annotations

import itertools
import mmap
import os
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from spaces_client.directory.peer import Peer
from spaces_client.routes.mapped.imports import CudaImport, HostImport, Import
from spaces_core.errors import PeerUnavailableError, PieceGoneError, SpacesError, error_named
from spaces_core.host import libc, memory
from spaces_core.manifest import HOST_EXPORT
from spaces_core.seqlock import WORDS, State
from spaces_core.threads.interrupts import start_thread_soon
from spaces_core.threads.operation import Operation
from spaces_core.threads.wakeups import Wakeups
from spaces_protos import mapped_messages as messages

_TICK_SECONDS = 0.05
_IMPATIENT_SECONDS = 0.5


class MappedConnection:
    """Threads may share it with no lock, since each change to its fields is a single step."""

    def __init__(self, peer: Peer) -> None:
        self._access, self._incarnation = peer.access, peer.member.incarnation
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._sock.settimeout(None)
        self._fd, self._serials, self._wakeups = self._sock.fileno(), itertools.count(1), Wakeups()
        self._replies: dict[int, messages.Message | None] = {}
        self._imports: dict[int, Import] = {}
        # The GPU allocations that are still open here. The holder may free them once we hang up.
        self._open_allocations: set[int] = set()
        # The test allocations that have been read correctly, each with the device that read it.
        self._probed: set[tuple[bytes, torch.device]] = set()
        # The holder's seqlock, and the mapping that it lies in.
        self._page: tuple[memoryview, torch.Tensor] | None = None
        # The thread holds this for as long as it runs.
        self._running = threading.Lock()
        # Why the connection has ended, once it has.
        self.ended: str | None = None
        # Whether the thread has stopped using the socket.
        self._has_stopped = False

    def start(self) -> None:
        start_thread_soon(self._run, "spaces-mapped", self._end)

    def close(self) -> None:
        """Hang up and wait for the thread. If it frees tensors during exit, the process aborts."""
        self._hang_up("the space is closed")
        deadline = time.monotonic() + 1
        while self._running.locked() and time.monotonic() < deadline:
            time.sleep(0.0002)

    def _hang_up(self, cause: str) -> None:
        self.ended = self.ended or cause
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RD if self._open_allocations else socket.SHUT_RDWR)

    def state(self, op: Operation, impatient: bool = False) -> State:
        """Read the holder's seqlock, or raise if the holder is gone.

        An `impatient` caller has another route, and so waits only briefly for an answer.
        """
        page = self._page or self._wait(op, lambda: self._page, impatient)
        # The page outlives the holder, with its last values, so only the socket shows a death. The
        # descriptor is closed only after `ended` is set, so `ended` must be looked at second.
        if not (libc.has_hung_up(self._fd) or self.ended):
            incarnation, *state = page[0].tolist()
            if incarnation == self._incarnation:
                return State(*state)
        self._hang_up("it has closed or died")
        raise PeerUnavailableError(self.ended)

    def imports(
        self, pieces: dict[int, int], op: Operation, impatient: bool = False
    ) -> list[Import]:
        """Map regions, given one piece's id for each. A region stays mapped while it is held."""
        missing = [piece for region, piece in pieces.items() if region not in self._imports]
        for piece_ids in messages.in_parts(missing, messages.MAX_EXPORTS):
            self.ask(messages.MAP, piece_ids, op, impatient)
        try:
            return list(map(self._imports.__getitem__, pieces))
        except KeyError:
            raise PieceGoneError from None

    def ask(self, kind: str, piece_ids: list[int], op: Operation, impatient: bool = False) -> Any:
        serial = next(self._serials)
        try:
            self._replies[serial] = None
            messages.send(self._sock, (kind, serial, piece_ids))
            kind, _, body = self._wait(op, partial(self._replies.get, serial), impatient)
        except OSError as error:
            if isinstance(error, SpacesError):
                raise
            raise PeerUnavailableError(self.ended or error.strerror) from None
        finally:
            self._replies.pop(serial, None)
        if kind == messages.ERROR:
            raise error_named(*body)
        return body

    def _wait(self, op: Operation, find: Any, impatient: bool) -> Any:
        seconds = max(min(op.stall_timeout, op.remaining()), _TICK_SECONDS)
        if impatient:
            seconds = min(_IMPATIENT_SECONDS, op.remaining() / 3)
        deadline = time.monotonic() + seconds
        while True:
            count = self._wakeups.count
            found = find()
            if found is not None:
                return found
            op.check()
            if self.ended or time.monotonic() > deadline:
                raise PeerUnavailableError(self.ended or f"it was silent for {seconds:.2g} s")
            self._wakeups.wait(count, min(seconds, _TICK_SECONDS))

    def _run(self) -> None:
        with self._running:
            try:
                self._sock.connect(messages.address(self._access.export_socket))
                # A holder that has no room says so and hangs up.
                with suppress(BrokenPipeError):
                    messages.send(self._sock, (messages.HELLO, 0, self._access.export_key))
                while not self.ended:
                    self._receive()
            except Exception as error:
                self._end(error)
            else:
                self._end(self.ended)

    def _receive(self) -> None:
        fds: list[int] = []
        try:
            kind, serial, body = message = messages.receive_reply(self._sock, fds)
            if kind == messages.HELLO:
                pages = memory.host_pages(mmap.PAGESIZE, fds[0], writable=False)
                self._page = libc.memory_at(pages.data_ptr(), WORDS.size).cast("Q"), pages
            elif kind == messages.MAP:
                self._map([messages.Described(*fields) for fields in body], fds)
            elif kind == messages.RELEASE:
                self._drop(body)
            elif kind == messages.ERROR and not serial:
                raise error_named(*body)
        finally:
            for fd in fds:
                os.close(fd)
        if serial in self._replies:
            self._replies[serial] = message
        self._wakeups.notify()

    def _map(self, regions: list[messages.Described], fds: list[int]) -> None:
        files = iter(fds)
        for region in regions:
            fd = next(files) if region.kind == HOST_EXPORT else -1
            if region.id in self._imports:
                continue
            released = partial(self._released, region.id)
            if region.kind == HOST_EXPORT:
                self._imports[region.id] = HostImport(region, fd, released)
            else:
                self._open_allocations.add(region.id)
                self._imports[region.id] = CudaImport(region, self._probed, released)

    def _drop(self, region_ids: Iterable[int]) -> None:
        for region_id in region_ids:
            dropped = self._imports.pop(region_id, None)
            if isinstance(dropped, CudaImport):
                dropped.close()

    def _released(self, region_id: int) -> None:
        with suppress(OSError):
            messages.send(self._sock, (messages.RELEASE, 0, [region_id]))
        self._open_allocations.discard(region_id)
        self._close_if_unused()

    def _end(self, cause: object) -> None:
        self._hang_up(getattr(cause, "strerror", None) or str(cause))
        self._page = None
        self._wakeups.notify()
        self._drop(list(self._imports))
        self._has_stopped = True
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._has_stopped and not self._open_allocations:
            # A forked child may have the descriptor too, so closing alone would not hang up.
            self._hang_up("it has ended")
            self._sock.close()

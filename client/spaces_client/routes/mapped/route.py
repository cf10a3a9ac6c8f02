"""The mapped route: the reader maps the owner's memory once, and copies out of it on its own."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import torch

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import IdentityCache, ReadAttempt, TransferFn
from spaces_client.routes.direct import DirectRoute
from spaces_client.routes.mapped.connection import ExportConnection
from spaces_client.routes.mapped.imports import Import
from spaces_client.routes.mapped.steps import ADDRESS_SETS_KEPT, Located, Places, steps_of
from spaces_client.routes.one_sided import OneSidedRoute, OneSidedTransfer, Sources
from spaces_core import settings
from spaces_core.device import cuda
from spaces_core.device.devices import indexed
from spaces_core.errors import (
    LayoutError,
    PeerUnavailableError,
    PieceGoneError,
    SpacesError,
)
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import ADDRESS, CUDA_EXPORT, EXPORT, HOST_EXPORT, PIECE_ID, Geometry
from spaces_core.net import network
from spaces_core.seqlock import State
from spaces_core.threads.operation import Operation
from spaces_protos import mapped_messages as messages


class MappedRoute(OneSidedRoute):
    """It connects when it is first used. The lock guards the connection."""

    name = "mapped"

    def __init__(self, peer: Peer, directory: Directory, direct: DirectRoute | None) -> None:
        super().__init__(peer, directory)
        self.direct = direct
        self._lock = threading.Lock()
        self._connection: ExportConnection | None = None
        # Why device memory takes another route.
        self.no_cuda = None if settings.flag("CUDA_IPC") else "SPACES_CUDA_IPC is not set here"
        if (peer.access.pid, peer.access.pid_namespace) == (os.getpid(), network.pid_namespace()):
            self.no_cuda = "CUDA IPC does not work within one process"
        if self.closed is None and not peer.access.export_socket:
            self.closed = "the rank does not offer it"

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        # A read into host memory must not make a context on some GPU.
        by_ipc = geometry.export == CUDA_EXPORT and into_device and self.no_cuda is None
        return self.closed is None and (by_ipc or geometry.export == HOST_EXPORT)

    def split(self, copies: Copies, parts: int, records: Ints) -> Iterator[Copies]:
        # A device has one thread for all copies.
        if len(on_devices := copies.where(lambda pattern: pattern.device >= 0)):
            yield on_devices
        if len(on_host := copies.where(lambda pattern: pattern.device < 0)):
            yield from super().split(on_host, parts, records)

    def prepare(self, copies: Copies) -> TransferFn:
        return _MappedTransfer(self, copies)

    def connection(self) -> ExportConnection:
        if (connection := self._connection) is not None and not connection.ended:
            return connection
        with self._lock:
            if self.closed is not None:
                raise PeerUnavailableError(self.closed)
            if self._connection is None or self._connection.ended:
                try:
                    connection = ExportConnection(self.peer)
                except OSError as error:
                    raise PeerUnavailableError(f"this process cannot connect ({error})") from None
                try:
                    connection.start()
                    self._connection = connection
                except BaseException:
                    connection.close()
                    raise
            return self._connection

    def refusals(self, op: Operation) -> list[str]:
        """Why some of the rank's memory takes another route. It opens some GPU memory to see."""
        (connection := self.connection()).state(op)
        found = list(connection.ask(messages.STATUS, [], op))
        if (record := self._on_a_gpu()) is None:
            return found
        if self.no_cuda is None:
            (sample,) = connection.imports({int(record[EXPORT]): int(record[PIECE_ID])}, op)
            if not torch.cuda.is_available():
                return [*found, "this process sees no GPU"]
            with suppress(PeerUnavailableError):
                self.place([sample], indexed("cuda"), op)
        return [*found, *filter(None, [self.no_cuda])]

    def place(
        self, imports: list[Import], device: torch.device, op: Operation
    ) -> list[torch.Tensor]:
        try:
            return [one.place(device, op.device_timeout) for one in imports]
        except cuda.DriverError as error:
            self.no_cuda = f"this process cannot open its GPU memory ({error})"
            raise PeerUnavailableError(self.no_cuda) from None

    def _on_a_gpu(self) -> Ints | None:
        """The record of some piece that lies in a CUDA export."""
        for holders in map(self.directory.holders, self.directory.names_of(self.peer)):
            for replica, place in holders.sharding.replicas.items():
                if replica.rank == self.peer.rank and replica.geometry.export == CUDA_EXPORT:
                    entries = np.frombuffer(holders.entries, np.int64)[place : place + 1]
                    records = self.directory.records(self.peer, entries)
                    return None if records is None else records[:, 0]
        return None

    def failed(self) -> None:
        # No failure here is a passing one, and the direct route needs no help from the owner.
        super().failed()
        super().failed()

    def close(self) -> None:
        with self._lock:
            super().close()
            if self._connection is not None:
                self._connection.close()


class _Exports:
    """The exports that a transfer's pieces lie in, given each one's export and address."""

    def __init__(self, pieces: Ints, count: int, exports: Ints, addresses: Ints) -> None:
        self._pieces, self._count, self._addresses = pieces, count, addresses
        ids, firsts, self._which = np.unique(exports, return_index=True, return_inverse=True)
        # With one piece in each.
        self.ids, self.samples = ids.tolist(), pieces[firsts]
        self._last: tuple[list[tuple[int, bool]], Places] | None = None

    def places(self, shifts: list[tuple[int, bool]]) -> Places:
        """Given how far each export lies from its address in the owner, and if on a device."""
        if (last := self._last) is None or last[0] != shifts:
            table = np.zeros((ADDRESS + 2, self._count), np.int64)
            table[ADDRESS:, self._pieces] = np.array(shifts)[self._which].T
            table[ADDRESS, self._pieces] += self._addresses
            last = self._last = shifts, Places(table[:-1], table[-1])
        return last[1]


class _MappedTransfer(OneSidedTransfer[MappedRoute]):
    def __init__(self, route: MappedRoute, copies: Copies) -> None:
        super().__init__(route, copies)
        self._steps = list(steps_of(copies)) if len(copies) else []
        self._direct_too = all(pattern.geometry.direct for pattern in copies.patterns)
        self._exports, self._seen = IdentityCache(self._exports_in), dict[bytes, _Exports]()

    def _exports_in(self, records: Ints) -> _Exports:
        pieces = self._copies.pieces
        rows = records[EXPORT][pieces], records[ADDRESS][pieces]
        if (exports := self._seen.get(key := np.concatenate(rows).tobytes())) is None:
            exports = _Exports(pieces, records.shape[1], *rows)
            self._seen = dict([*self._seen.items(), (key, exports)][-ADDRESS_SETS_KEPT:])
        return exports

    def _state(self, attempt: ReadAttempt) -> State:
        return self._route.connection().state(attempt.op, self._is_impatient())

    def _is_impatient(self) -> bool:
        """Whether the direct route could do this with no answer from an owner that is busy."""
        return self._direct_too and (direct := self._route.direct) is not None and not direct.closed

    def _copy(self, attempt: ReadAttempt, sources: Sources) -> SpacesError | None:
        connection, exports = self._route.connection(), self._exports.of(attempt.records)
        samples = attempt.records[PIECE_ID][exports.samples].tolist()
        imports = connection.imports(
            dict(zip(exports.ids, samples)), attempt.op, self._is_impatient()
        )
        locate = partial(self._locate, attempt.op, exports, imports)
        for step in self._steps:
            attempt.check()
            attempt.progress(step(attempt, locate))
        attempt.pipeline.wait()
        return self._moved(connection, sources, attempt.op) if self._live else None

    def _locate(
        self, op: Operation, exports: _Exports, imports: list[Import], device: torch.device
    ) -> Located:
        mapped = self._route.place(imports, device, op)
        shifts = [
            (pages.data_ptr() - one.export.address, not pages.is_cpu)
            for pages, one in zip(mapped, imports)
        ]
        return Located(exports.places(shifts), imports, mapped)

    def _moved(
        self, connection: ExportConnection, sources: Sources, op: Operation
    ) -> SpacesError | None:
        """A storage is an object in the owner's private memory, so without ptrace it must look.

        It is also asked if a storage seems to have moved, since a dying owner's storages all do.
        """
        direct = self._route.direct
        if direct is not None and not direct.closed and sources.storages.moved(direct.pid) is None:
            return None
        try:
            for some in messages.in_parts(sources.records[PIECE_ID, sources.movable].tolist()):
                connection.ask(messages.CHECK, some, op)
        except (LayoutError, PieceGoneError) as error:
            return type(error)(str(error))
        return None

"""The mapped route: the reader maps the holder's memory once, and copies out of it on its own."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from spaces_client.directory.directory import Directory
from spaces_client.directory.peer import Peer
from spaces_client.plan.copies import Copies
from spaces_client.routes.base import ReadAttempt, Route, TransferFn
from spaces_client.routes.direct import open_direct_route
from spaces_client.routes.lowering import IdentityCache, lower
from spaces_client.routes.mapped.connection import MappedConnection
from spaces_client.routes.mapped.imports import Import
from spaces_client.routes.mapped.steps import LIMITS, Located, remembering
from spaces_client.routes.one_sided import OTHER_HOST, OneSidedRoute, OneSidedTransfer, Sources
from spaces_core import settings
from spaces_core.device import cuda
from spaces_core.device.devices import indexed
from spaces_core.documents import malformed
from spaces_core.errors import LayoutError, PeerUnavailableError, PieceGoneError, SpacesError
from spaces_core.geometry.arrays import Ints
from spaces_core.manifest import ADDRESS, CUDA_EXPORT, EXPORT, HOST_EXPORT, PIECE_ID, Geometry
from spaces_core.net import network
from spaces_core.net.obstacles import CUDA_IPC_FIX, NOT_SERVED, Obstacle
from spaces_core.seqlock import State
from spaces_core.threads.operation import Operation
from spaces_protos import mapped_messages as messages

_GPU_FIX = "Let the reader see the rank's GPU, and share the rank's IPC namespace."


class MappedRoute(OneSidedRoute):
    """It connects when it is first used. The lock guards the connection."""

    name = "mapped"
    restriction = "it carries only host snapshots, and shared GPU memory that is read into a GPU"
    fix = "Check the rank's free memory and its `ulimit -n`, and share its network namespace."

    def __init__(self, peer: Peer, directory: Directory) -> None:
        super().__init__(peer, directory)
        self._lock = threading.Lock()
        self._connection: MappedConnection | None = None
        # Why device memory takes another route.
        self._no_cuda: Obstacle | None = None
        if (peer.access.pid, peer.access.pid_namespace) == (os.getpid(), network.pid_namespace()):
            self._no_cuda = Obstacle("CUDA IPC does not work within one process", "None is needed.")
        elif not settings.flag("CUDA_IPC"):
            self._no_cuda = Obstacle("SPACES_CUDA_IPC is not set here", CUDA_IPC_FIX)

    @classmethod
    def probe(cls, peer: Peer, directory: Directory) -> Route | Obstacle:
        if peer.member.host != directory.host:
            return OTHER_HOST
        return cls(peer, directory) if peer.access.export_socket else NOT_SERVED

    def carries(self, geometry: Geometry, into_device: bool) -> bool:
        # A read into host memory must not make a context on some GPU.
        by_ipc = geometry.export == CUDA_EXPORT and into_device and self._no_cuda is None
        return self.closed is None and (by_ipc or geometry.export == HOST_EXPORT)

    def split(self, copies: Copies, count: int, records: Ints) -> Iterator[Copies]:
        # A device has one thread for all copies, so it gets one task, which starts first.
        groups = dict(copies.grouped(lambda pattern: pattern.device >= 0))
        if True in groups:
            yield groups[True]
        if False in groups:
            yield from super().split(groups[False], count, records)

    def prepare(self, copies: Copies) -> TransferFn:
        return _MappedTransfer(self, copies)

    def connection(self) -> MappedConnection:
        connection = self._connection
        if connection is not None and not connection.ended:
            return connection
        with self._lock:
            if self.closed is not None:
                raise PeerUnavailableError(self.closed.reason)
            if self._connection is None or self._connection.ended:
                try:
                    connection = MappedConnection(self.peer)
                except OSError as error:
                    raise PeerUnavailableError(f"this process cannot connect ({error})") from None
                try:
                    connection.start()
                    self._connection = connection
                except BaseException:
                    connection.close()
                    raise
            return self._connection

    def open_on(
        self, device: torch.device, imports: list[Import], op: Operation
    ) -> list[torch.Tensor]:
        """Give the bytes of each import, in a form that can be copied into the device."""
        try:
            return [one.open_on(device, op.device_timeout) for one in imports]
        except cuda.DriverError as error:
            self._no_cuda = Obstacle(f"this process cannot open its GPU memory ({error})", _GPU_FIX)
            raise PeerUnavailableError(self._no_cuda.reason) from None

    def examine(self, op: Operation) -> list[Obstacle]:
        """Ask the rank what it could not share, and open some of its GPU memory as a test."""
        connection = self.connection()
        connection.state(op)
        found = [Obstacle(*fields) for fields in connection.ask(messages.STATUS, [], op)]
        record = self._record_on_a_gpu()
        if record is None:
            return found
        if self._no_cuda is None:
            sample = connection.imports({int(record[EXPORT]): int(record[PIECE_ID])}, op)
            if not torch.cuda.is_available():
                return [*found, Obstacle("this process sees no GPU", _GPU_FIX)]
            with suppress(PeerUnavailableError):
                self.open_on(indexed("cuda"), sample, op)
        return found if self._no_cuda is None else [*found, self._no_cuda]

    def _record_on_a_gpu(self) -> Ints | None:
        """The record of any piece of the peer that lies in shared GPU memory."""
        for holders in map(self.directory.holders, self.directory.names_of(self.peer)):
            for replica, index in holders.sharding.replicas.items():
                if replica.rank == self.peer.rank and replica.geometry.export == CUDA_EXPORT:
                    layout_ids = np.frombuffer(holders.layout_ids, np.int64)[index : index + 1]
                    records = self.directory.records(self.peer, layout_ids)
                    return None if records is None else records[:, 0]
        return None

    def failed(self) -> None:
        # The route rests at once: its failures last, and the direct route needs no answer.
        super().failed()
        super().failed()

    def close(self) -> None:
        with self._lock:
            super().close()
            if self._connection is not None:
                self._connection.close()


class _Regions:
    """The shared regions in which a transfer's pieces lie, and the pieces' addresses here."""

    def __init__(self, pieces: Ints, ends: Ints, records: Ints) -> None:
        """Each copy reads one of the `pieces`, up to so many bytes past its first element."""
        self._pieces, self._ends, self._addresses = pieces, ends, records[ADDRESS][pieces]
        self._count = records.shape[1]
        regions = records[EXPORT][pieces]
        ids, firsts, self._which = np.unique(regions, return_index=True, return_inverse=True)
        # The id of each region, and one piece that lies in it.
        self.ids, self.samples = ids.tolist(), pieces[firsts]
        self._last: tuple[list[tuple[int, bool]], Ints, Ints] | None = None

    def locate(self, imports: list[Import], mapped: list[torch.Tensor]) -> Located:
        # How far each region lies from its address in the holder, and whether it is on a device.
        shifts = [
            (pages.data_ptr() - one.region.address, not pages.is_cpu)
            for pages, one in zip(mapped, imports)
        ]
        last = self._last
        if last is None or last[0] != shifts:
            self._check_inside(imports)
            table = np.zeros((ADDRESS + 2, self._count), np.int64)
            table[ADDRESS:, self._pieces] = np.array(shifts)[self._which].T
            table[ADDRESS, self._pieces] += self._addresses
            last = self._last = shifts, table[:-1], table[-1]
        return Located(last[1], last[2], imports, mapped)

    def _check_inside(self, imports: list[Import]) -> None:
        """A copy from outside its mapping would read this process's own memory, or crash it."""
        bounds = [(one.region.address, one.region.nbytes) for one in imports]
        first, nbytes = np.array(bounds, np.int64)[self._which].T
        offsets = self._addresses - first
        if np.count_nonzero((offsets < 0) | (offsets > nbytes - self._ends)):
            raise malformed("A manifest", "a piece lies outside its shared region")


class _MappedTransfer(OneSidedTransfer[MappedRoute]):
    def __init__(self, route: MappedRoute, copies: Copies) -> None:
        super().__init__(route, copies)
        # All steps are kept, since each caches views or vectors that are slow to make.
        self._steps = list(lower(copies, LIMITS))
        self._is_host_memory = all(pattern.geometry.direct for pattern in copies.patterns)
        self._regions, self._seen = IdentityCache(self._regions_in), dict[bytes, _Regions]()

    def _regions_in(self, records: Ints) -> _Regions:
        pieces = self._copies.pieces
        key = records[EXPORT][pieces].tobytes() + records[ADDRESS][pieces].tobytes()
        regions = self._seen.get(key)
        if regions is None:
            ends = self._copies.each(lambda pattern: pattern.source.offset + pattern.source.extent)
            regions = _Regions(pieces, ends, records)
            self._seen = remembering(self._seen, key, regions)
        return regions

    def _state(self, attempt: ReadAttempt) -> State:
        return self._route.connection().state(attempt.op, self._is_impatient())

    def _is_impatient(self) -> bool:
        """Whether the direct route could take over, which needs no answer from a busy holder."""
        return self._is_host_memory and open_direct_route(self._route.peer) is not None

    def _copy(self, attempt: ReadAttempt, sources: Sources) -> SpacesError | None:
        route, op, regions = self._route, attempt.op, self._regions.of(attempt.records)
        connection, samples = route.connection(), attempt.records[PIECE_ID][regions.samples]
        piece_ids = dict(zip(regions.ids, samples.tolist()))
        imports = connection.imports(piece_ids, op, self._is_impatient())

        # A model may lie in hundreds of allocations, so they are located once for all steps.
        @cache
        def locate(device: torch.device) -> Located:
            return regions.locate(imports, route.open_on(device, imports, op))

        try:
            for step, nbytes in self._steps:
                attempt.check()
                step(locate, attempt)
                attempt.progress(nbytes)
            attempt.pipeline.wait()
        finally:
            # The traceback of an error must not keep the holder's memory mapped.
            locate.cache_clear()
        return self._check_storages(connection, sources, op) if self._live else None

    def _check_storages(
        self, connection: MappedConnection, sources: Sources, op: Operation
    ) -> SpacesError | None:
        """A storage is in the holder's private memory, so without ptrace the holder must look.

        The holder is also asked if a storage seems to have moved, as all do in a dying process.
        """
        direct = open_direct_route(self._route.peer)
        if direct is not None and sources.storages.moved(direct.pid) is None:
            return None
        try:
            for piece_ids in messages.in_parts(sources.records[PIECE_ID, sources.movable].tolist()):
                connection.ask(messages.CHECK, piece_ids, op)
        except (LayoutError, PieceGoneError) as error:
            return type(error)(str(error))
        return None

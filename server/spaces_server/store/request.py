"""A read request, checked once on arrival, and the checks that bracket its bytes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from spaces_core import limits
from spaces_core.device.copy_threads import Pipeline, finish_queued
from spaces_core.dtypes import narrows
from spaces_core.errors import (
    DeviceError,
    DtypeError,
    LayoutError,
    LimitError,
    PeerUnavailableError,
    RacedError,
    storage_moved,
)
from spaces_core.faults import fault_point
from spaces_core.geometry.strided import Strided
from spaces_core.host import libc
from spaces_core.manifest import Geometry, PieceRegion, ReadTerms, Region
from spaces_core.seqlock import State, undisturbed
from spaces_protos.deltas import NO_DELTA
from spaces_server.store.packing import (
    Other,
    PackBatch,
    PieceBytes,
    pack_batches,
    packed_ahead,
    view_of,
)
from spaces_server.store.pieces import StoredPiece
from spaces_server.store.seqlock import Seqlock
from spaces_server.store.snapshots import Hold
from spaces_server.store.table import Table
from spaces_server.store.versions import Versions

_REPLY_BYTES = 1 << 20


def _locate(stored: StoredPiece, region: Region, rank: int) -> Strided:
    geometry = stored.geometry
    inside = len(region.start) == len(region.step) == len(region.length) == len(geometry.strides)
    for start, step, length, size in zip(*region, geometry.box.length):
        inside &= start >= 0 and step > 0 and length > 0 and start + (length - 1) * step < size
    if not inside:
        raise LayoutError(
            f"A region is empty or outside its piece, {geometry.box} of {stored.name!r} on "
            f"rank {rank}. Count from the piece's own corner."
        )
    return geometry.locate(region)


def _is_snapshot(piece: StoredPiece) -> bool:
    return piece.geometry.frozen and not piece.name.startswith(limits.INTERNAL_PREFIX)


class CheckedRequest:
    """Regions that lie inside registered pieces. It keeps those pieces' storages alive."""

    def __init__(
        self,
        regions: Sequence[PieceRegion],
        terms: ReadTerms,
        rank: int,
        table: Table,
        versions: Versions,
        seqlock: Seqlock,
        others: Iterable[int] = (),
    ) -> None:
        """`others` are the ids of further pieces, of which nothing is read."""
        if len(regions) > limits.MAX_REGIONS:
            raise LimitError(
                f"A request to rank {rank} names {len(regions)} regions, and the limit is "
                f"{limits.MAX_REGIONS}. Split it."
            )
        self._rank, self._table, self._versions, self._seqlock = rank, table, versions, seqlock
        self._free_count = seqlock.free_count
        self._ids = [*(piece_id for piece_id, _ in regions), *others]
        self._old, self.dtype, self.base = terms
        self.pieces = found = table.find_all(self._ids, old=self._old)
        self.parts: list[PieceBytes] = []
        located: dict[tuple[Geometry, Region], Strided] = {}
        for stored, (_, region) in zip(found, regions):
            if (source := located.get(key := (stored.geometry, region))) is None:
                source = located[key] = _locate(stored, region, rank)
            self.parts.append((stored, source))
        self._storages = list(
            {(id(p.storage), p.storage_address, p.storage_bytes): p for p in found}.values()
        )
        self.live = any(stored.frozen_version is None for stored in found)
        frozen = list(filter(_is_snapshot, found))
        self.is_snapshot = len(frozen) == len(found)
        self._snapshot = frozen and (
            frozen[0].frozen_version or 0,
            frozenset(p.entry for p in frozen),
        )
        for geometry, _ in located if self.dtype else ():
            if geometry.neg or not narrows(geometry.dtype, self.dtype):
                raise DtypeError(
                    f"Rank {rank} cannot send {geometry.dtype} as {self.dtype[:20]!r}."
                )

    @contextmanager
    def holding(self, dropped: Callable[[], object]) -> Iterator[Callable[[], None]]:
        """Count as a reader of its snapshot, for as long as the function given is called often.

        `dropped` must end the request, without waiting.
        """

        def renew() -> None:
            hold.expires = time.monotonic() + limits.LEASE_SECONDS

        if not self._snapshot:
            yield lambda: None
            return
        hold = Hold(*self._snapshot, 0, dropped, is_request=True)
        try:
            renew()
            self._table.hold(hold, hold)
            yield renew
        finally:
            self._table.release(hold)

    def check(self, before: State | None = None) -> State:
        """Call it before the bytes, and after them with what it gave the first time."""
        moved = next((stored for stored in self._storages if not stored.in_place()), None)
        state = self._seqlock.state()
        if self.live and not undisturbed(before or state, state):
            raise RacedError(f"Rank {self._rank} was inside update() during the read.")
        # A frozen piece that is withdrawn on the way stays valid: this request holds its memory.
        if state.free_count != self._free_count and (self.live or before is None):
            self._table.find_all(self._ids, old=self._old)
            self._free_count = state.free_count
        if moved is not None:
            raise storage_moved(moved.name, self._rank)
        fault_point("request.checked", before)
        return state

    def device_of(self, region: int) -> torch.device:
        return self.parts[region][0].storage.device

    def with_views(
        self, regions: Sequence[int], copy: Callable[[Sequence[torch.Tensor]], None]
    ) -> None:
        """Call `copy` with some of the regions as tensors of integers, while that is safe."""
        parts = [self.parts[region] for region in regions]
        self._guard((stored for stored, _ in parts), lambda: copy([view_of(*p) for p in parts]))

    def packed(
        self, steps: Iterable[PackBatch | Other], races: list[str] | None = None
    ) -> Iterator[torch.Tensor | Other]:
        """The steps, with their bytes in place of the batches.

        A batch that meets an update raises. If `races` is given, the batch is zeros instead, and
        the error's text is added there.
        """

        def guard(pieces: Iterable[StoredPiece], copy: Callable[[], object]) -> bool:
            try:
                if not races:
                    self._guard(pieces, copy)
            except RacedError as error:
                if races is None:
                    raise
                races.append(str(error))
            return not races

        try:
            yield from packed_ahead(steps, guard, Pipeline(limits.LEASE_SECONDS))
        except DeviceError as error:
            raise PeerUnavailableError(str(error)) from None

    def deltas(self) -> Iterator[bytes]:
        """Those of the regions, in their order. Small ones come together."""
        self._table.comparer.link()
        pending, covered = [], 0
        for stored, source in self.parts:
            if stored.changes is None or self.base is None or self.dtype:
                pending.append(NO_DELTA)
            else:
                pending.append(stored.changes.delta(source, self.base))
            if (covered := covered + source.nbytes) >= _REPLY_BYTES:
                yield b"".join(pending)
                pending, covered = [], 0
        if pending:
            yield b"".join(pending)

    def replies(self, before: State) -> Iterator[tuple[bytes, int] | State]:
        """gRPC replies, each with its count of bytes, then the state that vouches for them."""
        batches = pack_batches(self.parts, _REPLY_BYTES, self.dtype)
        try:
            # The kernel writes straight into a reply.
            steps = (_by_kernel(b) if b.by_kernel and not self.dtype else b for b in batches)
            if self.base is not None:
                steps = (_reply_of(libc.address_of(data), len(data)) for data in self.deltas())
            for step in self.packed(steps):
                if self.live and not undisturbed(before, self._seqlock.state()):
                    self.check(before)
                yield step if isinstance(step, tuple) else _reply_of(step.data_ptr(), step.nbytes)
        except OSError:
            # The copy met unmapped memory, and the check raises the error that says why.
            self.check(before)
            raise
        yield self.check(before)

    def _guard(self, pieces: Iterable[StoredPiece], copy: Callable[[], object]) -> None:
        def checked() -> None:
            for moved in (stored for stored in pieces if not stored.in_place()):
                self.check()
                raise storage_moved(moved.name, self._rank)
            copy()
            finish_queued()

        if self.live:
            self._versions.exclusively(checked)
        else:
            checked()


def _reply_of(source: int, nbytes: int) -> tuple[bytes, int]:
    reply, address = data_reply(nbytes)
    libc.copy_memory(address, source, nbytes)
    return reply, nbytes


def _by_kernel(batch: PackBatch) -> tuple[bytes, int]:
    reply, address = data_reply(batch.nbytes)
    batch.read_into(address)
    return reply, batch.nbytes


def data_reply(nbytes: int) -> tuple[bytes, int]:
    """A serialised gRPC ReadReply, and the address at which its data is still to be written.

    Building the message in place saves the two copies that protobuf would make.
    """
    head, rest = bytearray(b"\x0a"), nbytes
    while rest > 0x7F:
        head.append(rest & 0x7F | 0x80)
        rest >>= 7
    head.append(rest)
    reply = libc.blank_bytes(len(head) + nbytes)
    address = libc.address_of(reply)
    libc.copy_memory(address, libc.address_of(head), len(head))
    return reply, address + len(head)

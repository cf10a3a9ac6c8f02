"""A read request, which is checked once on arrival, and the checks around its bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain, groupby, islice
from operator import attrgetter

import torch

from spaces_core import limits
from spaces_core.device.copy_threads import Pipeline, finish_queued
from spaces_core.dtypes import ITEMSIZE, narrows
from spaces_core.errors import (
    DeviceError,
    DtypeError,
    LayoutError,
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
from spaces_server.store.checksums import checksums
from spaces_server.store.packing import (
    Alike,
    Other,
    PackBatch,
    PieceBytes,
    pack_batches,
    packed_ahead,
    parts_of,
    view_of,
)
from spaces_server.store.pieces import StoredPiece
from spaces_server.store.pins import Pin
from spaces_server.store.versions import Versions

_REPLY_BYTES = 1 << 20
_KIND_OF = attrgetter("geometry", "is_cpu")
_STORAGE_OF = attrgetter("storage_address", "storage_bytes", "storage")


def _locate(stored: StoredPiece, region: Region, terms: ReadTerms, rank: int) -> Strided:
    """The bytes of a region, once it is known to be in its piece and to allow the cast."""
    geometry = stored.geometry
    inside = len(region.start) == len(region.step) == len(region.length) == len(geometry.strides)
    for start, step, length, size in zip(*region, geometry.box.length):
        inside &= start >= 0 and step > 0 and length > 0 and start + (length - 1) * step < size
    if not inside:
        raise LayoutError(
            f"A region is empty or outside its piece, {geometry.box} of {stored.name!r} on "
            f"rank {rank}. Count from the piece's own corner."
        )
    dtype = terms.dtype
    may_send = not geometry.neg and narrows(geometry.dtype, dtype)
    if dtype and not (dtype in ITEMSIZE if terms.checksums else may_send):
        raise DtypeError(f"Rank {rank} cannot send {geometry.dtype} as {dtype[:20]!r}.")
    return geometry.locate(region)


def _grouped(
    regions: Sequence[PieceRegion], pieces: list[StoredPiece], terms: ReadTerms, rank: int
) -> Iterator[Alike]:
    """Check the regions, whose pieces come first in `pieces`. Each kind is checked once."""
    located: dict[tuple[Geometry, Region], Strided] = {}
    rest = iter(pieces)
    for piece_ids, region in regions:
        for (geometry, _), run in groupby(islice(rest, len(piece_ids)), _KIND_OF):
            alike, key = list(run), (geometry, region)
            if key not in located:
                located[key] = _locate(alike[0], region, terms, rank)
            yield Alike(alike, located[key])


def _snapshot_pieces(pieces: list[StoredPiece]) -> list[StoredPiece]:
    """The library's own messages are frozen too, but are never kept once they are replaced."""
    internal = limits.INTERNAL_PREFIX
    return [p for p in pieces if p.frozen_version is not None and not p.name.startswith(internal)]


class CheckedRequest:
    """Regions that lie inside registered pieces. It keeps those pieces' storages alive."""

    def __init__(
        self,
        versions: Versions,
        regions: Sequence[PieceRegion],
        terms: ReadTerms,
        others: Sequence[int] = (),
    ) -> None:
        """`others` are the ids of further pieces, which the reader copies in some other way."""
        self._versions, self._table = versions, versions.table
        self._rank, self._seqlock = self._table.rank, self._table.seqlock
        count = sum(len(piece_ids) for piece_ids, _ in regions)
        limits.check_amount(count, limits.MAX_REGIONS, "The request", "regions")
        limits.check_amount(len(others), limits.MAX_TENSORS, "The request", "pieces")
        # The last free count at which all the pieces were known to be registered.
        self._free_count = self._seqlock.free_count
        self._ids = [*chain.from_iterable(piece_ids for piece_ids, _ in regions), *others]
        self._old, self.dtype, self.base, self._wants_checksums = terms
        self.pieces = found = self._table.find_all(self._ids, old=self._old)
        self.groups = list(_grouped(regions, found, terms, self._rank))
        if terms.checksums:
            covered = sum(len(pieces) * source.nbytes for pieces, source in self.groups)
            limits.check_amount(covered, limits.MAX_CHECKSUM_BYTES, "The request", "bytes to check")
        self._one_per_storage = list(dict(zip(map(_STORAGE_OF, found), found)).values())
        frozen = _snapshot_pieces(found)
        self.live = len(frozen) < len(found) and any(p.frozen_version is None for p in found)
        self.is_snapshot = len(frozen) == len(found)
        self._frozen_version = (frozen[0].frozen_version or 0) if frozen else 0
        self._layout_ids = frozenset([piece.layout_id for piece in frozen])

    @cached_property
    def parts(self) -> list[PieceBytes]:
        return parts_of(self.groups)

    def pinned(self, on_drop: Callable[[], object]) -> AbstractContextManager[Callable[[], None]]:
        """Pin the request's snapshot, if any, for a block. Gives a function that renews the pin.

        `on_drop` is called if the rank drops the snapshot. It must end the request without waiting.
        """
        if not self._layout_ids:
            return nullcontext(lambda: None)
        version, ttl = self._frozen_version, limits.PIN_TTL
        return self._table.pinned(Pin(version, ttl, layout_ids=self._layout_ids, on_end=on_drop))

    def check(self, before: State | None = None) -> State:
        """Give the rank's state, or raise if the request's bytes cannot be trusted.

        Call this before the first byte. Call it again after the last byte, with the state that it
        gave the first time.
        """
        moved = next((stored for stored in self._one_per_storage if not stored.in_place()), None)
        state = self._seqlock.state()
        if self.live and not undisturbed(before or state, state):
            raise RacedError(f"Rank {self._rank} was inside update() during the read.")
        # A frozen piece that is withdrawn on the way stays valid, as this request keeps its memory.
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
        """Call `copy` with some regions as tensors of integers, while no update can free them."""
        parts = [self.parts[region] for region in regions]
        self._guard((stored for stored, _ in parts), lambda: copy([view_of(*p) for p in parts]))

    def packed(
        self, steps: Iterable[PackBatch | Other], races: list[str] | None = None
    ) -> Iterator[torch.Tensor | Other]:
        """Yield the steps, with each batch replaced by its bytes.

        A batch that meets an update raises. If `races` is given, that batch and the later ones are
        zeros instead, and the error's text is added to `races`.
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
            yield from packed_ahead(steps, guard, Pipeline(limits.PIN_TTL))
        except DeviceError as error:
            raise PeerUnavailableError(str(error)) from None

    def deltas(self) -> Iterator[bytes]:
        """Yield the regions' deltas in order. The deltas of small regions are joined."""
        self._table.comparer.link()
        pending, covered = [], 0
        for stored, source in self.parts:
            if stored.changes is None or self.base is None or self.dtype:
                pending.append(NO_DELTA)
            else:
                pending.append(stored.changes.delta(source, self.base))
            covered += source.nbytes
            if covered >= _REPLY_BYTES:
                yield b"".join(pending)
                pending, covered = [], 0
        if pending:
            yield b"".join(pending)

    def replies(self, before: State) -> Iterator[tuple[bytes, int]]:
        """Yield serialised gRPC replies, each with the number of data bytes in it."""
        batches = pack_batches(self.parts, _REPLY_BYTES, self.dtype)
        try:
            # The kernel writes straight into a reply.
            steps = (_by_kernel(b) if b.by_kernel and not self.dtype else b for b in batches)
            if self._wants_checksums or self.base is not None:
                crcs = checksums(self.groups, self.dtype, self.packed)
                answers = crcs if self._wants_checksums else self.deltas()
                steps = (_reply_of(libc.address_of(data), len(data)) for data in answers)
            for step in self.packed(steps):
                if self.live and not undisturbed(before, self._seqlock.state()):
                    self.check(before)
                yield step if isinstance(step, tuple) else _reply_of(step.data_ptr(), step.nbytes)
        except OSError:
            # The copy met unmapped memory, and the check raises the error that says why.
            self.check(before)
            raise

    def _guard(self, pieces: Iterable[StoredPiece], copy: Callable[[], object]) -> None:
        """Run a copy that would crash the process if the pieces' memory were freed meanwhile."""

        def checked() -> None:
            for stored in pieces:
                if not stored.in_place():
                    self.check()
                    raise storage_moved(stored.name, self._rank)
            copy()
            finish_queued()

        if self.live:
            self._versions.exclusively(checked)
        else:
            checked()


def _reply_of(source: int, nbytes: int) -> tuple[bytes, int]:
    reply, address = _blank_reply(nbytes)
    libc.copy_memory(address, source, nbytes)
    return reply, nbytes


def _by_kernel(batch: PackBatch) -> tuple[bytes, int]:
    reply, address = _blank_reply(batch.nbytes)
    batch.read_into(address)
    return reply, batch.nbytes


def _blank_reply(nbytes: int) -> tuple[bytes, int]:
    """Give a serialised ReadReply, and the address at which its data is still to be written.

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

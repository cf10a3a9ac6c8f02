"""A read request, checked once at the door, and the checks that bracket its bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from spaces_protos import limits, wire
from spaces_protos.errors import LayoutError, LimitError, RacedError, storage_moved
from spaces_protos.manifest import Region
from spaces_protos.staging import stageable_blocks
from spaces_protos.strided import Strided
from spaces_protos.words import State, undisturbed
from spaces_server.held import Held
from spaces_server.packing import pack
from spaces_server.table import Table
from spaces_server.versions import Versions
from spaces_server.words import Words

_REPLY_BYTES = 1 << 20


def _locate(held: Held, region: Region, rank: int) -> Strided:
    piece = held.piece
    inside = len(region.start) == len(region.step) == len(region.length) == len(piece.strides)
    for start, step, length, size in zip(
        region.start, region.step, region.length, piece.box.length
    ):
        inside &= start >= 0 and step > 0 and length > 0 and start + (length - 1) * step < size
    if not inside:
        raise LayoutError(
            f"A region is empty or outside its piece, {piece.box} of {piece.info.name!r} on rank "
            f"{rank}. Count from the piece's own corner."
        )
    return piece.locate(region)


class Selection:
    """Regions that lie inside registered pieces. It keeps those pieces' storages alive."""

    def __init__(
        self, regions: Sequence[Region], rank: int, table: Table, versions: Versions, words: Words
    ) -> None:
        if len(regions) > limits.MAX_REGIONS:
            raise LimitError(
                f"A request to rank {rank} names {len(regions)} regions, and the limit is "
                f"{limits.MAX_REGIONS}. Split it."
            )
        self._rank, self._table, self._versions, self._words = rank, table, versions, words
        self._epoch = words.state().epoch
        found = table.find_all(region.piece for region in regions)
        self.parts = [(held, _locate(held, region, rank)) for held, region in zip(found, regions)]
        self.nbytes = sum(source.nbytes for _, source in self.parts)
        self._ids = {held.piece.id for held in found}
        self._storages = list({held.piece.guard: held for held in found}.values())
        self._live = any(held.piece.frozen_version is None for held in found)

    def check(self, before: State | None = None) -> State:
        """Call it before the bytes, and after them with what it gave the first time."""
        moved = next((held for held in self._storages if not held.in_place()), None)
        state = self._words.state()
        if self._live and not undisturbed(before or state, state):
            raise RacedError(f"Rank {self._rank} was inside update() during the read.")
        # A frozen piece that is withdrawn on the way stays valid: this selection holds its memory.
        if state.epoch != self._epoch and (self._live or before is None):
            self._table.find_all(self._ids)
            self._epoch = state.epoch
        if moved is not None:
            raise storage_moved(moved.piece.info.name, self._rank)
        return state

    def pack(self, held: Held, block: Strided, address: int) -> None:
        """Copy one of a part's `stageable_blocks` to an address."""
        live = held.piece.frozen_version is None
        pack(held, block, address, self._versions.copying if live else nullcontext)

    @contextmanager
    def explaining_faults(self, before: State) -> Iterator[None]:
        """Turn a copy that met unmapped memory into the error that says why."""
        try:
            yield
        except OSError:
            self.check(before)
            raise

    def replies(self) -> Iterator[bytes | State]:
        """The bytes as serialised gRPC replies, then the state that vouches for them."""
        before = self.check()
        with self.explaining_faults(before):
            for blocks, nbytes in self._grouped_blocks():
                reply, address = wire.data_reply(nbytes)
                for held, block in blocks:
                    self.pack(held, block, address)
                    address += block.nbytes
                yield reply
        yield self.check(before)

    def _grouped_blocks(self) -> Iterator[tuple[list[tuple[Held, Strided]], int]]:
        group: list[tuple[Held, Strided]] = []
        nbytes = 0
        for held, source in self.parts:
            for block in map(source.block, stageable_blocks(source, _REPLY_BYTES)):
                if nbytes + block.nbytes > _REPLY_BYTES:
                    yield group, nbytes
                    group, nbytes = [], 0
                group.append((held, block))
                nbytes += block.nbytes
        if group:
            yield group, nbytes

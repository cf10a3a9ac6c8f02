"""The records in which a rank says what it holds. spaces.proto describes their fields.

A rank's manifest gives each piece two ids. The *layout id* stands for a name and a geometry, which
never change. The *piece id* stands for the memory that is behind them now. New memory of the same
geometry, such as the next snapshot, keeps the layout id and changes only the piece's record of
numbers. Plans refer to layout ids, and so they outlast snapshots.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import Strided
from spaces_core.numbering import Numbering
from spaces_core.seqlock import State

# Records travel as one array, with a column for each piece and these rows.
FIELDS = 8
LAYOUT_ID, PIECE_ID, FROZEN_VERSION, ADDRESS = range(4)
GUARD, STORAGE_ADDRESS, STORAGE_BYTES, EXPORT = range(4, FIELDS)
# How a piece's memory can be mapped.
HOST_EXPORT, CUDA_EXPORT = "host", "cuda"


class TensorInfo(NamedTuple):
    """The name, shape and dtype of a global tensor."""

    name: str
    shape: Shape
    dtype: str

    def __str__(self) -> str:
        return f"{self.name!r} {self.dtype} {list(self.shape)}"


class Region(NamedTuple):
    """Evenly spaced elements of a piece, counted from the piece's own corner."""

    start: Shape
    step: Shape
    length: Shape


# What a reader asks a holder for: the ids of some pieces, and the region that it wants of each.
PieceRegion = tuple[Sequence[int], Region]


class ReadTerms(NamedTuple):
    """What a read request says besides its regions. See ReadRequest in spaces.proto."""

    old: bool = False
    dtype: str = ""
    base: int | None = None
    checksums: bool = False


class Geometry(NamedTuple):
    """All that a plan depends on in a piece. Most pieces of a model share theirs with others."""

    # The shape of the global tensor.
    shape: Shape
    dtype: str
    box: Box
    strides: Shape = ()
    conj: bool = False
    neg: bool = False
    frozen: bool = False
    # Whether the kernel can copy its memory, as the direct route needs.
    direct: bool = False
    # The kind of shared region that its memory lies in, as the mapped route needs, or else empty.
    export: str = ""

    def memory_order(self) -> list[int]:
        """The dimensions, outermost first, in the order in which a region's bytes travel."""
        strides = self.strides
        return sorted(range(len(strides)), key=lambda dim: (strides[dim] != 0, -strides[dim]))

    def locate(self, region: Region) -> Strided:
        """The bytes of a region, counted from the piece's first element, in memory order."""
        size, order = ITEMSIZE[self.dtype], self.memory_order()
        offset = size * sum(start * stride for start, stride in zip(region.start, self.strides))
        # A step that is never taken may be of any size.
        steps = [step if length > 1 else 1 for step, length in zip(region.step, region.length)]
        strides = tuple(size * self.strides[dim] * steps[dim] for dim in order)
        return Strided(offset, tuple(region.length[dim] for dim in order), strides, size)


class RouteInfo(NamedTuple):
    """How to use a rank's fast routes. See spaces.proto."""

    stream_port: int = 0
    pid: int = 0
    pid_namespace: str = ""
    words: int = 0
    size_word: int = 0
    export_socket: str = ""
    export_key: bytes = b""
    nixl: bool = False
    makes_deltas: bool = False


class OldSnapshot(NamedTuple):
    """Frozen pieces that were replaced, and can still be read. See spaces.proto."""

    version: int
    first_id: int
    last_id: int
    pinned: bool


class PinTerms(NamedTuple):
    """A request to place, move, renew or release a pin. See PinRequest in spaces.proto."""

    pin_id: int
    version: int
    ttl: float
    renew: bool = False
    reader: str = ""
    live: bool = True
    layout_ids: Sequence[int] = ()
    snapshot: str = ""
    old: bool = False


# Why a rank has ended a pin.
MAX_HOLD, DROPPED = "max_hold", "dropped"


class Manifest(NamedTuple):
    """A rank's pieces, or the changes to them since some manifest version."""

    state: State
    complete: bool
    # In rising order of layout ids. A reader on another host gets no rows from GUARD on.
    records: Ints
    # The names and geometries of the last len(names) records. The reader knows those of the others.
    names: Sequence[str]
    geometries: Sequence[Geometry]
    # For each name, its index in `geometries`.
    geometry_of: Sequence[int]
    # The layout ids that are gone.
    removed: Sequence[int]
    access: RouteInfo
    numbering: Numbering = Numbering()
    old_snapshots: tuple[OldSnapshot, ...] = ()


class Member(NamedTuple):
    """One rank of a space."""

    rank: int
    address: str
    incarnation: int
    host: str
    encrypted: bool = False


class Relay(NamedTuple):
    """A reader that serves other readers, and one of its buffers. See spaces.proto."""

    address: str
    incarnation: int
    host: str
    buffer_id: int = 0
    encrypted: bool = False


class Roster(NamedTuple):
    """A space's ranks, as told by the rank whose number is `rank`."""

    name: str
    id: str
    members: tuple[Member, ...]
    rank: int
    # Whether that rank demands a certificate from its readers.
    mutual_tls: bool = False

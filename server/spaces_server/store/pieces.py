"""A piece as its holder stores it: the record that readers get, and the storage behind it."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch

from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.arrays import signed
from spaces_core.geometry.boxes import Box
from spaces_core.manifest import FIELDS, Geometry, TensorInfo
from spaces_core.shared_regions import export_of
from spaces_server.store.deltas import Changes, Frozen, Mask, next_masks
from spaces_server.store.storage_probe import guard_word

_pack_record = struct.Struct(f"={FIELDS}q").pack
_shared_geometry = lru_cache(1024)(Geometry)


Place = tuple[str, Box]


class Shard(NamedTuple):
    """A request to publish `tensor`, whose shape is `box.length`, as that box of a tensor."""

    info: TensorInfo
    box: Box
    tensor: torch.Tensor


class StoredPiece:
    """Keeps a piece's storage alive. It does not change once it is in a table."""

    __slots__ = (
        *("_guard", "address", "changes", "export", "frozen_version", "geometry", "id", "is_cpu"),
        *("layout_id", "layout_since", "name", "record", "since"),
        *("storage", "storage_address", "storage_bytes"),
    )

    def __init__(self, shard: Shard, frozen_version: int | None, exporting: bool) -> None:
        (self.name, shape, dtype), box, tensor = shard
        self.frozen_version, self.is_cpu = frozen_version, tensor.is_cpu
        self.storage = storage = tensor.untyped_storage()
        self.export = export = export_of(storage, self.is_cpu) if exporting else None
        self.storage_address, self.storage_bytes = storage.data_ptr(), storage.nbytes()
        # The address of the first element.
        self.address = tensor.data_ptr()
        self._guard = guard_word(storage) if self.address else 0
        flags = tensor.is_conj(), tensor.is_neg(), frozen_version is not None
        routes = self.is_cpu and self._guard != 0, export.kind if export else ""
        self.geometry = _shared_geometry(shape, dtype, box, tensor.stride(), *flags, *routes)
        # Only the pieces of a snapshot that was taken with `delta` have these.
        self.changes: Changes | None = None

    def enter(self, piece_id: int, manifest_version: int, old: StoredPiece | None) -> None:
        """Give the piece its ids. It takes over the layout id of an `old` one of its geometry."""
        self.id = self.layout_id = piece_id
        # The manifest versions in which the piece and its layout id first appear.
        self.since = self.layout_since = manifest_version
        if old is not None and old.geometry == self.geometry:
            self.layout_id, self.layout_since = old.layout_id, old.layout_since
        self.record = _pack_record(
            self.layout_id,
            piece_id,
            self.frozen_version or 0,
            signed(self.address) if self.is_cpu or self._has_flat_address() else 0,
            self._guard,
            signed(self.storage_address),
            self.storage_bytes,
            self.export.id if self.export else 0,
        )

    def _has_flat_address(self) -> bool:
        """Whether `address` means anything, as not every device has addresses that add up."""
        return self.storage.device.type in ("cuda", "xpu") or self.address == self.storage_address

    def memory(self) -> Frozen:
        """The elements of a piece of a snapshot on the host."""
        geometry = self.geometry
        return Frozen(self.storage, self.address, geometry.box.volume, ITEMSIZE[geometry.dtype])

    def in_place(self) -> bool:
        """Whether the memory is still where it was registered."""
        storage = self.storage
        return storage.data_ptr() == self.storage_address and storage.nbytes() == self.storage_bytes

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.name, *self.geometry[:2])

    @property
    def offset(self) -> int:
        """Bytes from the start of the storage to the first element."""
        return self.address - self.storage_address

    def same_memory(self, other: StoredPiece) -> bool:
        """Whether readers could not tell the two apart."""
        return (
            self.storage is other.storage
            and self.export is other.export
            and (self.address, self.storage_address) == (other.address, other.storage_address)
            and (self.storage_bytes, self.geometry) == (other.storage_bytes, other.geometry)
            and self.frozen_version == other.frozen_version
        )


def follow_changes(
    gone: Mapping[Place, StoredPiece], added: Mapping[Place, StoredPiece], version: int
) -> list[Mask]:
    """Have a snapshot's pieces carry on the changes of the old ones. Gives the masks to make."""
    # Tied weights share their changes.
    shared: dict[tuple[int, int, int], Changes] = {}
    made: list[Mask] = []
    for place, new in added.items():
        old, memory = gone.get(place), new.memory()
        if old is None or old.frozen_version is None or not old.is_cpu or old.info != new.info:
            new.changes = Changes(memory, version, ())
        elif (key := (old.address, new.address, memory.numel)) in shared:
            new.changes = shared[key]
        else:
            masks = () if old.changes is None else old.changes.masks
            # The version stays if the piece has only moved to another buffer.
            if old.frozen_version != version and memory.numel:
                masks = next_masks(masks, old.frozen_version, old.memory(), memory, made)
            new.changes = shared[key] = Changes(memory, version, masks)
    return made

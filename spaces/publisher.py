"""Remembers what was registered, so that pieces follow tensors whose memory is replaced."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from spaces.adapters.leaves import Leaf, localize, mark
from spaces.adapters.local import Local
from spaces_protos.boxes import Box
from spaces_protos.dtypes import dtype_name
from spaces_protos.errors import SpacesError
from spaces_protos.limits import check_name
from spaces_protos.manifest import TensorInfo
from spaces_server.held import Shard
from spaces_server.table import Table

_log = logging.getLogger("spaces")

# Gives the current leaves of a tensor, a module or an optimizer, by name.
Source = Callable[[], Mapping[str, Leaf]]


@dataclass(eq=False)
class _Entry:
    source: Source
    identity: Hashable | None
    marks: object = None
    boxes: dict[str, set[Box]] = field(default_factory=dict)
    # Names that were unregistered, or registered again from elsewhere.
    muted: set[str] = field(default_factory=set)

    def keys(self) -> list[tuple[str, Box]]:
        return [(name, box) for name, boxes in self.boxes.items() for box in boxes]


def shards_of(name: str, local: Local) -> list[Shard]:
    """A rank with no elements publishes an empty piece, which still tells the shape and dtype."""
    check_name(name)
    info = TensorInfo(name, local.shape, dtype_name(local.dtype))
    if local.boxes or not local.shape:
        return [Shard(info, box, tensor) for box, tensor in local.boxes]
    nothing = Box.whole((0,) * len(local.shape))
    return [Shard(info, nothing, torch.empty(nothing.length, dtype=local.dtype, device="cpu"))]


def _marks(leaves: Mapping[str, Leaf]) -> object:
    return list(leaves), list(map(mark, leaves.values()))


class Publisher:
    """The lock guards all fields, and orders the changes to the table."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._lock = threading.RLock()
        self._entries: dict[Hashable, _Entry] = {}
        self._owners: dict[str, set[_Entry]] = {}
        self._devices: set[torch.device] = set()

    def follow(self, source: Source, identity: Hashable | None = None) -> list[str]:
        """Publish a source's leaves. One with an `identity` replaces its own earlier entry."""
        entry = _Entry(source, identity)
        with self._lock:
            earlier = self._entries.get(identity)
            leaves = source()
            self._publish(entry, leaves, earlier)
            self._entries[identity or entry] = entry
            return list(leaves)

    def freeze(self, shards: list[Shard], version: int) -> None:
        """Publish memory that will never change, in place of all this rank has of those names."""
        with self._lock:
            names = {shard.info.name for shard in shards}
            old = [(name, piece.box) for name in names for piece in self._table.pieces(name)]
            self._table.publish(shards, old, version)
            self._disown(names)

    def withdraw(self, names: Iterable[str]) -> None:
        with self._lock:
            names = list(names)
            self._table.withdraw(names)
            self._disown(names)

    def refresh(self) -> None:
        """Publish the new memory of every source whose tensors were replaced or moved."""
        with self._lock:
            for entry in list(self._entries.values()):
                try:
                    leaves = entry.source()
                    if _marks(leaves) != entry.marks:
                        self._publish(entry, leaves, entry)
                except SpacesError as error:
                    # Training goes on, and readers get an error rather than old values.
                    if entry.boxes:
                        _log.warning("Withdrawn until it can be published again: %s", error)
                        self._table.publish([], entry.keys())
                        entry.boxes, entry.marks = {}, None

    def finish_writes(self) -> None:
        """Wait for the kernels that may still be writing published device memory."""
        for device in list(self._devices):
            torch.accelerator.synchronize(device)

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
            self._owners.clear()

    def _publish(self, entry: _Entry, leaves: Mapping[str, Leaf], earlier: _Entry | None) -> None:
        shards = [
            shard
            for name, leaf in leaves.items()
            if name not in entry.muted
            for shard in shards_of(name, localize(leaf, repr(name)))
        ]
        self._table.publish(shards, earlier.keys() if earlier else ())
        if earlier is not None:
            for name in earlier.boxes:
                self._release(name, earlier)
        entry.marks, entry.boxes = _marks(leaves), {}
        for info, box, tensor in shards:
            entry.boxes.setdefault(info.name, set()).add(box)
            if not tensor.is_cpu:
                self._devices.add(tensor.device)
        for name, boxes in entry.boxes.items():
            for other in list(self._owners.get(name, ())):
                if other is not entry and not boxes.isdisjoint(other.boxes.get(name, ())):
                    self._mute(name, other)
            self._owners.setdefault(name, set()).add(entry)

    def _disown(self, names: Iterable[str]) -> None:
        for name in names:
            for entry in list(self._owners.get(name, ())):
                self._mute(name, entry)

    def _mute(self, name: str, entry: _Entry) -> None:
        self._release(name, entry)
        entry.muted.add(name)
        entry.boxes.pop(name, None)
        if not entry.boxes and self._entries.get(entry.identity or entry) is entry:
            del self._entries[entry.identity or entry]

    def _release(self, name: str, entry: _Entry) -> None:
        self._owners.get(name, set()).discard(entry)
        if not self._owners.get(name, True):
            del self._owners[name]

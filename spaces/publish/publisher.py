"""Remembers what was registered, so that pieces follow tensors whose memory is replaced."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers, storage_key
from spaces.adapters.leaves import Leaf, localize, tensor_of
from spaces.adapters.shards import LocalShards
from spaces.adapters.values import Packed
from spaces_core.device import devices
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import SpacesError
from spaces_core.geometry.boxes import Box
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.threads.interrupts import retry_on_interrupt, with_cleanup
from spaces_server.store.pieces import Place, Shard
from spaces_server.store.table import Table

_log = logging.getLogger("spaces")

# Gives the current leaves and values of a tensor, a state dict, a module or an optimizer, by name.
ItemsFn = Callable[[], Mapping[str, Leaf | Packed]]


class _Registration:
    """What one call has published."""

    def __init__(self) -> None:
        # The boxes of each name. A suspended registration keeps its names, with no boxes.
        self.boxes: dict[str, list[Box]] = {}


class _OneLeaf(_Registration):
    def __init__(self, name: str, leaf: Leaf) -> None:
        super().__init__()
        self.name, self.leaf = name, leaf
        # Its `storage_key`, as published.
        self.seen: Hashable = None


class _Source(_Registration):
    def __init__(self, items: ItemsFn, followed: object, prefix: str) -> None:
        super().__init__()
        # The id of the state dict, the module or the optimizer.
        self.followed = id(followed)
        self.items, self.identity = items, identity_of(followed, prefix)
        # Names that were unregistered, or registered again from elsewhere.
        self.muted: set[str] = set()
        # The names and the fingerprint of the leaves, as published.
        self.seen: tuple[list[str], Fingerprint] | None = None
        # The memory behind each plain value.
        self.values: dict[str, bytearray] = {}


def identity_of(followed: object, prefix: str) -> Hashable:
    return id(followed), prefix


def shards_of(name: str, local: LocalShards) -> list[Shard]:
    """A rank with no elements publishes an empty piece, which still tells the shape and dtype."""
    check_name(name)
    info = TensorInfo(name, local.shape, dtype_name(local.dtype))
    if local.boxes or not local.shape:
        return [Shard(info, box, tensor) for box, tensor in local.boxes]
    nothing = Box.whole((0,) * len(local.shape))
    return [Shard(info, nothing, torch.empty(nothing.length, dtype=local.dtype, device="cpu"))]


def _separate(items: Mapping[str, Any]) -> tuple[Mapping[str, Leaf], dict[str, Packed]]:
    if Packed not in set(map(type, items.values())):
        return items, {}
    values = {name: item for name, item in items.items() if type(item) is Packed}
    return {name: item for name, item in items.items() if name not in values}, values


class Publisher:
    """The lock guards all fields, and orders the changes to the table.

    `updating` tells whether the calling thread is inside an update.
    """

    def __init__(self, table: Table, updating: Callable[[], bool]) -> None:
        self._table, self.updating = table, updating
        self._lock = threading.RLock()
        self._sources: dict[Hashable, _Source] = {}
        self._leaves: dict[_OneLeaf, torch.Tensor] = {}
        # Of all those tensors together, so that an update need not look at each in Python.
        self._leaves_seen: Fingerprint | None = None
        self._owners: dict[Place, _Registration] = {}
        self._suspended: set[_Registration] = set()
        # Where memory has been published, and whether any was pinned, which every GPU may write.
        self._devices: set[torch.device] = set()
        self._pinned = False
        # Rises whenever live memory is published or withdrawn.
        self.revision = 0
        # Whether `refresh_with_buffers` is under way.
        self._with_buffers = False

    def follow(self, items: ItemsFn, followed: object, prefix: str) -> list[str]:
        """Publish an object's items, in place of what it has published under that prefix."""
        source = _Source(items, followed, prefix)
        with self._lock:
            found = items()
            self._publish(source, found, self._sources.get(source.identity, source))
            return list(found)

    def follow_leaf(self, name: str, leaf: Leaf) -> None:
        with self._lock:
            self._publish_leaf(_OneLeaf(name, leaf))

    def freeze(self, shards: list[Shard], version: int, keep: int = 0, delta: bool = False) -> None:
        """Publish memory that will never change, in place of all this rank has of those names."""
        with self._lock:
            names = {shard.info.name for shard in shards}
            old = self._table.places(names)

            def change() -> None:
                self._table.publish(shards, old, version, keep, delta)
                self._disown(names, old)

            retry_on_interrupt(change)

    def knows(self, name: str) -> bool:
        with self._lock:
            return bool(self._table.pieces(name)) or any(name in r.boxes for r in self._suspended)

    def withdraw(self, names: Collection[str]) -> None:
        with self._lock:
            old = self._table.places(names)

            def change() -> None:
                self._table.withdraw(names)
                self._disown(names, old)

            retry_on_interrupt(change)

    def refresh(self, identity: Hashable | None = None) -> None:
        """Publish the new memory and values of everything, or of the source with that identity."""
        with self._lock:
            for key in list(self._sources) if identity is None else [identity]:
                if (source := self._sources.get(key)) is not None:
                    try:
                        self._publish(source, source.items(), source)
                    except SpacesError as error:
                        self._suspend(source, error)
            if identity is None and self._leaves:
                self._refresh_leaves()

    def refresh_with_buffers(self) -> None:
        """`refresh`, and publish the modules' buffers as they are now, though this is no update."""
        with self._lock:
            self._with_buffers = True
            with_cleanup(self.refresh, partial(setattr, self, "_with_buffers", False))
            if not self.updating():
                devices.wait(devices.record(self._devices))

    def may_write(self) -> bool:
        """Whether a source may now change the memory that it has published."""
        return self._with_buffers or self.updating()

    def live_ids(self) -> set[int]:
        """The ids of the live pieces' storages, and of the objects that are followed."""
        with self._lock:
            pieces = self._table.all_pieces()
            storages = (piece.storage for piece in pieces if piece.frozen_version is None)
            followed = (source.followed for source in self._sources.values())
            return {*map(id, storages), *map(id, self._leaves.values()), *followed}

    def writers(self) -> set[torch.device]:
        """The devices whose kernels may write published memory."""
        return self._devices | devices.gpus_in_use() if self._pinned else set(self._devices)

    def close(self) -> None:
        with self._lock:
            for kept in (self._sources, self._leaves, self._owners, self._suspended):
                kept.clear()

    def _refresh_leaves(self) -> None:
        pointers = TensorPointers(self._leaves.values())
        if self._leaves_seen is not None and self._leaves_seen.fits(pointers):
            return
        self._leaves_seen, seen = None, Fingerprint(pointers)
        for one in list(self._leaves):
            if one in self._leaves and storage_key(one.leaf) != one.seen:
                try:
                    self._publish_leaf(one)
                except SpacesError as error:
                    self._suspend(one, error)
        # One that is suspended may have waited for another to get out of its way.
        if self._suspended.isdisjoint(self._leaves):
            self._leaves_seen = seen

    def _publish_leaf(self, one: _OneLeaf) -> None:
        name, leaf = one.name, one.leaf
        shards, seen = shards_of(name, localize(leaf, repr(name))), storage_key(leaf)
        self._await_values(shards)
        stale, dropped = list(one.boxes), [(name, box) for box in one.boxes.get(name, ())]

        def change() -> None:
            self._replace(one, shards, one, stale, dropped)
            self._leaves_seen = None
            self._leaves[one], one.seen = tensor_of(leaf), seen

        retry_on_interrupt(change)

    def _publish(
        self, source: _Source, items: Mapping[str, Leaf | Packed], earlier: _Source
    ) -> None:
        """Publish what has changed, in place of what `earlier` has published."""
        if source.muted:
            items = {name: item for name, item in items.items() if name not in source.muted}
        leaves, values = _separate(items)
        names, pointers, seen = list(leaves), TensorPointers(leaves.values()), source.seen
        shards: list[Shard] = []
        stale = list(earlier.values)
        if seen is None or seen[0] != names or not seen[1].fits(pointers):
            seen, stale = (names, Fingerprint(pointers)), list(earlier.boxes)
            for name, leaf in leaves.items():
                shards += shards_of(name, localize(leaf, repr(name)))
            self._await_values(shards)
        memories: dict[str, bytearray] = {}
        dropped: list[Place] = []
        for name, packed in values.items():
            memory = source.values.get(name, b"")
            # Writing in place spares the readers a new manifest, but only an update may do it.
            if memory == packed or (len(memory) == len(packed) and self.updating()):
                memories[name] = source.values[name]
                memories[name][:] = packed
            else:
                memories[name] = bytearray(packed)
                shards.append(packed.shard(name, memories[name]))
                # A value replaces another of any length.
                others = (p for p in self._table.pieces(name) if p.info.dtype == VALUE)
                dropped += ((name, piece.geometry.box) for piece in others)
        kept = {name for name, memory in memories.items() if memory is source.values.get(name)}
        stale = [name for name in stale if name not in kept and name in earlier.boxes]
        dropped += ((name, box) for name in stale for box in earlier.boxes[name])

        def change() -> None:
            if shards or stale:
                self._replace(source, shards, earlier, stale, dropped)
            source.seen, source.values = seen, memories
            self._sources[source.identity] = source

        retry_on_interrupt(change)

    def _await_values(self, shards: list[Shard]) -> None:
        """Readers may copy new pieces at once, unless an update keeps them out until it is done."""
        tensors, gpus = [shard.tensor for shard in shards], devices.gpus_in_use()
        self._devices |= (found := devices.devices_of(tensors))
        if gpus and any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
            self._pinned, found = True, found | gpus
        if not self.updating():
            devices.wait(devices.record(found))

    def _suspend(self, entry: _OneLeaf | _Source, error: SpacesError) -> None:
        """Training goes on, and readers get an error rather than old values."""
        places = [(name, box) for name, boxes in entry.boxes.items() for box in boxes]

        def change() -> None:
            self._table.publish([], places)
            for place in places:
                self._owners.pop(place, None)
            # It keeps its names, so that a later registration or withdrawal mutes it.
            self._suspended.add(entry)
            entry.boxes, entry.seen = {name: [] for name in entry.boxes}, None
            if isinstance(entry, _Source):
                entry.values = {}

        if places:
            _log.warning("Withdrawn until it can be published again: %s", error)
            retry_on_interrupt(change)

    def _replace(
        self,
        entry: _Registration,
        shards: list[Shard],
        earlier: _Registration,
        stale: list[str],
        dropped: list[Place],
    ) -> None:
        """`dropped` has the places of `earlier`'s `stale` names, and may have those of others."""
        self.revision += 1
        self._table.publish(shards, dropped)
        for name in stale:
            self._release(name, earlier)
        self._suspended.discard(earlier)
        places = [(info.name, box) for info, box, _ in shards]
        self._disown([name for name, _ in places], dropped + places, but=entry)
        for place in places:
            entry.boxes.setdefault(place[0], []).append(place[1])
            self._owners[place] = entry

    def _disown(
        self, names: Collection[str], places: list[Place], but: _Registration | None = None
    ) -> None:
        """Stop following what was at these places, and what is suspended under these names."""
        for place in places:
            if (owner := self._owners.get(place, but)) is not but and owner is not None:
                self._mute(place[0], owner)
        for entry in list(self._suspended):
            for name in entry.boxes.keys() & names:
                self._mute(name, entry)

    def _mute(self, name: str, entry: _Registration) -> None:
        self.revision += 1
        last = entry.boxes.keys() <= {name}
        if isinstance(entry, _OneLeaf):
            self._leaves_seen = None
            self._leaves.pop(entry, None)
        elif isinstance(entry, _Source):
            entry.muted.add(name)
            if last and self._sources.get(entry.identity) is entry:
                del self._sources[entry.identity]
        if last:
            self._suspended.discard(entry)
        self._release(name, entry)

    def _release(self, name: str, entry: _Registration) -> None:
        for box in entry.boxes.get(name, ()):
            if self._owners.get((name, box)) is entry:
                del self._owners[name, box]
        entry.boxes.pop(name, None)

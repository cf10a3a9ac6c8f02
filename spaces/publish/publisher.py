"""Remembers what was registered, so that pieces follow tensors whose memory is replaced."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers
from spaces.adapters.leaves import Leaf, localize
from spaces.adapters.shards import LocalShards
from spaces.adapters.values import Packed
from spaces_core.boxes import Box
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import SpacesError
from spaces_core.interrupts import completely
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.system.tensors import await_kernels
from spaces_server.store.pieces import Shard
from spaces_server.store.table import Table

_log = logging.getLogger("spaces")

# Gives the current leaves and values of a tensor, a state dict, a module or an optimizer, by name.
ItemsFn = Callable[[], Mapping[str, Leaf | Packed]]


@dataclass(eq=False)
class _Registration:
    source: ItemsFn
    identity: Hashable | None
    # The names and the fingerprint of the leaves, as published.
    seen: tuple[list[str], Fingerprint] | None = None
    boxes: dict[str, set[Box]] = field(default_factory=dict)
    # The memory behind each plain value.
    values: dict[str, bytearray] = field(default_factory=dict)
    # Names that were unregistered, or registered again from elsewhere.
    muted: set[str] = field(default_factory=set)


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
        self._entries: dict[Hashable, _Registration] = {}
        self._owners: dict[str, set[_Registration]] = {}
        self._devices: set[torch.device] = set()

    def follow(self, source: ItemsFn, identity: Hashable | None = None) -> list[str]:
        """Publish a source's items. One with an `identity` replaces its own earlier entry."""
        entry = _Registration(source, identity)
        with self._lock:
            items = source()
            self._publish(entry, items, self._entries.get(identity) or entry, new=True)
            return list(items)

    def freeze(self, shards: list[Shard], version: int) -> None:
        """Publish memory that will never change, in place of all this rank has of those names."""
        with self._lock:
            names = {shard.info.name for shard in shards}
            old = [(name, piece.box) for name in names for piece in self._table.pieces(name)]

            def change() -> None:
                self._table.publish(shards, old, version)
                self._disown(names)

            completely(change)

    def knows(self, name: str) -> bool:
        return name in self._owners or bool(self._table.pieces(name))

    def withdraw(self, names: Iterable[str]) -> None:
        with self._lock:
            names = list(names)

            def change() -> None:
                self._table.withdraw(names)
                self._disown(names)

            completely(change)

    def refresh(self, identity: Hashable | None = None) -> None:
        """Publish the new memory and values of every source, or of the one with that identity."""
        with self._lock:
            for key in list(self._entries) if identity is None else [identity]:
                if (entry := self._entries.get(key)) is None:
                    continue
                try:
                    self._publish(entry, entry.source(), entry)
                except SpacesError as error:
                    # Training goes on, and readers get an error rather than old values.
                    if any(entry.boxes.values()):
                        _log.warning("Withdrawn until it can be published again: %s", error)
                        completely(partial(self._suspend, entry))

    def finish_writes(self) -> None:
        """Wait for the kernels that may still be writing published device memory."""
        await_kernels(list(self._devices))

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
            self._owners.clear()

    def _publish(
        self,
        entry: _Registration,
        items: Mapping[str, Leaf | Packed],
        earlier: _Registration,
        new: bool = False,
    ) -> None:
        """Publish what has changed, in place of what `earlier` has published."""
        if entry.muted:
            items = {name: item for name, item in items.items() if name not in entry.muted}
        leaves, values = _separate(items)
        names, pointers, seen = list(leaves), TensorPointers(leaves.values()), entry.seen
        shards: list[Shard] = []
        stale = list(earlier.values)
        if seen is None or seen[0] != names or not seen[1].fits(pointers):
            seen, stale = (names, Fingerprint(pointers)), list(earlier.boxes)
            for name, leaf in leaves.items():
                shards += shards_of(name, localize(leaf, repr(name)))
        memories: dict[str, bytearray] = {}
        for name, packed in values.items():
            memory = entry.values.get(name, b"")
            # Writing in place spares the readers a new manifest, but only an update may do it.
            if memory == packed or (len(memory) == len(packed) and self.updating()):
                memories[name] = entry.values[name]
                memories[name][:] = packed
            else:
                memories[name] = bytearray(packed)
                shards.append(packed.shard(name, memories[name]))
        kept = {name for name, memory in memories.items() if memory is entry.values.get(name)}
        stale = [name for name in stale if name not in kept and name in earlier.boxes]
        dropped = [(name, box) for name in stale for box in earlier.boxes[name]]

        def change() -> None:
            if shards or stale:
                self._replace(entry, shards, earlier, stale, list(dropped))
            entry.seen, entry.values = seen, memories
            if new:
                self._entries[entry.identity or entry] = entry

        completely(change)

    def _suspend(self, entry: _Registration) -> None:
        self._table.publish([], [(n, box) for n, boxes in entry.boxes.items() for box in boxes])
        # It keeps its names, so that a later registration or withdrawal mutes it.
        entry.boxes = {name: set() for name in entry.boxes}
        entry.seen, entry.values = None, {}

    def _replace(
        self,
        entry: _Registration,
        shards: list[Shard],
        earlier: _Registration,
        stale: list[str],
        dropped: list[tuple[str, Box]],
    ) -> None:
        # A value replaces another of any length.
        values = {shard.info.name for shard in shards if shard.info.dtype == VALUE}
        for name in values:
            dropped += ((name, p.box) for p in self._table.pieces(name) if p.info.dtype == VALUE)
        self._table.publish(shards, dropped)
        for name in stale:
            self._release(name, earlier)
        for info, box, tensor in shards:
            entry.boxes.setdefault(info.name, set()).add(box)
            for other in list(self._owners.get(info.name, ())):
                theirs = other.boxes.get(info.name)
                if other is not entry and (info.name in values or not theirs or box in theirs):
                    self._mute(info.name, other)
            self._owners.setdefault(info.name, set()).add(entry)
            if not tensor.is_cpu:
                self._devices.add(tensor.device)

    def _disown(self, names: Iterable[str]) -> None:
        for name in names:
            for entry in list(self._owners.get(name, ())):
                self._mute(name, entry)

    def _mute(self, name: str, entry: _Registration) -> None:
        entry.muted.add(name)
        entry.boxes.pop(name, None)
        if not entry.boxes and self._entries.get(entry.identity or entry) is entry:
            del self._entries[entry.identity or entry]
        self._release(name, entry)

    def _release(self, name: str, entry: _Registration) -> None:
        entry.boxes.pop(name, None)
        if self._owners.get(name) == {entry}:
            del self._owners[name]
        elif name in self._owners:
            self._owners[name].discard(entry)

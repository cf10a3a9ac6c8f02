"""Publishes what a rank registers, and publishes it again when its memory or values change."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers, storage_key
from spaces.adapters.leaves import Leaf, localize, tensor_of
from spaces.adapters.shards import LocalShards
from spaces.publish.items import Items, Packed
from spaces.publish.registry import LeafRegistration, Registration, Registry, TreeRegistration
from spaces_core.device import devices
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import SpacesError
from spaces_core.geometry.boxes import Box
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.threads.collector import without_collector
from spaces_core.threads.interrupts import retry_on_interrupt, with_cleanup
from spaces_server.store.pieces import Place, Shard
from spaces_server.store.table import Table

_log = logging.getLogger("spaces")


def shards_of(name: str, local: LocalShards) -> list[Shard]:
    """The pieces to publish. A rank with no elements gets an empty one, for the shape and dtype."""
    check_name(name)
    info = TensorInfo(name, local.shape, dtype_name(local.dtype))
    if local.boxes or not local.shape:
        return [Shard(info, box, tensor) for box, tensor in local.boxes]
    nothing = Box.whole((0,) * len(local.shape))
    return [Shard(info, nothing, torch.empty(nothing.length, dtype=local.dtype, device="cpu"))]


def _separate(items: Mapping[str, Any]) -> tuple[Mapping[str, Leaf], dict[str, Packed]]:
    """Divide the items into leaves and plain values."""
    if Packed not in set(map(type, items.values())):
        return items, {}
    values = {name: item for name, item in items.items() if type(item) is Packed}
    return {name: item for name, item in items.items() if name not in values}, values


class Publisher:
    """The lock guards all fields and the registry, and orders the changes to the table.

    `updating` tells whether the calling thread is inside an update.
    """

    def __init__(self, table: Table, updating: Callable[[], bool]) -> None:
        self._table, self._updating = table, updating
        self._lock = threading.RLock()
        self._registry = Registry(table)
        # The devices on which memory has been published.
        self._devices: set[torch.device] = set()
        # Whether any published memory was page-locked host memory, which every GPU may write.
        self._page_locked = False
        # Whether `refresh_with_buffers` is under way.
        self._with_buffers = False

    @property
    def revision(self) -> int:
        """Rises whenever live memory is published or withdrawn."""
        return self._registry.revision

    def follow(self, items: Callable[[], Items], followed: object, prefix: str) -> list[str]:
        """Publish an object's items in place of any it has under that prefix. Returns the names."""
        tree = TreeRegistration(items, followed, prefix)

        def publish() -> list[str]:
            found = items()
            self._publish_tree(tree, found, self._registry.trees.get(tree.identity, tree))
            return list(found)

        with self._lock:
            return without_collector(publish)

    def follow_leaf(self, name: str, leaf: Leaf) -> None:
        with self._lock:
            self._publish_leaf(LeafRegistration(name, leaf))

    def freeze(self, shards: list[Shard], version: int, keep: int = 0, delta: bool = False) -> None:
        """Publish memory that never changes, in place of this rank's pieces of the same names."""
        names = {shard.info.name for shard in shards}
        self._take_over(names, lambda old: self._table.publish(shards, old, version, keep, delta))

    def withdraw(self, names: Collection[str]) -> None:
        self._take_over(names, lambda _: self._table.withdraw(names))

    def knows(self, name: str) -> bool:
        """Whether this rank has a piece of the name, or a suspended registration has the name."""
        with self._lock:
            is_suspended = any(name in one.boxes for one in self._registry.suspended)
            return is_suspended or bool(self._table.pieces(name))

    def refresh(self) -> None:
        """Publish the present memory and values of everything that is registered."""
        with self._lock:
            for identity in list(self._registry.trees):
                self.refresh_tree(*identity)
            if self._registry.leaves:
                self._refresh_leaves()

    def refresh_tree(self, followed_id: int, prefix: str) -> None:
        """`refresh` for only the object with this id, if it is still registered under `prefix`."""
        with self._lock:
            tree = self._registry.trees.get((followed_id, prefix))
            if tree is not None:
                try:
                    self._publish_tree(tree, tree.items(), tree)
                except SpacesError as error:
                    self._suspend(tree, error)

    def refresh_with_buffers(self) -> None:
        """`refresh`, and also renew the copies of modules' buffers, even outside an update."""
        with self._lock:
            self._with_buffers = True
            with_cleanup(self.refresh, partial(setattr, self, "_with_buffers", False))
            if not self._updating():
                devices.wait(devices.record(self._devices))

    def may_write(self) -> bool:
        """Whether a registration's `items` may now write to memory that it has published."""
        return self._with_buffers or self._updating()

    def live_ids(self) -> set[int]:
        """The ids of the live pieces' storages, and of the registered objects."""
        with self._lock:
            pieces = self._table.all_pieces()
            storages = (piece.storage for piece in pieces if piece.frozen_version is None)
            followed = (followed_id for followed_id, _ in self._registry.trees)
            return {*map(id, storages), *map(id, self._registry.leaves.values()), *followed}

    def writers(self) -> set[torch.device]:
        """The devices whose kernels may write published memory."""
        return self._devices | devices.gpus_in_use() if self._page_locked else set(self._devices)

    def close(self) -> None:
        with self._lock:
            self._registry.clear()

    def _take_over(self, names: Collection[str], replace: Callable[[list[Place]], object]) -> None:
        """Have `replace` remove this rank's pieces of some names, and stop following the names."""
        with self._lock:
            old = self._table.places(names)

            def change() -> None:
                replace(old)
                self._registry.disown(names, old)

            retry_on_interrupt(change)

    def _refresh_leaves(self) -> None:
        registry = self._registry
        pointers = TensorPointers(registry.leaves.values())
        if registry.leaves_seen is not None and registry.leaves_seen.fits(pointers):
            return
        registry.leaves_seen, seen = None, Fingerprint(pointers)
        for one in list(registry.leaves):
            if one in registry.leaves and storage_key(one.leaf) != one.seen:
                try:
                    self._publish_leaf(one)
                except SpacesError as error:
                    self._suspend(one, error)
        # A suspended leaf is tried at every refresh, since another piece may have been in its way.
        if registry.suspended.isdisjoint(registry.leaves):
            registry.leaves_seen = seen

    def _publish_leaf(self, one: LeafRegistration) -> None:
        name, leaf = one.name, one.leaf
        shards, seen = shards_of(name, localize(leaf, repr(name))), storage_key(leaf)
        self._await_values(shards)
        stale, dropped = list(one.boxes), [(name, box) for box in one.boxes.get(name, ())]

        def change() -> None:
            self._registry.replace(one, shards, one, stale, dropped)
            self._registry.leaves_seen = None
            self._registry.leaves[one], one.seen = tensor_of(leaf), seen

        retry_on_interrupt(change)

    def _publish_tree(
        self, tree: TreeRegistration, items: Items, earlier: TreeRegistration
    ) -> None:
        """Publish the items that have changed, in place of what `earlier` has published."""
        if tree.muted:
            items = {name: item for name, item in items.items() if name not in tree.muted}
        leaves, values = _separate(items)
        names, pointers, seen = list(leaves), TensorPointers(leaves.values()), tree.seen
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
            memory = tree.values.get(name, b"")
            # Writing in place spares the readers a new manifest, but only an update may do it.
            if memory == packed or (len(memory) == len(packed) and self._updating()):
                memories[name] = tree.values[name]
                memories[name][:] = packed
            else:
                memories[name] = bytearray(packed)
                shards.append(packed.shard(name, memories[name]))
                # The new value replaces any value of this name, even one of another length.
                others = (p for p in self._table.pieces(name) if p.info.dtype == VALUE)
                dropped += ((name, piece.geometry.box) for piece in others)
        kept = {name for name, memory in memories.items() if memory is tree.values.get(name)}
        stale = [name for name in stale if name not in kept and name in earlier.boxes]
        dropped += ((name, box) for name in stale for box in earlier.boxes[name])

        def change() -> None:
            if shards or stale:
                self._registry.replace(tree, shards, earlier, stale, dropped)
            tree.seen, tree.values = seen, memories
            self._registry.trees[tree.identity] = tree

        retry_on_interrupt(change)

    def _await_values(self, shards: list[Shard]) -> None:
        """Wait for the kernels that may still be writing new pieces, which readers copy at once.

        Inside an update there is no need, as readers stay out until the update's kernels are done.
        """
        tensors, gpus = [shard.tensor for shard in shards], devices.gpus_in_use()
        found = devices.devices_of(tensors)
        self._devices |= found
        if gpus and any(tensor.is_cpu and tensor.is_pinned() for tensor in tensors):
            self._page_locked, found = True, found | gpus
        if not self._updating():
            devices.wait(devices.record(found))

    def _suspend(self, registration: Registration, error: SpacesError) -> None:
        """Withdraw what cannot be published. Training goes on, and readers get no old values."""
        places = [(name, box) for name, boxes in registration.boxes.items() for box in boxes]
        if places:
            _log.warning("Withdrawn until it can be published again: %s", error)
            retry_on_interrupt(partial(self._registry.suspend, registration, places))

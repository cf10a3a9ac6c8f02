"""Takes snapshots: frozen copies of a rank's pieces, each with a version."""

from __future__ import annotations

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from spaces.adapters import precision
from spaces.adapters.leaves import localize, memory_key
from spaces.adapters.megatron import refuse_split_model
from spaces.adapters.modules import module_leaves
from spaces.adapters.shards import LocalShards
from spaces.publish.items import Items, Packed, state_dict_items
from spaces.publish.merged import AdaptedSnapshot, FactorExchange
from spaces.publish.publisher import Publisher, shards_of
from spaces.publish.snapshot_memory import Original, SnapshotMemory
from spaces.publish.updates import Updates
from spaces_core.errors import LayoutError, VersionConflictError
from spaces_core.faults import fault_point
from spaces_core.limits import MAX_PIN_TTL
from spaces_core.manifest import PinTerms
from spaces_core.seqlock import undisturbed
from spaces_core.threads.collector import without_collector
from spaces_core.threads.interrupts import with_cleanup
from spaces_server.store.pieces import Shard, StoredPiece
from spaces_server.store.store import RankStore

# The board lists the changes of this many calls, so that a direct reader that has missed fewer can
# find the new copies without asking the holder.
_CALLS_POSTED = 4


def _originals(
    state: nn.Module | Mapping[Any, Any], prefix: str, dtype: torch.dtype | None
) -> Iterator[Original]:
    """The pieces to copy from a module or a state dict, each with the dtype of its copy."""
    leaves: Items
    if isinstance(state, nn.Module):
        refuse_split_model(state)
        leaves = module_leaves(state, prefix)
    elif isinstance(state, Mapping):
        leaves = state_dict_items(state, prefix)
    else:
        raise LayoutError(
            f"snapshot copies a module or a state dict, not a {type(state).__name__}."
        )
    modules = {prefix: state} if isinstance(state, nn.Module) else {}
    kept = precision.kept_keys(leaves, modules, dtype)
    for name, leaf in leaves.items():
        if isinstance(leaf, Packed):
            yield Original(leaf.shard(name), name)
            continue
        local, memory = localize(leaf, repr(name)), memory_key(leaf)
        if dtype is not None:
            narrowed = precision.narrowed(local.dtype, dtype, is_kept=name in kept)
            local = LocalShards(local.shape, narrowed, local.boxes)
        for shard in shards_of(name, local):
            yield Original(shard, (memory, local.dtype, shard.box))


class Snapshots:
    """One rank's snapshots. Only the thread that trains uses it.

    Readers tell one rank's new copy from another rank's old copy by the version alone. So a call
    that replaces a copy of the same version first raises the version. All ranks must raise it
    together, although each may hold other names. In a space of several ranks, a call therefore also
    counts as a replacement if its prefix has already been used at this version.
    """

    def __init__(
        self,
        store: RankStore,
        publisher: Publisher,
        updates: Updates,
        world_size: int,
        factors: FactorExchange,
    ) -> None:
        self._store, self._publisher, self._updates = store, publisher, updates
        self._memory, self._factors = SnapshotMemory(store.table), factors
        # Keeps pieces in place while they are being moved to another buffer.
        self._publishing = threading.RLock()
        self._is_alone = world_size == 1
        # The last call's version, and the prefixes that have been used at it.
        self._version = -1
        self._prefixes: set[str] = set()
        # The version at which a call has raised. The other ranks may have completed that call.
        self._failed_at = -1
        # The manifest versions that the last few calls ended at.
        self._ends: deque[int] = deque(maxlen=_CALLS_POSTED)

    def take(
        self,
        state: nn.Module | Mapping[Any, Any] | AdaptedSnapshot,
        prefix: str,
        dtype: torch.dtype | None,
        device: torch.device,
        number: int | None,
        keep: int,
        delta: bool,
    ) -> None:
        """Carry out `Spaces.snapshot`. `number` is its `version` argument."""
        store, pin_id = self._store, secrets.randbits(63)

        def copy(version: int) -> list[Shard]:
            if not isinstance(state, AdaptedSnapshot):
                return self._memory.copy(list(_originals(state, prefix, dtype)), device, keep)
            originals = list(state.originals(prefix, dtype))
            coming = self._next_version(version, number, [one.shard for one in originals], prefix)
            compute = partial(state.compute, prefix, partial(self._factors.gather, prefix, coming))
            return self._memory.copy(originals, device, keep, compute)

        def work() -> None:
            store.usage.snapshotting = True
            failed_at, self._failed_at = self._failed_at, store.versions.version
            pinned = partial(self._while_pinned, pin_id, copy)
            version, shards = with_cleanup(pinned, lambda: store.unpin(pin_id))
            version = self._advance(version, number, shards, prefix, failed_at)
            with self._publishing:
                self._publisher.freeze(shards, version, keep, delta)
                self._compact(self._memory.published(shards))
            self._factors.end(prefix, succeeded=True)
            earlier = self._prefixes if version == self._version else set()
            self._version, self._prefixes, self._failed_at = version, earlier | {prefix}, failed_at
            if self._ends:
                store.post_changes(self._ends[0])
            self._ends.append(store.seqlock.manifest_version)

        def end() -> None:
            store.usage.snapshotting = False
            self._factors.end(prefix, succeeded=False)

        with_cleanup(partial(without_collector, work), end)
        # Start this last, or each temporary tensor that is freed would hand the GIL to its thread.
        store.table.comparer.start()

    def _advance(
        self, version: int, number: int | None, shards: list[Shard], prefix: str, failed_at: int
    ) -> int:
        """Move the rank from `version` to the version that the new copies get, and return that."""
        coming = self._next_version(version, number, shards, prefix)
        if coming != version:
            if number is None and failed_at == version:
                self._updates.fail(None)
            self._updates.raise_version(coming, numbered=number is not None)
        return coming

    def _next_version(
        self, version: int, number: int | None, shards: list[Shard], prefix: str
    ) -> int:
        """The version that copies of these pieces get, if the rank is at `version`."""
        store = self._store
        old = (piece for shard in shards for piece in store.table.pieces(shard.info.name))
        taken = any(piece.frozen_version == version for piece in old)
        if number is None and not self._is_alone and version == self._version:
            taken = taken or prefix in self._prefixes
        if number is not None and (number < version or (number == version and taken)):
            raise VersionConflictError(
                f"Rank {store.rank} {'has a snapshot of' if taken else 'is at'} version {version}, "
                f"so this one cannot have version {number}. Versions only rise. To go back, open a "
                "new Spaces(version=)."
            )
        if number is not None:
            return number
        return version + 1 if taken else version

    def withdraw(self, name: str) -> None:
        """Withdraw this rank's pieces of a name, whether they are frozen or live."""
        with self._publishing:
            self._publisher.withdraw([name])
            self._compact(self._memory.withdrawn([name]))
        self._store.table.comparer.start()

    def _compact(self, stragglers: Iterable[list[StoredPiece]]) -> None:
        """Move the last few pieces out of buffers that they would keep alive, if memory allows."""
        for pieces in stragglers:
            originals = list(map(Original.of, pieces))
            self._store.table.comparer.link()
            fault_point("snapshot.moving")
            try:
                shards = self._memory.copy(originals, pieces[0].storage.device)
            except (OSError, torch.OutOfMemoryError):
                continue
            version, delta = pieces[0].frozen_version or 0, pieces[0].changes is not None
            self._publisher.freeze(shards, version, delta=delta)
            self._memory.published(shards)

    def _while_pinned(
        self, pin_id: int, copy: Callable[[int], list[Shard]]
    ) -> tuple[int, list[Shard]]:
        """Call `copy` with the version under a pin, which keeps other threads' updates out.

        Returns the version that the memory had, and the copies.
        """
        store = self._store
        version = store.pin(PinTerms(pin_id, 0, MAX_PIN_TTL, reader="its own snapshot()"))
        store.versions.await_devices()
        before = store.state()
        if version == before.version:
            fault_point("snapshot.copying")
            shards = copy(version)
            if undisturbed(before, store.state()):
                return version, shards
        raise VersionConflictError(
            f"Rank {store.rank} is inside an update(), or its last one raised, so its tensors "
            "have no version. Take the snapshot after an update has ended."
        )

"""Records which `register` call has published each piece of a rank.

A later registration, snapshot or withdrawal of a name takes that name away from the registration
that had it. The earlier registration is then "muted" for the name, so that its next refresh does
not bring the old piece back. A registration that cannot be published at present, as while its
memory is freed, is "suspended": it has no pieces, but keeps its names.

Every change here can be started over, which the publisher does after an interrupt.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable

import torch

from spaces.adapters.fingerprint import Fingerprint
from spaces.adapters.leaves import Leaf
from spaces.publish.items import Items
from spaces_core.geometry.boxes import Box
from spaces_server.store.pieces import Place, Shard
from spaces_server.store.table import Table


class LeafRegistration:
    """One tensor or shard, from `register`, `register_shard` or `register_linear`."""

    def __init__(self, name: str, leaf: Leaf) -> None:
        self.name, self.leaf = name, leaf
        # The published boxes, by name.
        self.boxes: dict[str, list[Box]] = {}
        # The leaf's `storage_key` when it was published.
        self.seen: Hashable = None


class TreeRegistration:
    """A state dict, a module or an optimizer, whose names may come and go."""

    def __init__(self, items: Callable[[], Items], followed: object, prefix: str) -> None:
        self.items = items
        # Registering the same object under the same prefix again replaces this registration.
        self.identity = id(followed), prefix
        # The published boxes, by name.
        self.boxes: dict[str, list[Box]] = {}
        self.muted: set[str] = set()
        # The names and the fingerprint of the leaves when they were published.
        self.seen: tuple[list[str], Fingerprint] | None = None
        # The published memory of each plain value.
        self.values: dict[str, bytearray] = {}


Registration = LeafRegistration | TreeRegistration


class Registry:
    """The publisher's lock guards all fields."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self.trees: dict[tuple[int, str], TreeRegistration] = {}
        # Each registered leaf, with the tensor in it.
        self.leaves: dict[LeafRegistration, torch.Tensor] = {}
        # One fingerprint of all those tensors, so that an update need not look at each in Python.
        self.leaves_seen: Fingerprint | None = None
        self.suspended: set[Registration] = set()
        self._by_place: dict[Place, Registration] = {}
        # Rises whenever live memory is published or withdrawn.
        self.revision = 0

    def replace(
        self,
        registration: Registration,
        shards: list[Shard],
        earlier: Registration,
        stale: list[str],
        dropped: list[Place],
    ) -> None:
        """Publish a registration's `shards` in place of the `stale` names of `earlier`.

        `dropped` lists the pieces to withdraw: those of the stale names, and possibly others.
        """
        self.revision += 1
        self._table.publish(shards, dropped)
        for name in stale:
            self._release(name, earlier)
        self.suspended.discard(earlier)
        places = [(info.name, box) for info, box, _ in shards]
        self.disown([name for name, _ in places], dropped + places, but=registration)
        for place in places:
            registration.boxes.setdefault(place[0], []).append(place[1])
            self._by_place[place] = registration

    def suspend(self, registration: Registration, places: list[Place]) -> None:
        """Withdraw the registration's pieces, which lie at `places`, and keep its names."""
        self._table.publish([], places)
        for place in places:
            self._by_place.pop(place, None)
        self.suspended.add(registration)
        registration.boxes = {name: [] for name in registration.boxes}
        registration.seen = None
        if isinstance(registration, TreeRegistration):
            registration.values = {}

    def disown(
        self, names: Collection[str], places: list[Place], but: Registration | None = None
    ) -> None:
        """Mute the registrations that had these places, and the suspended ones with these names."""
        for place in places:
            registration = self._by_place.get(place)
            if registration is not None and registration is not but:
                self._mute(place[0], registration)
        for registration in list(self.suspended):
            for name in registration.boxes.keys() & names:
                self._mute(name, registration)

    def clear(self) -> None:
        for kept in (self.trees, self.leaves, self._by_place, self.suspended):
            kept.clear()

    def _mute(self, name: str, registration: Registration) -> None:
        self.revision += 1
        is_last = registration.boxes.keys() <= {name}
        if isinstance(registration, LeafRegistration):
            self.leaves_seen = None
            self.leaves.pop(registration, None)
        else:
            registration.muted.add(name)
            if is_last and self.trees.get(registration.identity) is registration:
                del self.trees[registration.identity]
        if is_last:
            self.suspended.discard(registration)
        self._release(name, registration)

    def _release(self, name: str, registration: Registration) -> None:
        for box in registration.boxes.get(name, ()):
            if self._by_place.get((name, box)) is registration:
                del self._by_place[name, box]
        registration.boxes.pop(name, None)

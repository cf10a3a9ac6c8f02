"""How the ranks hold a tensor. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from spaces_core.geometry.boxes import Box, Shape
from spaces_core.manifest import Geometry, TensorInfo


@dataclass(eq=False)
class Replica:
    """A rank's piece of a tensor. All tensors with this geometry on that rank share the object."""

    rank: int
    geometry: Geometry


class Sharding:
    """The pieces of a tensor. Tensors that are held alike share one, and are planned together."""

    def __init__(self, replicas: Iterable[Replica]) -> None:
        # The index of each replica in `Holders.layout_ids`.
        self.replicas = {replica: place for place, replica in enumerate(replicas)}
        self.by_box: dict[Box, list[Replica]] = {}
        # What the holders say that the tensor is, each with one rank that says so.
        self.claims: dict[tuple[Shape, str], int] = {}
        for replica in sorted(self.replicas, key=lambda one: (one.geometry.box, one.rank)):
            self.by_box.setdefault(replica.geometry.box, []).append(replica)
            self.claims.setdefault(replica.geometry[:2], replica.rank)
        self.ranks = sorted({replica.rank for replica in self.replicas})


class Holders(NamedTuple):
    """All the pieces of one name that are known, and who holds them."""

    name: str
    sharding: Sharding
    # For each replica, an int64: the id of its layout in its rank's manifest.
    layout_ids: bytes

    @property
    def claims(self) -> dict[TensorInfo, int]:
        return {TensorInfo(self.name, *kind): rank for kind, rank in self.sharding.claims.items()}

"""The planner: the copies that fill a batch of views. Pure, with no I/O.

A model has few kinds of tensor. Parts that ask for the same elements of tensors with one sharding,
for destinations with one layout, make a group. Only a group's first part is tiled and lowered to
bytes in Python. Array operations repeat the result for the others.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from spaces_client.plan.copies import Copies, CopyPattern, TargetLayout
from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_client.plan.tiling import ReplicaSelector, Tile, Tiling
from spaces_client.plan.views import View, ViewPart
from spaces_core.geometry.arrays import Ints, expand, ints
from spaces_core.manifest import Geometry


class Plan(NamedTuple):
    """It has no id and no address, so it holds for as long as `holders` do."""

    # In the order of their ranks. Copy i reads piece i, which is entry `entries[i]` of `ranks[i]`.
    copies: Copies
    ranks: Ints
    entries: Ints
    holders: dict[str, Holders]
    # The replicas whose distances have decided anything.
    contested: list[Replica]


class _Groups:
    """The tiles of all groups, one group after the other, and each tile's candidates likewise."""

    def __init__(self) -> None:
        self.tile_counts: list[int] = []
        # Each tile, with its bytes and the number of its first candidate.
        self.tiles: list[tuple[Tile, int, int]] = []
        # A candidate is a rank, a place among the entries of the holders, and a pattern.
        self.candidates: list[tuple[int, int, int]] = []
        self.patterns: list[CopyPattern] = []
        self.contested: dict[Replica, int] = {}

    def add(self, part: ViewPart, layout: TargetLayout, sharding: Sharding, tiling: Tiling) -> int:
        for tile in tiling.tiles:
            first, lowered = len(self.candidates), dict[Geometry, int]()
            for replica in tile.nearest:
                if (pattern := lowered.get(replica.geometry)) is None:
                    pattern = lowered[replica.geometry] = len(self.patterns)
                    self.patterns.append(CopyPattern.of(part, tile.box, replica.geometry, layout))
                self.candidates.append((replica.rank, sharding.replicas[replica], pattern))
            self.tiles.append((tile, self.patterns[-1].nbytes, first))
        if tiling.has_choice:
            self.contested |= sharding.replicas
        self.tile_counts.append(len(tiling.tiles))
        return len(self.tile_counts) - 1

    def choose(self, group_of: Ints, selector: ReplicaSelector) -> tuple[Ints, Ints]:
        """The part and the candidate of each copy, given the group of each part."""
        parts, tiles = expand(self.tile_counts, group_of)
        if len(self.candidates) == len(self.tiles):
            return parts, tiles
        each = map(self.tiles.__getitem__, tiles.tolist())
        return parts, ints(
            [at + selector.assign(tile.nearest, nbytes) for tile, nbytes, at in each]
        )


def plan_copies(
    views: Sequence[View],
    layouts: Sequence[TargetLayout],
    known: Callable[[str], Holders],
    cover: Callable[[ViewPart], tuple[Holders, Tiling]],
    selector: ReplicaSelector,
    apart: Callable[[str], Hashable] = lambda _: None,
) -> Plan:
    """`known` gives what is cached about a name. `cover` gives tiles with no holes, or raises.

    `apart` gives whatever else about a name `cover` goes by.
    """
    groups, numbers = _Groups(), dict[Hashable, int]()
    holders: dict[str, Holders] = {}
    # For each part.
    group_of, dest_indices, names, entries = [], [], [], []
    for dest_index, (view, layout) in enumerate(zip(views, layouts)):
        for part in view.parts:
            (name, shape, dtype), spans, origin = part
            found, wanted = known(name), (shape, dtype, spans, origin, layout, apart(name))
            if (group := numbers.get((found.sharding, wanted))) is None:
                found, tiling = cover(part)
                group = groups.add(part, layout, found.sharding, tiling)
                numbers[found.sharding, wanted] = group
            holders.setdefault(name, found)
            group_of.append(group)
            dest_indices.append(dest_index)
            names.append(name)
            entries.append(found.entries)
    parts, chosen = groups.choose(ints(group_of), selector)
    ranks, places, patterns = ints(groups.candidates).reshape(-1, 3).T
    order = ranks[chosen].argsort(kind="stable")
    parts, chosen = parts[order], chosen[order]
    starts = ints([0, *accumulate(map(len, entries))]) // 8
    read = np.frombuffer(b"".join(entries), np.int64)[starts[parts] + places[chosen]]
    ends = ints([np.arange(len(parts)), ints(dest_indices)[parts], parts])
    copies = Copies(groups.patterns, patterns[chosen], ends, names)
    if groups.contested:
        copies = copies.pruned()
    return Plan(copies, ranks[chosen], read, holders, list(groups.contested))

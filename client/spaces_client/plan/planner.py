"""The planner: the copies that fill a batch of views. Pure, with no I/O.

A model has few kinds of tensor. Parts make a group if they ask for the same elements of tensors
with one sharding, for destinations with one layout. Only a group's first part is tiled and turned
into byte offsets in Python. Array operations repeat the result for the others.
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
    """A plan has no piece's id or address, so it is valid for as long as `holders` are."""

    # The copies are in the order of their ranks. Copy i reads piece i, which is the piece that has
    # the layout `layout_ids[i]` on rank `ranks[i]`.
    copies: Copies
    ranks: Ints
    layout_ids: Ints
    holders: dict[str, Holders]
    # The replicas whose distances have decided anything.
    contested: list[Replica]


class _Groups:
    """The tiles of all groups, one group after the other, and each tile's candidates likewise."""

    def __init__(self) -> None:
        self.tile_counts: list[int] = []
        # Each tile, with its bytes and the number of its first candidate.
        self.tiles: list[tuple[Tile, int, int]] = []
        # A candidate is a rank, an index into the holders' layout ids, and a pattern's index.
        self.candidates: list[tuple[int, int, int]] = []
        self.patterns: list[CopyPattern] = []
        self.contested: dict[Replica, int] = {}

    def add(self, part: ViewPart, layout: TargetLayout, sharding: Sharding, tiling: Tiling) -> int:
        """Add the group whose first part this is, and give the group's number."""
        for tile in tiling.tiles:
            first, pattern_of = len(self.candidates), dict[Geometry, int]()
            for replica in tile.nearest:
                pattern = pattern_of.get(replica.geometry)
                if pattern is None:
                    pattern = pattern_of[replica.geometry] = len(self.patterns)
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
    """Plan the copies from the views into destinations that have these layouts.

    `known` gives what is cached about a name. `cover` gives a part's tiles with no hole, or raises.
    If `cover` depends on anything else about a name, `apart` must give that.
    """
    groups, numbers = _Groups(), dict[Hashable, int]()
    holders: dict[str, Holders] = {}
    # These have one item for each part.
    group_of, dest_indices, names, layout_ids = [], [], [], []
    for dest_index, (view, layout) in enumerate(zip(views, layouts)):
        for part in view.parts:
            (name, shape, dtype), spans, origin = part
            found, wanted = known(name), (shape, dtype, spans, origin, layout, apart(name))
            group = numbers.get((found.sharding, wanted))
            if group is None:
                found, tiling = cover(part)
                group = groups.add(part, layout, found.sharding, tiling)
                numbers[found.sharding, wanted] = group
            holders.setdefault(name, found)
            group_of.append(group)
            dest_indices.append(dest_index)
            names.append(name)
            layout_ids.append(found.layout_ids)
    parts, chosen = groups.choose(ints(group_of), selector)
    ranks, replicas, patterns = ints(groups.candidates).reshape(-1, 3).T
    order = ranks[chosen].argsort(kind="stable")
    parts, chosen = parts[order], chosen[order]
    starts = ints([0, *accumulate(map(len, layout_ids))]) // 8
    read = np.frombuffer(b"".join(layout_ids), np.int64)[starts[parts] + replicas[chosen]]
    ends = ints([np.arange(len(parts)), ints(dest_indices)[parts], parts])
    copies = Copies(groups.patterns, patterns[chosen], ends, names)
    if groups.contested:
        copies = copies.pruned()
    return Plan(copies, ranks[chosen], read, holders, list(groups.contested))

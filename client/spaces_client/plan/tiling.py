"""Cuts one part of a view into tiles, and finds who can supply each. Pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import prod
from operator import itemgetter
from typing import NamedTuple

from spaces_client.plan.sharding import Replica, Sharding
from spaces_client.plan.views import NO_AXIS, ViewPart
from spaces_core.geometry.boxes import Box, Shape, cover


class Tile(NamedTuple):
    """A box of positions along a part's spans, and the nearest replicas that hold it."""

    box: Box
    nearest: list[Replica]


class Tiling(NamedTuple):
    tiles: list[Tile]
    # The boxes of the tensor that nobody holds.
    holes: list[Box]
    # Whether any element has several holders, so that other distances could give other tiles.
    has_choice: bool


class ReplicaSelector:
    """Picks among replicas: the nearest, then the one with the fewest bytes in this plan.

    Readers with different seeds break ties differently, which spreads them over the replicas.
    """

    def __init__(self, distance: Callable[[Replica], int] = lambda _: 0, seed: int = 0) -> None:
        self._distance = distance
        # A fraction of 2**64. Multiples of the golden ratio fall evenly around a circle, also if
        # only every nth is taken, as the ranks that read one shard often are.
        self._turn = seed * 0x9E3779B97F4A7C15 % (1 << 64)
        self._load: defaultdict[int, int] = defaultdict(int)

    def nearest(self, replicas: list[Replica]) -> tuple[int, list[Replica]]:
        """The least distance, and the replicas at it in the order that this reader prefers."""
        if len(replicas) == 1:
            return self._distance(replicas[0]), replicas
        distances = list(map(self._distance, replicas))
        least = min(distances)
        if least != max(distances):
            replicas = [replica for replica, d in zip(replicas, distances) if d == least]
        first = self._turn * len(replicas) >> 64
        return least, replicas[first:] + replicas[:first]

    def assign(self, nearest: list[Replica], nbytes: int) -> int:
        """Charge the bytes to the first of the least loaded replicas, and give its index."""
        load = self._load
        loads = [load[replica.rank] for replica in nearest]
        chosen = loads.index(min(loads))
        load[nearest[chosen].rank] += nbytes
        return chosen


def tile_part(
    part: ViewPart, sharding: Sharding, selector: ReplicaSelector | None = None
) -> Tiling:
    """Tiles that deliver each element of the part once."""
    selector = selector or ReplicaSelector()
    lengths, reaches, held = tuple([span.length for span in part.spans]), [], 0
    for box, replicas in sharding.by_box.items():
        reach = reach_of(part, box)
        if reach is not None:
            reaches.append((*selector.nearest(replicas), reach))
            held += reach.volume * len(replicas)
    reaches.sort(key=itemgetter(0))
    has_choice = held > prod(lengths)
    # Most layouts need no carving.
    if _is_grid([reach for _, _, reach in reaches], lengths):
        return Tiling([Tile(reach, nearest) for _, nearest, reach in reaches], [], has_choice)
    parts, holes = cover(Box.whole(lengths), [reach for _, _, reach in reaches])
    tiles = [Tile(box, reaches[index][1]) for index, box in parts]
    return Tiling(tiles, [_in_tensor(part, box) for box in holes], has_choice)


def box_in_view(part: ViewPart, tile: Box) -> Box:
    """Where a tile of a part lies in the view."""
    offset, length = list(part.origin), [1] * len(part.origin)
    for span, first, count in zip(part.spans, tile.offset, tile.length):
        if span.axis != NO_AXIS:
            offset[span.axis] += first
            length[span.axis] = count
    return Box(tuple(offset), tuple(length))


def reach_of(part: ViewPart, box: Box) -> Box | None:
    """The positions along the part's spans that fall inside a box of the tensor."""
    offset, length = [], []
    for (start, step, count, _), low, size in zip(part.spans, box.offset, box.length):
        first, last = -((start - low) // step), -((start - low - size) // step)
        first, last = first if first > 0 else 0, last if last < count else count
        if first >= last:
            return None
        offset.append(first)
        length.append(last - first)
    return Box(tuple(offset), tuple(length))


def _is_grid(boxes: list[Box], lengths: Shape) -> bool:
    """Whether cuts across whole dimensions divide `lengths` into exactly these boxes."""
    if len(boxes) == 1:
        return boxes[0].length == lengths
    cells = 1
    for dim, length in enumerate(lengths):
        cuts = sorted({(box.offset[dim], box.length[dim]) for box in boxes})
        if [0, *(start + n for start, n in cuts)] != [*(start for start, _ in cuts), length]:
            return False
        cells *= len(cuts)
    return cells == len(boxes) == len(set(boxes))


def _in_tensor(part: ViewPart, box: Box) -> Box:
    return Box(
        tuple(span.start + i * span.step for span, i in zip(part.spans, box.offset)),
        tuple((n - 1) * span.step + 1 for span, n in zip(part.spans, box.length)),
    )

"""A plain planner, with an object for every piece and copy. The real one must agree with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import NamedTuple

from spaces_client.plan.views import NO_AXIS, ViewPart
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Box, Shape, carve
from spaces_core.manifest import TensorInfo


class Piece(NamedTuple):
    id: int
    info: TensorInfo
    box: Box


class Region(NamedTuple):
    piece: int
    start: Shape
    step: Shape
    length: Shape


class Replica(NamedTuple):
    rank: int
    piece: Piece


class Holders(NamedTuple):
    """Everything that is known to be held of one name."""

    # What the holders say that the tensor is, each with one rank that says so.
    claims: dict[TensorInfo, int]
    replicas: dict[Box, list[Replica]]

    @staticmethod
    def of(found: Iterable[Replica]) -> Holders:
        holders = Holders({}, {})
        for replica in sorted(found, key=lambda one: (one.piece.box, one.rank)):
            holders.claims.setdefault(replica.piece.info, replica.rank)
            holders.replicas.setdefault(replica.piece.box, []).append(replica)
        return holders


class RegionCopy(NamedTuple):
    """A region of a piece, and where it lands: its corner in the view and each dimension's axis."""

    rank: int
    piece: Piece
    region: Region
    origin: Shape
    axes: Shape

    def box_in_view(self) -> Box:
        lengths = dict(zip(self.axes, self.region.length))
        return Box(self.origin, tuple(lengths.get(axis, 1) for axis in range(len(self.origin))))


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

    def assign(self, nearest: list[Replica], nbytes: int) -> Replica:
        """The first of the least loaded. The seed and the ranks' numbers play no part here."""
        load = self._load
        loads = [load[replica.rank] for replica in nearest]
        chosen = nearest[loads.index(min(loads))]
        load[chosen.rank] += nbytes
        return chosen


def plan_part(
    part: ViewPart, holders: Holders, selector: ReplicaSelector | None = None
) -> tuple[list[RegionCopy], list[Box]]:
    """Copies that deliver each element once, and the boxes of the tensor that nobody holds."""
    selector = selector or ReplicaSelector()
    offers = [
        (*selector.nearest(replicas), reach)
        for box, replicas in holders.replicas.items()
        if (reach := reach_of(part, box)) is not None
    ]
    offers.sort(key=itemgetter(0))
    lengths, itemsize = tuple([span.length for span in part.spans]), ITEMSIZE[part.info.dtype]
    # Carving is quadratic when the nearer pieces lie scattered, and most layouts need none.
    if _is_grid([reach for _, _, reach in offers], lengths):
        return [
            _copy(part, reach, selector.assign(nearest, reach.volume * itemsize))
            for _, nearest, reach in offers
        ], []
    wanted = [Box.whole(lengths)]
    copies = []
    for _, nearest, reach in offers:
        taken, wanted = carve(wanted, reach)
        for box in taken:
            copies.append(_copy(part, box, selector.assign(nearest, box.volume * itemsize)))
        if not wanted:
            break
    return copies, [_in_tensor(part, box) for box in wanted]


def reach_of(part: ViewPart, box: Box) -> Box | None:
    """The values of i, in each of the part's spans, that fall inside a box of the tensor."""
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


def _copy(part: ViewPart, box: Box, replica: Replica) -> RegionCopy:
    (rank, piece), origin, starts, steps, axes = replica, list(part.origin), [], [], []
    for (start, step, _, axis), i, corner in zip(part.spans, box.offset, piece.box.offset):
        starts.append(start + i * step - corner)
        steps.append(step)
        axes.append(axis)
        if axis != NO_AXIS:
            origin[axis] += i
    region = Region(piece.id, tuple(starts), tuple(steps), box.length)
    return RegionCopy(rank, piece, region, tuple(origin), tuple(axes))

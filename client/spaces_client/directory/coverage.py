"""Works out who holds which parts of a tensor, and where the holes are. It has no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from spaces_client.plan.sharding import Holders, Replica, Sharding
from spaces_client.plan.tiling import box_in_view, reach_of
from spaces_client.plan.views import View, ViewPart
from spaces_core.geometry.boxes import Box, holes_in


class Coverage(NamedTuple):
    """Who holds which boxes of a view, in the view's own coordinates."""

    view: View
    boxes: dict[int, list[Box]]

    @staticmethod
    def of(view: View, holders: Callable[[str], Holders], ranks: Container[int | None]) -> Coverage:
        """What `ranks` hold, given the holders of each name."""
        boxes: dict[int, list[Box]] = {}
        for part in view.parts:
            # A rank's own pieces never overlap.
            for replica in replicas_of(part, holders(part.info.name).sharding):
                if replica.rank in ranks and (reach := reach_of(part, replica.geometry.box)):
                    boxes.setdefault(replica.rank, []).append(box_in_view(part, reach))
        return Coverage(view, dict(sorted(boxes.items())))

    def shares(self) -> dict[int, float]:
        """Each rank's share of the view, from 0 to 1."""
        numel = self.view.numel
        return {
            rank: sum(box.volume for box in boxes) / numel if numel else 1.0
            for rank, boxes in self.boxes.items()
        }

    def holes(self) -> list[Box]:
        return sorted(holes_in(self.view.shape, self.boxes.values()))


def replicas_of(part: ViewPart, sharding: Sharding) -> list[Replica]:
    """The replicas that have elements of the part's tensor, in the part's shape and dtype."""
    held = (replicas for box, replicas in sharding.by_box.items() if all(box.length))
    return [one for replicas in held for one in replicas if one.geometry[:2] == part.info[1:]]


def held_elements(part: ViewPart, sharding: Sharding) -> Counter[int]:
    """How many of a part's elements each rank holds. A rank's own pieces never overlap."""
    held: Counter[int] = Counter()
    for box, replicas in sharding.by_box.items():
        if (reach := reach_of(part, box)) is not None:
            for replica in replicas:
                held[replica.rank] += reach.volume
    return held


def is_live(holders: Iterable[Holders]) -> bool:
    """Whether any piece changes with its holder's updates."""
    return any(not r.geometry.frozen for s in {h.sharding for h in holders} for r in s.replicas)

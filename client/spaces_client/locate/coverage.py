"""Who holds what, at which version, and with which holes. Pure, with no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from spaces_client.locate.peer import Peer
from spaces_client.plan.planner import Holders, Replica, plan_part, reach_of
from spaces_client.plan.views import View, ViewPart
from spaces_core.boxes import Box, carve
from spaces_core.dtypes import ITEMSIZE
from spaces_core.manifest import Piece
from spaces_core.strided import Strided


class Coverage(NamedTuple):
    """Who holds which boxes of a view, in the view's own coordinates."""

    view: View
    boxes: dict[int, list[Box]]

    @staticmethod
    def of(view: View, holders: Callable[[str], Holders], ranks: Container[int | None]) -> Coverage:
        """What `ranks` hold, given the holders of each name."""
        boxes: dict[int, list[Box]] = {}
        for part in view.parts:
            by_rank: dict[int, list[Replica]] = {}
            for replica in replicas_of(part, holders(part.info.name)):
                if replica.rank in ranks:
                    by_rank.setdefault(replica.rank, []).append(replica)
            for rank, own in by_rank.items():
                for copy in plan_part(part, Holders.of(own))[0]:
                    boxes.setdefault(rank, []).append(copy.box_in_view())
        return Coverage(view, dict(sorted(boxes.items())))

    def shares(self) -> dict[int, float]:
        numel = self.view.numel
        return {
            rank: sum(box.volume for box in boxes) / numel if numel else 1.0
            for rank, boxes in self.boxes.items()
        }

    def holes(self) -> list[Box]:
        return sorted(holes_in(self.view.shape, self.boxes.values()))


def tile(wanted: Box, offered: Iterable[Box]) -> tuple[list[tuple[Box, Box]], list[Box]]:
    """Disjoint parts of `wanted`, each with the first offered box that has it, and the holes."""
    found, holes = [], [wanted]
    for offer in offered:
        taken, holes = carve(holes, offer)
        found += [(part, offer) for part in taken]
    return found, holes


def holes_in(shape: tuple[int, ...], held: Iterable[Iterable[Box]]) -> list[Box]:
    """What none of the holders has, given the boxes of each."""
    offered = sorted({box for boxes in held for box in boxes})
    return tile(Box.whole(shape), offered)[1] if all(shape) else []


def replicas_of(part: ViewPart, holders: Holders) -> list[Replica]:
    """Those that have elements of the part's tensor, in the shape and dtype that the part means."""
    return [r for r in holders.everyone() if r.piece.info == part.info and r.piece.box.volume]


def held_elements(part: ViewPart, holders: Holders) -> Counter[int]:
    """How many of a part's elements each rank holds. A rank's own pieces never overlap."""
    held: Counter[int] = Counter()
    for box, replicas in holders.replicas.items():
        if (reach := reach_of(part, box)) is not None:
            for replica in replicas:
                held[replica.rank] += reach.volume
    return held


def versions(replicas: Iterable[Replica], peers: Sequence[Peer]) -> set[int]:
    """A frozen piece has a version of its own, and a live one its holder's, as last heard."""
    return {
        peers[rank].state.version if piece.frozen_version is None else piece.frozen_version
        for rank, piece in replicas
    }


def is_live(names: Iterable[str], holders: Callable[[str], Holders]) -> bool:
    """Whether any piece of the names changes with its holder's updates."""
    return any(r.piece.frozen_version is None for n in names for r in holders(n).everyone())


def source_key(source: str | View, holders: Callable[[str], Holders]) -> Hashable:
    """Equal for names or views that are known to be the same memory on every rank."""
    if isinstance(source, View):
        parts = ((source_key(p.info.name, holders), p.spans, p.origin) for p in source.parts)
        return source.shape, *parts
    places = {
        (_address(p), rank, p.info[1:], p.box, p.strides, p.conj, p.neg, p.frozen_version)
        for rank, p in holders(source).everyone()
        if p.box.volume
    }
    return frozenset(places) if places and all(place[0] for place in places) else source


def _address(piece: Piece) -> int:
    """0 if unknown. A piece on a device has only its storage's, which is its own if it fills it."""
    size = ITEMSIZE.get(piece.info.dtype, 0)
    extent = Strided(0, piece.box.length, piece.strides, 1).extent * size
    return piece.address or (piece.guard.address if piece.guard.nbytes == extent else 0)

"""Decides which rank writes what. Pure, with no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from spaces_protos.boxes import Box, Shape, carve

# For each rank that could write a tensor, the disjoint boxes of it that the rank holds.
Offers = Mapping[int, Sequence[Box]]
# Tiles a tensor with boxes, each with its writer. It is given each rank's bytes so far.
Policy = Callable[[Shape, Offers, Counter[int]], list[tuple[int, Box]]]


def majority(shape: Shape, offers: Offers, load: Counter[int]) -> list[tuple[int, Box]]:
    """The rank that holds the most writes it all. Ties go by load, then by rank."""
    held = {rank: sum(box.volume for box in boxes) for rank, boxes in offers.items()}
    return [(min(held, key=lambda rank: (-held[rank], load[rank], rank)), Box.whole(shape))]


def in_place(shape: Shape, offers: Offers, load: Counter[int]) -> list[tuple[int, Box]]:
    """Each box is written by its least loaded holder. What nobody offers goes by majority."""
    replicas: dict[Box, list[int]] = {}
    for rank, boxes in offers.items():
        for box in boxes:
            replicas.setdefault(box, []).append(rank)
    writes, left = [], [Box.whole(shape)]
    for box in sorted(replicas):
        taken, left = carve(left, box)
        writer = min(replicas[box], key=lambda rank: (load[rank], rank))
        writes += [(writer, part) for part in taken]
    return writes + [(majority(shape, offers, load)[0][0], box) for box in left]


POLICIES: dict[str, Policy] = {"majority": majority, "in_place": in_place}

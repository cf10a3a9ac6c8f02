"""Draws who holds which part of a tensor. The drawings read the same without colour."""

from __future__ import annotations

import string
from collections.abc import Mapping
from itertools import accumulate, pairwise

from rich.text import Text

from spaces_client.lookup import Coverage
from spaces_core.geometry.boxes import Box

_COLOURS = ("cyan", "yellow", "magenta", "green", "blue", "bright_cyan", "bright_yellow")
_GLYPHS = string.digits + string.ascii_letters
_WIDTH, _HEIGHT, _MAX_HEIGHT = 48, 8, 32

HOLE = Text(".", "bold red")
REPLICATED = Text("*", "black on white")


def swatch(rank: int, width: int = 1) -> Text:
    return Text(_GLYPHS[rank % len(_GLYPHS)] * width, f"black on {_COLOURS[rank % len(_COLOURS)]}")


def share_bar(shares: Mapping[int, float], width: int) -> Text:
    """A bar in which each rank has a stretch as long as its share."""
    total = sum(shares.values())
    ends = [round(width * end / total) for end in accumulate(shares.values())]
    return Text.assemble(
        *(swatch(rank, end - start) for rank, start, end in zip(shares, [0, *ends], ends))
    )


def draw(coverage: Coverage) -> list[Text]:
    """A map along the two dimensions that are cut most. A cell with any hole shows the hole."""
    shape = coverage.view.shape
    if not coverage.view.numel:
        return []
    holes = coverage.holes()
    boxes = [*holes, *(box for own in coverage.boxes.values() for box in own)]
    cuts = [len({box.offset[dim] for box in boxes}) for dim in range(len(shape))]
    dims = sorted(sorted(range(len(shape)), key=lambda d: (-cuts[d], shape[d] == 1))[:2])
    rows = [Box.whole(shape)]
    if len(dims) == 2:
        rows = _split(rows[0], dims[0], min(max(_HEIGHT, 2 * cuts[dims[0]]), _MAX_HEIGHT))
    labels = [
        f"{row.offset[dims[0]]}:{row.offset[dims[0]] + row.length[dims[0]]} " if dims[1:] else ""
        for row in rows
    ]
    margin, lines = 2 + max(map(len, labels)), []
    for row, label in zip(rows, labels):
        cells = _split(row, dims[-1], _WIDTH) if dims else [row]
        glyphs = [_glyph(cell, coverage, holes) for cell in cells]
        wide = min(_WIDTH // len(cells), 3)
        line = (glyph for glyph in glyphs for _ in range(wide))
        lines.append(Text.assemble((label.rjust(margin), "dim"), *line))
    if dims:
        down = f"dim {dims[0]} down, " if len(dims) == 2 else ""
        lines.append(Text(f"{' ' * margin}{down}dim {dims[-1]} across", "dim"))
    return lines


def _split(box: Box, dim: int, parts: int) -> list[Box]:
    size = box.length[dim]
    edges = sorted({size * part // parts for part in range(parts + 1)})
    return [box.with_range(dim, low, high - low) for low, high in pairwise(edges)]


def _glyph(cell: Box, coverage: Coverage, holes: list[Box]) -> Text:
    if any(cell.intersect(hole) for hole in holes):
        return HOLE
    held = {
        rank: sum(common.volume for box in boxes if (common := cell.intersect(box)))
        for rank, boxes in coverage.boxes.items()
    }
    most = max(held, key=held.__getitem__)
    everywhere = len(held) > 1 and min(held.values()) == cell.volume
    return REPLICATED if everywhere else swatch(most)

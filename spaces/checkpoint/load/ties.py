"""Keeps a load from writing two different things into memory that two keys share."""

from __future__ import annotations

from collections.abc import Sequence

from spaces.adapters.overlap import check_agree, overlapping, placement
from spaces.sources.base import Copy, Source
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import allocate, part_of

_COMPARED_BYTES = 8 << 20


def without_repeats(source: Source, copies: Sequence[tuple[str, Copy]]) -> list[Copy]:
    """One copy for each tensor. Each comes with the state's key, which an error names.

    Tensors that were tied when they were saved, and are tied now, need no comparison.
    """
    unique = list(
        {
            (source.place_of(copy.key, copy.chunk), copy.box, placement(copy.target)): (key, copy)
            for key, copy in copies
        }.values()
    )
    repeats: set[int] = set()
    for group in overlapping([copy.target for _, copy in unique]):
        keys, members = zip(*(unique[index] for index in group))
        first = members[0].target
        if any(placement(copy.target) != placement(first) for copy in members):
            _compare(source, keys, members)
            continue
        repeats.update(group[1:])
        limit = _COMPARED_BYTES // first.itemsize if source.reads_parts else first.numel()
        for block in blocks(tuple(first.shape), lambda box: box.volume <= limit):  # noqa: B023
            _compare(source, keys, [_part(copy, block) for copy in members])
    return [copy for index, (_, copy) in enumerate(unique) if index not in repeats]


def _part(copy: Copy, block: Box) -> Copy:
    box = Box(tuple(map(sum, zip(copy.box.offset, block.offset))), block.length)
    return copy._replace(box=box, target=part_of(copy.target, copy.box, box))


def _compare(source: Source, keys: Sequence[str], copies: Sequence[Copy]) -> None:
    values = [allocate(copy.box.length, copy.target.dtype) for copy in copies]
    source.read([copy._replace(target=value) for copy, value in zip(copies, values)])
    try:
        check_agree(keys, [copy.target for copy in copies], values)
    except LayoutError as error:
        raise LayoutError(
            f"{error} To untie a transformers model, build it with tie_word_embeddings=False."
        ) from None

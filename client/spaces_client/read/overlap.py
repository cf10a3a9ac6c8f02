"""Catches a read that would overwrite its own source."""

from collections.abc import Sequence

import numpy as np
import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_core.errors import LayoutError
from spaces_core.geometry.arrays import Ints, ints
from spaces_core.host.tensors import extent_of
from spaces_core.manifest import ADDRESS


def _measure(copy: CopyPattern) -> tuple[int, int, int, bool]:
    """A copy's source offset and extent, its target offset, and whether both ends lie alike."""
    source, target = copy.source, copy.target
    alike = all(n == 1 or a == b for n, a, b in zip(source.shape, source.strides, target.strides))
    return source.offset, source.extent, target.offset, copy.exact and alike


def check_no_overlap(
    own: Copies, records: Ints, tensors: Sequence[torch.Tensor], addresses: Ints
) -> None:
    """Refuse destinations that overlap this process's own sources, unless nothing would move."""
    offsets, extents, target_offsets, alike = own.each(_measure).T
    starts = records[ADDRESS, own.pieces] + offsets
    (moving,) = ((alike == 0) | (starts != addresses[own.dest_indices] + target_offsets)).nonzero()
    moving = moving[starts[moving].argsort()]
    starts, ends = starts[moving], starts[moving] + extents[moving]
    lengths = ints(list(map(extent_of, tensors)))
    # For each destination, the sources that start before its end, and how far those reach.
    before = starts.searchsorted(addresses + lengths)
    reach = np.maximum.accumulate(np.concatenate([[np.iinfo(np.int64).min], ends]))[before]
    for dest_index in ((reach > addresses) & (lengths > 0)).nonzero()[0]:
        name = own.name(moving[ends[: before[dest_index]].argmax()])
        raise LayoutError(
            f"A destination shares memory with {name!r}, which this read takes from this process, "
            "so it would overwrite its own source. Read into a new tensor."
        )

"""Bounded, reused buffers for memory that cannot move as it lies."""

import threading
from collections.abc import Iterator

import numpy as np

from spaces_core.boxes import Box, row_major
from spaces_core.strided import Runs, Strided, blocks
from spaces_core.system.iovec import MAX_VECTORS

STAGING_BYTES = 2 << 20
# Suits every dtype.
ALIGNMENT = 16
# One more remote vector costs about as much as copying this many unwanted bytes.
_READ_THROUGH = 4096


class Staging(threading.local):
    """One buffer for each thread that uses it."""

    def __init__(self) -> None:
        self.array = np.empty(STAGING_BYTES // ALIGNMENT, np.complex128).view(np.uint8)
        self.address: int = self.array.__array_interface__["data"][0]


def stageable_blocks(source: Strided, max_bytes: int = STAGING_BYTES) -> Iterator[Box]:
    """Blocks of `source` whose spans one call reads, and that pack into `max_bytes`."""

    def fits(box: Box) -> bool:
        block = source.block(box)
        spans = block.runs(_READ_THROUGH)
        return (
            block.nbytes <= max_bytes
            and spans.number <= MAX_VECTORS
            and spans.number * spans.size <= STAGING_BYTES
        )

    return blocks(source.shape, fits)


def spans_of(block: Strided) -> tuple[Runs, Strided]:
    """What to read for a block, short gaps included, and its layout in those bytes."""
    spans = block.runs(_READ_THROUGH)
    strides = row_major(spans.shape, spans.size) + block.strides[len(spans.shape) :]
    return spans, Strided(0, block.shape, strides, block.itemsize)

"""The system calls of the direct route. Their division is fixed, and their addresses follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import STEP_BYTES, Derived, ReadAttempt
from spaces_client.routes.staged import UnpackBatch, staged_bytes
from spaces_core.arrays import Ints
from spaces_core.manifest import ADDRESS
from spaces_core.system import libc
from spaces_core.system.iovec import (
    MAX_GAP,
    MAX_VECTORS,
    MIN_RUN,
    Ranges,
    Vectors,
)
from spaces_core.system.staging import STAGING_BYTES, spans_of

# A remote vector costs about fifteen local ones, so shorter runs are read with their gaps.
_MIN_REMOTE_RUN = 2048
# Takes the gaps between neighbours that are read along. Nothing reads it.
_waste = bytearray(MAX_GAP)
_WASTE_ADDRESS = libc.address_of(_waste)

# Copies from the process with this PID.
Step = Callable[[int, ReadAttempt], None]


def steps_of(copies: Copies) -> Iterator[Step]:
    if len(copies.patterns) > 1:
        copies = copies.sorted(copies.each(_needs_staging))
    for staged, some in copies.split(_needs_staging):
        if staged:
            yield from map(_staged, some.steps(_staged_cost, (STAGING_BYTES, MAX_VECTORS)))
        else:
            # The first copy of a step has no gap before it.
            limits = STEP_BYTES, MAX_VECTORS, MAX_VECTORS + 1
            yield from map(_vectored, some.steps(_vectored_cost, limits))


def _needs_staging(copy: CopyPattern) -> bool:
    source, target = copy.source, copy.target
    return not (copy.raw and source.has_runs_of(_MIN_REMOTE_RUN) and target.has_runs_of(MIN_RUN))


def _staged_cost(copy: CopyPattern) -> tuple[int, int]:
    spans, layout = spans_of(copy.source)
    return staged_bytes(max(layout.extent, layout.nbytes)), spans.number


def _staged(copies: Copies) -> Step:
    spans, layouts = zip(*(spans_of(pattern.source) for pattern in copies.patterns))
    batch, there = UnpackBatch(copies, layouts), Ranges.of(spans, copies.which)
    remote = Derived(lambda records: there.at(records[ADDRESS, copies.pieces]))

    def step(pid: int, attempt: ReadAttempt) -> None:
        libc.read_process(pid, batch.vectors(), remote.of(attempt.records))
        batch.unpack(attempt.tensors)

    return step


def _vectored_cost(copy: CopyPattern) -> tuple[int, int, int]:
    return copy.source.nbytes, copy.source.runs().number, copy.target.runs().number + 1


def _vectored(copies: Copies) -> Step:
    there = Ranges.of([pattern.source.runs() for pattern in copies.patterns], copies.which)
    here = Ranges.of([pattern.target.runs() for pattern in copies.patterns], copies.which)
    vectors = Derived(partial(_vectors, copies, there, here))

    def step(pid: int, attempt: ReadAttempt) -> None:
        local, remote = vectors.of(attempt.records)
        libc.read_process(pid, local.of(attempt.addresses), remote)

    return step


def _vectors(
    copies: Copies, there: Ranges, here: Ranges, records: Ints
) -> tuple[Derived[Vectors], Vectors]:
    """Copies that are neighbours in the owner's memory share a remote vector."""
    sources = records[ADDRESS, copies.pieces]
    if len(copies) == 1:
        return Derived(lambda addresses: here.at(addresses[copies.slots])), there.at(sources)
    starts = sources[there.items] + there.offsets
    gaps = starts[1:] - starts[:-1] - there.sizes[:-1]
    joins = (gaps >= 0) & (gaps <= MAX_GAP) & (there.items[1:] != there.items[:-1])
    gaps *= joins
    firsts = np.append(True, ~joins).nonzero()[0]
    remote = Vectors.of(starts[firsts], np.add.reduceat(there.sizes + np.append(gaps, 0), firsts))
    # Each gap gets a local vector of its own, before the first one of the copy that follows it.
    wasted = gaps.nonzero()[0]
    places = here.items.searchsorted(there.items[wasted + 1]) + np.arange(len(wasted))
    blank = np.zeros((len(here.items) + len(wasted), 2), np.int64)
    blank[places, 0], blank[places, 1] = _WASTE_ADDRESS, gaps[wasted]
    useful = (blank[:, 1] == 0).nonzero()[0]
    blank[useful, 1] = here.sizes

    def local(addresses: Ints) -> Vectors:
        array = blank.copy()
        array[useful, 0] = addresses[copies.slots[here.items]] + here.offsets
        return Vectors(array, remote.nbytes)

    return Derived(local), remote

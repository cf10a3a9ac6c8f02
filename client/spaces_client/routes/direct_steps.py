"""The system calls of the direct route. Their division is fixed, and their addresses follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import STEP_BYTES, IdentityCache, ReadAttempt
from spaces_client.routes.staged import UnpackBatch, spanned_cost
from spaces_core.device.staging import STAGING_BYTES, spans_of
from spaces_core.geometry.arrays import Ints
from spaces_core.host import libc
from spaces_core.host.iovec import (
    MAX_GAP,
    MAX_VECTORS,
    MIN_RUN,
    Ranges,
    Vectors,
)
from spaces_core.manifest import ADDRESS

# A remote vector costs about fifteen local ones, so shorter runs are read with their gaps.
_MIN_REMOTE_RUN = 2048
# Takes the gaps between neighbours that are read along. Nothing reads it.
_waste = bytearray(MAX_GAP)
_WASTE_ADDRESS = libc.address_of(_waste)

# Copies from the process with this PID, and gives how many of the tensors' bytes that were.
Step = Callable[[int, ReadAttempt], int]
# Likewise, given the records of the plan's pieces and the addresses of its destinations.
Call = Callable[[int, Ints, Ints], int]


def steps_of(copies: Copies) -> Iterator[Step]:
    if len(copies.patterns) > 1:
        copies = copies.sorted(copies.each(_needs_staging))
    for staged, some in copies.split(_needs_staging):
        if staged:
            yield from map(_staged, some.steps(spanned_cost, (STAGING_BYTES, MAX_VECTORS)))
        else:
            yield from (partial(_make, call) for call in vectored_calls(some))


def vectored_calls(copies: Copies, kept: int = 1) -> Iterator[Call]:
    """For copies that need no staging. Each call keeps its vectors for so many sets of records."""
    # The first copy of a step has no gap before it.
    limits = STEP_BYTES, MAX_VECTORS, MAX_VECTORS + 1
    return (_vectored(some, kept) for some in copies.steps(_vectored_cost, limits))


def _make(call: Call, pid: int, attempt: ReadAttempt) -> int:
    return call(pid, attempt.records, attempt.addresses)


def _needs_staging(copy: CopyPattern) -> bool:
    source, target = copy.source_runs, copy.target_runs
    return not (copy.raw and source.reach(_MIN_REMOTE_RUN) and target.reach(MIN_RUN))


def _staged(copies: Copies) -> Step:
    spans, layouts = zip(*(spans_of(pattern.source) for pattern in copies.patterns))
    batch, there = UnpackBatch(copies, layouts), Ranges.of(spans, copies.which)
    remote = IdentityCache(lambda records: there.at(records[ADDRESS, copies.pieces]))
    nbytes = copies.nbytes

    def step(pid: int, attempt: ReadAttempt) -> int:
        there = remote.of(attempt.records)
        batch.receive(lambda here: libc.read_process(pid, here, there), attempt)
        return nbytes

    return step


def _vectored_cost(copy: CopyPattern) -> tuple[int, int, int]:
    return copy.nbytes, copy.source_runs.number, copy.target_runs.number + 1


def _vectored(copies: Copies, kept: int) -> Call:
    there = Ranges.of([pattern.source_runs for pattern in copies.patterns], copies.which)
    here = Ranges.of([pattern.target_runs for pattern in copies.patterns], copies.which)
    local_of = None
    if len(copies) > 1:
        local_of = here.items.searchsorted(there.items)
        local_of[1:][there.items[1:] == there.items[:-1]] = 0
    there, here = there.of_items(copies.pieces), here.of_items(copies.dest_indices)
    vectors = IdentityCache(partial(_vectors, there, here, local_of), kept)
    nbytes = copies.nbytes

    def call(pid: int, records: Ints, addresses: Ints) -> int:
        local, remote = vectors.of(records)
        libc.read_process(pid, local.of(addresses), remote)
        return nbytes

    return call


def _vectors(
    there: Ranges, here: Ranges, local_of: Ints | None, records: Ints
) -> tuple[IdentityCache[Vectors], Vectors]:
    """Copies that are neighbours in the owner's memory share a remote vector.

    The gap between two gets a local vector of its own. For each remote run, `local_of` has the
    local run that begins the same copy, or 0 if it does not begin one.
    """
    if local_of is None:
        return IdentityCache(here.at), there.at(records[ADDRESS])
    starts = records[ADDRESS][there.items] + there.offsets
    ends, gaps = starts + there.sizes, starts.copy()
    gaps[1:] -= ends[:-1]
    # As unsigned numbers, negative gaps are too long.
    joins = (gaps.view(np.uint64) <= MAX_GAP) & (local_of > 0)
    (firsts,), (wasted,) = (~joins).nonzero(), (gaps * joins).nonzero()
    remote = Vectors.of(starts[firsts], np.maximum.reduceat(ends, firsts) - starts[firsts])
    blank = np.zeros((len(here.items) + len(wasted), 2), np.int64)
    blank[:, 0] = _WASTE_ADDRESS
    blank[local_of[wasted] + np.arange(len(wasted)), 1] = gaps[wasted]
    (useful,) = (blank[:, 1] == 0).nonzero()
    blank[useful, 1] = here.sizes

    def local(addresses: Ints) -> Vectors:
        array = blank.copy()
        array[useful, 0] = addresses[here.items] + here.offsets
        return Vectors(array, remote.nbytes)

    return IdentityCache(local), remote

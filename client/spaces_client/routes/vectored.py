"""Steps in which the kernel copies from a process's memory straight into the destinations."""

from __future__ import annotations

from functools import partial

import numpy as np

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.lowering import STEP_BYTES, IdentityCache
from spaces_core.geometry.arrays import Ints
from spaces_core.host import libc
from spaces_core.host.iovec import MAX_GAP, MAX_VECTORS, Ranges, Vectors
from spaces_core.manifest import ADDRESS

# Receives the gaps that are read along with their neighbours. Nothing reads it.
_waste = bytearray(MAX_GAP)
_WASTE_ADDRESS = libc.address_of(_waste)

# Each copy is charged a local vector for the gap before it, which a step's first copy never has.
VECTORED_BUDGET = STEP_BYTES, MAX_VECTORS, MAX_VECTORS + 1


def vectored_cost(pattern: CopyPattern) -> tuple[int, int, int]:
    """A copy's bytes, remote vectors and local vectors."""
    return pattern.nbytes, pattern.source_runs.number, pattern.target_runs.number + 1


class VectoredRead:
    """One call of process_vm_readv. It keeps its vectors for the last `kept` sets of records."""

    def __init__(self, copies: Copies, kept: int = 1) -> None:
        there = Ranges.of([pattern.source_runs for pattern in copies.patterns], copies.which)
        here = Ranges.of([pattern.target_runs for pattern in copies.patterns], copies.which)
        local_of = None
        if len(copies) > 1:
            local_of = here.items.searchsorted(there.items)
            local_of[1:][there.items[1:] == there.items[:-1]] = 0
        there, here = there.of_items(copies.pieces), here.of_items(copies.dest_indices)
        self._vectors = IdentityCache(partial(_vectors, there, here, local_of), kept)

    def __call__(self, pid: int, attempt: ReadAttempt, records: Ints | None = None) -> None:
        """Read the pieces at the addresses in `records`, which by default are the attempt's."""
        local, remote = self._vectors.of(attempt.records if records is None else records)
        libc.read_process(pid, local.of(attempt.addresses), remote)


def _vectors(
    there: Ranges, here: Ranges, local_of: Ints | None, records: Ints
) -> tuple[IdentityCache[Vectors], Vectors]:
    """Give the local vectors, as a function of the destinations' addresses, and the remote ones.

    Copies that are neighbours in the holder's memory share a remote vector, and the gap between two
    gets a local vector of its own. For each remote run, `local_of` has the local run that begins
    the same copy, or 0 if the remote run does not begin a copy.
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

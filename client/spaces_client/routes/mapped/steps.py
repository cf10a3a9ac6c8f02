"""The copies of the mapped route. Their division is fixed, and their addresses follow."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import STEP_BYTES, ReadAttempt
from spaces_client.routes.direct_steps import Call, vectored_calls
from spaces_client.routes.mapped.imports import HostImport, Import
from spaces_client.routes.pairs import pair_of
from spaces_core.device.copying import JOB_BYTES, Copier
from spaces_core.device.devices import CPU, has_driver
from spaces_core.dtypes import CARRIERS
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.strided import Strided
from spaces_core.host import libc
from spaces_core.host.memory import storage_at
from spaces_core.host.tensors import strided_view, torch_dtype
from spaces_core.manifest import ADDRESS

# Snapshots take turns in a few buffers, so their addresses come back.
ADDRESS_SETS_KEPT = 3
# The kernel copies many shorter runs in one call, and `memmove` a longer one faster.
_SHORT_RUN_BYTES = 128 << 10
_SHORT_RUN, _LONG_RUN = -3, -2


class Places(NamedTuple):
    """Where the plan's pieces lie in this process, for copies into some device."""

    # Only their addresses are filled in.
    records: Ints
    on_device: Ints


class Located(NamedTuple):
    places: Places
    imports: list[Import]
    # The bytes of each import. A copy holds them until it has ended.
    mapped: list[torch.Tensor]


Locate = Callable[[torch.device], Located]
# Gives how many bytes it has copied.
Step = Callable[[ReadAttempt, Locate], int]


def steps_of(copies: Copies) -> Iterator[Step]:
    copies = copies.sorted(copies.each(_way))
    for way, some in copies.split(_way):
        if way == _SHORT_RUN:
            yield from (
                partial(_by_kernel, call) for call in vectored_calls(some, ADDRESS_SETS_KEPT)
            )
            continue
        limit = STEP_BYTES if way < 0 else JOB_BYTES
        for part in some.steps(lambda pattern: (pattern.nbytes,), (limit,)):
            yield _runs(part) if way == _LONG_RUN else _Views(part)


def _way(copy: CopyPattern) -> int:
    """The destination's device, unless the copy is one run of bytes within host memory."""
    if not (copy.raw and copy.source_runs.number == copy.target_runs.number == 1):
        return copy.device
    return _SHORT_RUN if copy.nbytes <= _SHORT_RUN_BYTES and libc.can_read_self() else _LONG_RUN


def _by_kernel(call: Call, attempt: ReadAttempt, locate: Locate) -> int:
    """A process needs no right to read itself."""
    return call(os.getpid(), locate(CPU).places.records, attempt.addresses)


def _runs(copies: Copies) -> Step:
    there, here = copies.each(lambda pattern: (pattern.source.offset, pattern.target.offset)).T
    sizes = copies.sizes.tolist()

    def step(attempt: ReadAttempt, locate: Locate) -> int:
        targets = attempt.addresses[copies.dest_indices] + here
        sources = locate(CPU).places.records[ADDRESS, copies.pieces] + there
        for run in zip(targets.tolist(), sources.tolist(), sizes):
            libc.copy_memory(*run)
        return sum(sizes)

    return step


class _Views:
    """torch's copy between views. Those of exact copies keep no memory alive, so they are kept."""

    def __init__(self, copies: Copies) -> None:
        self._copies, self._exact = copies, all(pattern.exact for pattern in copies.patterns)
        self._kept: dict[bytes, Copier] = {}
        self._offsets, self._runs = copies.each(_source_run).T

    def __call__(self, attempt: ReadAttempt, locate: Locate) -> int:
        copies, device = self._copies, attempt.tensors[self._copies.dest_indices[0]].device
        (records, on_device), imports, mapped = locate(device)
        sources = records[ADDRESS, copies.pieces]
        for one in imports if has_driver(device) else ():
            if isinstance(one, HostImport):
                shifts = one.windows.pin(sources + self._offsets, self._runs, device, mapped)
                sources = sources + shifts
        ends = sources, on_device[copies.pieces], attempt.addresses[copies.dest_indices]
        if (copier := self._kept.get(key := np.concatenate(ends).tobytes())) is None:
            copier = self._build(attempt, device, *ends)
            if self._exact:
                self._kept = dict([*self._kept.items(), (key, copier)][-ADDRESS_SETS_KEPT:])
        attempt.pipeline.add(device, partial(_copy, copier, mapped, attempt.tensors))
        return copies.nbytes

    def _build(self, attempt: ReadAttempt, device: torch.device, *ends: Ints) -> Copier:
        copies, copier = self._copies, Copier()
        columns = (column.tolist() for column in (copies.which, copies.dest_indices, *ends))
        for which, dest_index, source, on_device, target in zip(*columns):
            pattern = copies.patterns[which]
            bits = _view_at(source, pattern.source, device if on_device else CPU)
            if pattern.exact:
                copier.add(_view_at(target, pattern.target, device), bits)
            else:
                copier.add(*pair_of(pattern, attempt.tensors[dest_index], bits))
        return copier


def _source_run(copy: CopyPattern) -> tuple[int, int]:
    """Where a source starts, and its length if it is one run, or else 0.

    torch packs any other source on the host first, so pinning that would gain nothing.
    """
    return copy.source.offset, copy.source.nbytes if copy.source_runs.number == 1 else 0


def _copy(copier: Copier, *memory: object) -> None:
    """A job holds its arguments, so both ends last even if the read has given up on it."""
    copier()


def _view_at(address: int, layout: Strided, device: torch.device) -> torch.Tensor:
    storage = storage_at(address + layout.offset, layout.extent, device)
    return strided_view(storage, layout._replace(offset=0), torch_dtype(CARRIERS[layout.itemsize]))

"""The steps of the mapped route, which copy out of the holder's memory as it is mapped here."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from spaces_client.plan.copies import Copies, CopyPattern
from spaces_client.routes.base import ReadAttempt
from spaces_client.routes.direct import (
    STAGED_BUDGET,
    VECTORED_BUDGET,
    StagedRead,
    VectoredRead,
    vectored_cost,
)
from spaces_client.routes.lowering import STEP_BYTES, Limit, torch_limits
from spaces_client.routes.mapped.imports import HostImport, Import
from spaces_client.routes.staged import pair_of, spanned_cost
from spaces_core.device.copying import Copier
from spaces_core.device.devices import CPU, has_driver
from spaces_core.dtypes import CARRIERS
from spaces_core.geometry.arrays import Ints
from spaces_core.geometry.strided import Strided
from spaces_core.host import libc
from spaces_core.host.memory import storage_at
from spaces_core.host.tensors import strided_view, torch_dtype
from spaces_core.manifest import ADDRESS

Value = TypeVar("Value")

# Snapshots take turns in a few buffers, so their addresses come back.
_ADDRESS_SETS_KEPT = 3
# The kernel copies many shorter runs in one call, and `memmove` copies a longer one faster.
_SHORT_RUN_BYTES = 128 << 10


class Located(NamedTuple):
    """Where the plan's pieces lie in this process, for copies into one device."""

    # Records in which only the addresses are filled in.
    records: Ints
    # For each piece, whether that address is on the device.
    on_device: Ints
    imports: list[Import]
    # The bytes of each import. A copy holds them until it has ended.
    mapped: list[torch.Tensor]


Locate = Callable[[torch.device], Located]
_Step = Callable[[Locate, ReadAttempt], None]


def remembering(known: dict[bytes, Value], key: bytes, value: Value) -> dict[bytes, Value]:
    """A new dict, as threads share the old one, with the values of the last few address sets."""
    return dict([*known.items(), (key, value)][-_ADDRESS_SETS_KEPT:])


def _is_one_run(pattern: CopyPattern) -> bool:
    return pattern.raw and pattern.source_runs.number == pattern.target_runs.number == 1


def _is_short_run(pattern: CopyPattern) -> bool:
    return pattern.nbytes <= _SHORT_RUN_BYTES and _is_one_run(pattern) and libc.can_read_self()


def _is_short_cast(pattern: CopyPattern) -> bool:
    """Whether a cast is so short that staging its bytes costs less than a view of its source."""
    is_cast = pattern.device < 0 and not pattern.exact
    return is_cast and pattern.source.extent <= _SHORT_RUN_BYTES and libc.can_read_self()


def _by_kernel(kind: type[VectoredRead | StagedRead], copies: Copies) -> _Step:
    """Have the kernel copy out of the mappings. A process needs no ptrace right to read itself."""
    read = kind(copies, _ADDRESS_SETS_KEPT)
    return lambda locate, attempt: read(os.getpid(), attempt, locate(CPU).records)


def _long_runs(copies: Copies) -> _Step:
    there, here = copies.each(lambda pattern: (pattern.source.offset, pattern.target.offset)).T
    sizes = copies.sizes.tolist()

    def step(locate: Locate, attempt: ReadAttempt) -> None:
        targets = attempt.addresses[copies.dest_indices] + here
        sources = locate(CPU).records[ADDRESS, copies.pieces] + there
        for run in zip(targets.tolist(), sources.tolist(), sizes):
            libc.copy_memory(*run)

    return step


class _ViewCopies:
    """torch copies between views. The views of exact copies keep no memory alive, so are cached."""

    def __init__(self, copies: Copies) -> None:
        self._copies, self._exact = copies, all(pattern.exact for pattern in copies.patterns)
        self._copiers: dict[bytes, Copier] = {}
        self._offsets, self._runs = copies.each(_source_run).T

    def __call__(self, locate: Locate, attempt: ReadAttempt) -> None:
        copies = self._copies
        device = attempt.tensors[copies.dest_indices[0]].device
        records, on_device, imports, mapped = locate(device)
        sources = records[ADDRESS, copies.pieces]
        if has_driver(device):
            for one in imports:
                if isinstance(one, HostImport):
                    starts = sources + self._offsets
                    sources = sources + one.page_lock(starts, self._runs, device, mapped)
        ends = sources, on_device[copies.pieces], attempt.addresses[copies.dest_indices]
        key = np.concatenate(ends).tobytes()
        copier = self._copiers.get(key)
        if copier is None:
            copier = self._build(attempt, device, *ends)
            if self._exact:
                self._copiers = remembering(self._copiers, key, copier)
        attempt.pipeline.add(device, partial(_copy, copier, mapped, attempt.tensors))

    def _build(self, attempt: ReadAttempt, device: torch.device, *ends: Ints) -> Copier:
        copier, columns = Copier(), (column.tolist() for column in ends)
        for (pattern, dest_index), source, on_device, target in zip(
            self._copies.listed(), *columns
        ):
            bits = _view_at(source, pattern.source, device if on_device else CPU)
            if pattern.exact:
                copier.add(_view_at(target, pattern.target, device), bits)
            else:
                copier.add(*pair_of(pattern, attempt.tensors[dest_index], bits))
        return copier


LIMITS: list[Limit[_Step]] = [
    Limit(partial(_by_kernel, VectoredRead), VECTORED_BUDGET, vectored_cost, _is_short_run),
    Limit(partial(_by_kernel, StagedRead), STAGED_BUDGET, spanned_cost, _is_short_cast),
    Limit(_long_runs, (STEP_BYTES,), takes=_is_one_run),
    *torch_limits(_ViewCopies),
]


def _source_run(pattern: CopyPattern) -> tuple[int, int]:
    """Where a source starts, and its length if it is one run, or else 0.

    torch packs any other source on the host first, so locking its pages would gain nothing.
    """
    return pattern.source.offset, pattern.source.nbytes if pattern.source_runs.number == 1 else 0


def _copy(copier: Copier, *memory: object) -> None:
    """A job holds its arguments, so both ends last even if the read has given up on the job."""
    copier()


def _view_at(address: int, layout: Strided, device: torch.device) -> torch.Tensor:
    storage = storage_at(address + layout.offset, layout.extent, device)
    return strided_view(storage, layout._replace(offset=0), torch_dtype(CARRIERS[layout.itemsize]))

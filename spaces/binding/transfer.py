"""Carries a binding out: one batch for the copies, and then the entries that depend on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from spaces.adapters.overlap import check_agree, placement
from spaces.binding.binding import Binding
from spaces.binding.computed import Computation, Computed, nbytes_of
from spaces.sources.source import Source
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.readable import Batch, Meter, targets
from spaces_core.device.copying import copy_all
from spaces_core.geometry.boxes import Box, row_major
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import allocate, part_of
from spaces_core.threads.operation import Operation

_COMPARED_BYTES = 8 << 20


class _PlanKey(tuple[Any, ...]):
    """Hashing thousands of views would take as long as copying them, so it is done once."""

    _hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = super().__hash__()
        return self._hash


class Transfer:
    """The batch that a binding needs, made once and used for any number of reads.

    Each method takes the target's plain tensors as they are now. Threads may share one.
    """

    def __init__(self, binding: Binding, agreeing: Sequence[int] | None = None) -> None:
        """Windows that overlap are read into buffers, and written only if their values agree.

        A caller that has run `compare_overlaps` passes its result, and then needs no buffers.
        """
        self.binding, target = binding, binding.target
        self._overlaps = binding.overlaps if agreeing is None else []
        copies = dict(binding.copies)
        for at in agreeing or ():
            del copies[at]
        # The windows that the batch fills. Each window's place in this list is its `dest_index`.
        self._windows = list(copies)
        layouts = [target.windows[at].layout for at in copies]
        self._dest_index = dict(zip(copies, range(len(copies))))
        self._buffers = {self._dest_index[at] for group in self._overlaps for at in group}
        for index in self._buffers:
            shape = copies[self._windows[index]].shape
            layouts[index] = TargetLayout(row_major(shape), layouts[index].itemsize, True)
        self._add_casts(layouts, copies)
        layouts += [TargetLayout((1,), 1, True)] * len(binding.values)
        self._key: Any = _PlanKey(((*copies.values(), *binding.values.values()), tuple(layouts)))
        # True if the destinations are simply the first of the target's tensors, in their order.
        self._is_direct = all(
            target.windows[at].inside is None and target.positions[at] == index
            for index, at in enumerate(copies)
        )

    def _add_casts(self, layouts: list[TargetLayout], views: Mapping[int, View]) -> None:
        """Change the layouts of those of the windows that have another dtype than their views."""
        target, casts = self.binding.target, self.binding.casts
        if casts:
            for index, (at, view) in enumerate(views.items()):
                if target.names[at] in casts:
                    dtype = target.leaves[target.names[at]].dtype
                    layouts[index] = targets.cast(layouts[index], view.dtype, dtype)

    def batch(self, tensors: list[torch.Tensor]) -> Batch:
        """The read of all copies. Its last destinations are new buffers for the plain values."""
        target, count = self.binding.target, len(self._windows)
        out = tensors[:count] if self._is_direct else target.open(self._windows, tensors)
        for index in self._buffers:
            out[index] = allocate(tuple(out[index].shape), out[index].dtype)
        for view in self.binding.values.values():
            out.append(allocate(view.shape, torch.uint8))
        batch = Batch((), (), new=False)
        batch.key, batch.tensors, batch.devices = self._key, out, target.devices
        batch.buffers = {*self._buffers, *range(count, len(out))}
        return batch

    def comparison(self, tensors: list[torch.Tensor]) -> tuple[Batch, list[int]]:
        """A batch of the very windows that copies fill, with no buffers, and their indices."""
        target, (key, windows) = self.binding.target, self._compared
        # A batch of new tensors is not marked as written, and may overlap its sources.
        batch = Batch((), (), new=True)
        batch.key, batch.tensors, batch.devices = key, target.open(windows, tensors), target.devices
        return batch, windows

    @cached_property
    def _compared(self) -> tuple[Any, list[int]]:
        copies, repeats = self.binding.copies, self.binding.repeats
        views = copies | {at: copies[same] for at, same in repeats.items()}
        layouts = [self.binding.target.windows[at].layout for at in views]
        self._add_casts(layouts, views)
        return _PlanKey((tuple(views.values()), tuple(layouts))), list(views)

    def read_pinned(
        self,
        batch: Batch,
        tensors: list[torch.Tensor],
        functions: Mapping[str, Computed],
        op: Operation,
        meter: Meter,
        pin: Source,
    ) -> Source:
        """Read the batch, and fill the computed entries, at the version of the pin."""
        binding = self.binding
        meter.start_over()
        meter.bytes_ahead = sum(map(nbytes_of, binding.inputs))
        pin.fill(batch, op, meter=meter, once=bool(binding.computed))
        computation = Computation(binding.target, tensors, functions, binding.cast)
        computation.run(binding.computed, pin, op, meter)
        return pin

    def finish(self, batch: Batch, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Once the batch has been read, fill the windows that repeat or overlap others.

        Returns the bytes of each plain value.
        """
        target, repeats = self.binding.target, self.binding.repeats
        if repeats:
            values = [batch.tensors[self._dest_index[at]] for at in repeats.values()]
            _write(target.open(repeats, tensors), values)
        for group in self._overlaps:
            out = target.open(group, tensors)
            values = [batch.tensors[self._dest_index[at]] for at in group]
            check_agree([target.names[at] for at in group], out, values)
            _write(out, values)
        return dict(zip(self.binding.values, batch.tensors[len(self._windows) :]))


def _write(out: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    targets.mark_written(out)
    copy_all(zip(out, values))


def compare_overlaps(binding: Binding, tensors: list[torch.Tensor], pin: Source) -> list[int]:
    """Raise if windows that share memory would get different values. It writes nothing.

    Tied windows are compared a block at a time. Returns those that then need not be read again.
    """
    agreeing: list[int] = []
    for group in binding.overlaps:
        names = [binding.target.names[at] for at in group]
        views, out = [binding.copies[at] for at in group], binding.target.open(group, tensors)
        steps = [(views, out)]
        if len(set(map(placement, out))) == 1:
            agreeing += group[1:]
            whole = Box.whole(views[0].shape)
            limit = _COMPARED_BYTES // out[0].itemsize if pin.reads_parts else whole.volume
            steps = [
                ([view.crop(box) for view in views], [part_of(one, whole, box) for one in out])
                for box in blocks(whole.length, lambda box: box.volume <= limit)  # noqa: B023
            ]
        for parts, places in steps:
            values = [allocate(tuple(place.shape), place.dtype) for place in places]
            check_agree(names, places, pin.read(parts, values))
    return agreeing

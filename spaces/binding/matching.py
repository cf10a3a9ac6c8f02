"""Matches a pull's target with its sources, and remembers the binding for the next such pull."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

import torch

from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.overlap import check_agree
from spaces.binding.target import Origin, PullSpec, PullTarget, paced
from spaces_client.directory.directory import Directory
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.engine import Batch
from spaces_core.device.copying import copy_all
from spaces_core.faults import fault_point
from spaces_core.geometry.boxes import row_major
from spaces_core.host.tensors import allocate, torch_dtype
from spaces_core.manifest import TensorInfo

# Enough for a process that takes turns between a few models, or between two buffers for each.
_BINDINGS_KEPT = 8


class _PlanKey(tuple[Any, ...]):
    """Hashing thousands of views would take as long as copying them, so it is done once."""

    _hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = super().__hash__()
        return self._hash


class PullBinding:
    """A target together with sources that fit it.

    Threads may share one: what it notes of the directory changes in single steps, and the rest
    never does.
    """

    def __init__(
        self,
        target: PullTarget,
        chosen: dict[str, Origin],
        infos: list[TensorInfo],
        step: Callable[[], None],
    ) -> None:
        """`step` is called now and then, and may raise."""
        fault_point("pull.bind")
        self.target, self._infos = target, infos
        self._skipped = target.origins.keys() - chosen.keys()
        known = {info.name: info for info in infos}
        sources = {name: known[o] if isinstance(o, str) else o for name, o in chosen.items()}
        target.check(sources)
        # The target's windows that are read, in the order of the batch.
        self._windows = [at for at, name in enumerate(target.names) if name in chosen]
        # Windows that overlap are read into buffers, and only written if their values agree.
        groups = ([at for at in group if target.names[at] in chosen] for group in target.overlaps)
        self._overlaps = [group for group in groups if len(group) > 1]
        buffered = {at for group in self._overlaps for at in group}
        views: list[View] = []
        layouts: list[TargetLayout] = []
        # Windows that ask for what an earlier one gets, each with that one's place in the batch.
        self._repeats: dict[int, int] = {}
        slots: dict[tuple[View, torch.dtype], int] = {}
        for at in paced(self._windows, step):
            name, (box, layout, _, _) = target.names[at], target.windows[at]
            source = sources[name]
            if at in buffered:
                layout = TargetLayout(row_major(box.length), layout.itemsize, True)
            if target.held[name].dtype is not torch_dtype(source.dtype):
                layout = targets.cast(layout, source.dtype, target.held[name].dtype)
            view = source.crop(box) if isinstance(source, View) else View.of_box(source, box)
            if target.spec.origins is not None and at not in buffered:
                first = slots.setdefault((view, target.held[name].dtype), len(views))
                if first != len(views):
                    self._repeats[at] = first
                    continue
            views.append(view)
            layouts.append(layout)
        self._windows = [at for at in self._windows if at not in self._repeats]
        self._buffers = {at: bisect_left(self._windows, at) for at in buffered}
        self._values = {name: prod(sources[name].shape) for name in target.spec.values}
        for source in map(sources.__getitem__, self._values):
            views.append(source if isinstance(source, View) else View.whole(source))
            layouts.append(TargetLayout((1,), 1, True))
        self._key: Any = _PlanKey((tuple(views), tuple(layouts)))
        # The floats that go into integers.
        self.truncated = [
            f"{name!r} (torch.{source.dtype} into {held.dtype})"
            for name, source in (sources.items() if target.spec.cast else ())
            if (held := target.held.get(name)) and _truncates(torch_dtype(source.dtype), held.dtype)
        ]
        self._as_they_are = all(
            target.windows[at].inside is None and target.positions[at] == slot
            for slot, at in enumerate(self._windows)
        )
        # What was true at a number of the directory's layout, and of its revision.
        self._described = self._tied = -1
        self._unused: tuple[int, list[str]] = -1, []

    @property
    def skips_ties(self) -> bool:
        """Whether it skips tied names, by what was known of their sources."""
        return bool(self._skipped)

    def ties_hold(self, directory: Directory) -> bool:
        """Whether the skipped names still have no source of their own."""
        current = self.is_current(directory)
        return current or len(self.target.skipped(directory)) >= len(self._skipped)

    def is_current(self, directory: Directory) -> bool:
        """Whether the sources are, as far as is known, those that it was made for."""
        layout, revision = directory.layout, directory.revision
        if self._tied != revision and self.target.skipped(directory) != self._skipped:
            return False
        if self._described != layout and any(
            info[1:] not in directory.holders(info.name).sharding.claims for info in self._infos
        ):
            return False
        self._described, self._tied = layout, revision
        return True

    def batch(self, tensors: list[torch.Tensor]) -> tuple[Batch, dict[str, torch.Tensor]]:
        """The read into a target's tensors, and the buffers that take its plain values."""
        windows = self._windows
        opened = (
            tensors[: len(windows)] if self._as_they_are else self.target.open(windows, tensors)
        )
        for slot in self._buffers.values():
            opened[slot] = allocate(tuple(opened[slot].shape), opened[slot].dtype)
        packed = {name: allocate((n,), torch.uint8) for name, n in self._values.items()}
        batch = Batch((), (), new=False)
        batch.key, batch.tensors = self._key, [*opened, *packed.values()]
        batch.devices, batch.is_pull = self.target.devices, True
        batch.buffers = {*self._buffers.values(), *range(len(opened), len(batch.tensors))}
        return batch, packed

    def write_rest(self, tensors: list[torch.Tensor], batch: Batch) -> None:
        """Once the batch has been read, fill the windows that repeat others or overlap them."""
        if self._repeats:
            targets.mark_written(opened := self.target.open(self._repeats, tensors))
            copy_all(zip(opened, map(batch.tensors.__getitem__, self._repeats.values())))
        for group in self._overlaps:
            opened = self.target.open(group, tensors)
            values = [batch.tensors[self._buffers[at]] for at in group]
            check_agree([self.target.names[at] for at in group], opened, values)
            targets.mark_written(opened)
            copy_all(zip(opened, values))

    def unused(self, directory: Directory) -> list[str]:
        (seen, names), layout = self._unused, directory.layout
        if seen != layout:
            others = directory.known_names().difference(_names_in(self.target.origins.values()))
            names = sorted(name for name in others if name.startswith(self.target.spec.prefix))
            self._unused = layout, names
        return list(names)


def _names_in(origins: Iterable[Origin]) -> Iterator[str]:
    for origin in origins:
        if isinstance(origin, str):
            yield origin
        else:
            yield from (part.info.name for part in origin.parts)


def _truncates(source: torch.dtype, target: torch.dtype) -> bool:
    fractional = [dtype.is_floating_point or dtype.is_complex for dtype in (source, target)]
    return fractional == [True, False]


class BindingCache:
    """A reader's latest bindings. The list is replaced, never changed, so it needs no lock."""

    def __init__(self) -> None:
        self._recent: list[PullBinding] = []

    def find(self, spec: PullSpec, pointers: TensorPointers) -> PullBinding | None:
        for binding in self._recent:
            if binding.target.spec == spec and binding.target.fingerprint.fits(pointers):
                return binding
        return None

    def keep(self, binding: PullBinding) -> None:
        others = (other for other in self._recent if other.target is not binding.target)
        self._recent = [binding, *others][:_BINDINGS_KEPT]

"""Matches a pull's target with its sources, and remembers the binding for the next such pull."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.overlap import check_agree
from spaces.read.target import Origin, PullSpec, PullTarget, Window
from spaces_client.locate.directory import Directory
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.engine import Batch
from spaces_core.boxes import row_major
from spaces_core.faults import fault_point
from spaces_core.manifest import TensorInfo
from spaces_core.system.tensors import allocate, await_kernels, copy_bits, torch_dtype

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

    Threads may share one: `_current` and `_unused` change in one step, and the rest never does.
    """

    def __init__(
        self,
        target: PullTarget,
        chosen: dict[str, Origin],
        infos: list[TensorInfo],
        step: Callable[[], None],
    ) -> None:
        """`step` is called for each source, and may raise."""
        fault_point("pull.bind")
        self.target, self._chosen, self._infos = target, chosen, infos
        known, sources = {info.name: info for info in infos}, {}
        for name, origin in chosen.items():
            step()
            sources[name] = View.whole(known[origin]) if isinstance(origin, str) else origin
        target.check(sources)
        # Windows that overlap are read into buffers, and only written if their values agree.
        groups = ([one for one in group if one[0] in chosen] for group in target.overlaps)
        self._overlaps = [group for group in groups if len(group) > 1]
        buffered = {window for group in self._overlaps for _, window in group}
        self._buffered: dict[Window, int] = {}
        self._windows: list[Window] = []
        self._values: dict[str, int] = {}
        # The floats that go into integers.
        self.truncated: list[str] = []
        views, layouts = [], []
        for name, source in sources.items():
            step()
            if (held := target.held.get(name)) is None:
                self._values[name] = source.numel
                views.append(source)
                layouts.append(TargetLayout((1,), 1, True))
                continue
            same = held.dtype is torch_dtype(source.dtype)
            if not same and _truncates(torch_dtype(source.dtype), held.dtype):
                self.truncated.append(f"{name!r} (torch.{source.dtype} into {held.dtype})")
            for window, layout in held.windows:
                if window in buffered:
                    self._buffered[window] = len(self._windows)
                    layout = TargetLayout(row_major(window.box.length), layout.itemsize, True)
                self._windows.append(window)
                views.append(source.crop(window.box))
                layouts.append(layout if same else layout._replace(raw=False))
        self._key: Any = _PlanKey((tuple(views), tuple(layouts)))
        self._simple = all(
            w.inside is None and w.position == i for i, w in enumerate(self._windows)
        )
        self._used = {name for origin in target.origins.values() for name in _names_in(origin)}
        # What was true at a number of the directory's layout.
        self._current = -1
        self._unused: tuple[int, list[str]] = -1, []

    @property
    def skips_ties(self) -> bool:
        """Whether it skips tied names, by what was known of their sources."""
        return len(self._chosen) < len(self.target.origins)

    def ties_hold(self, directory: Directory) -> bool:
        """Whether the skipped names still have no source of their own."""
        return self.is_current(directory) or len(self.target.choose(directory)) <= len(self._chosen)

    def is_current(self, directory: Directory) -> bool:
        """Whether the sources are, as far as is known, those that it was made for."""
        layout = directory.revision
        if self._current != layout:
            if self.target.choose(directory) != self._chosen or any(
                info not in directory.holders(info.name).claims for info in self._infos
            ):
                return False
            self._current = layout
        return True

    def batch(self, tensors: list[torch.Tensor]) -> tuple[Batch, dict[str, torch.Tensor]]:
        """The read into a target's tensors, and the buffers that take its plain values."""
        windows = self._windows
        opened = tensors[: len(windows)] if self._simple else [w.open(tensors) for w in windows]
        for slot in self._buffered.values():
            opened[slot] = allocate(tuple(opened[slot].shape), opened[slot].dtype)
        packed = {name: allocate((n,), torch.uint8) for name, n in self._values.items()}
        batch = Batch((), (), new=False)
        batch.key, batch.tensors = self._key, [*opened, *packed.values()]
        batch.devices = self.target.devices
        return batch, packed

    def write_overlaps(self, tensors: list[torch.Tensor], batch: Batch) -> None:
        """Once the batch has been read, move its buffers into the windows that overlap."""
        for group in self._overlaps:
            names, opened = zip(*((name, window.open(tensors)) for name, window in group))
            values = [batch.tensors[self._buffered[window]] for _, window in group]
            check_agree(names, opened, values)
            targets.mark_written(opened)
            for tensor, value in zip(opened, values):
                copy_bits(tensor, value)
            await_kernels(self.target.devices)

    def unused(self, directory: Directory) -> list[str]:
        (seen, names), layout = self._unused, directory.layout
        if seen != layout:
            others = directory.known_names() - self._used
            names = sorted(name for name in others if name.startswith(self.target.spec.prefix))
            self._unused = layout, names
        return list(names)


def _names_in(origin: Origin) -> list[str]:
    return [origin] if isinstance(origin, str) else [part.info.name for part in origin.parts]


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

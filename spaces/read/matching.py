"""Matches a pull's target with its sources, and remembers the binding for the next such pull.

A binding refers to the target's memory by position and layout only, so it keeps none of it alive.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers
from spaces.adapters.leaves import Leaf, localize, memory_key, split
from spaces_client.client import Client
from spaces_client.locate.directory import Directory
from spaces_client.plan.moves import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.read.engine import Batch
from spaces_client.runtime.operation import Operation
from spaces_core.boxes import Box, Shape
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import DtypeError, LayoutError
from spaces_core.faults import fault_point
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.system.tensors import allocate, devices_of, torch_dtype

# A whole tensor by its name, or a view.
Origin = str | View

LISTED = 8
# Enough for a process that takes turns between a few models, or between two buffers for each.
_BINDINGS_KEPT = 8


class PullSpec(NamedTuple):
    """All that a binding depends on in a call, apart from the tensors."""

    leaves: list[str]
    values: list[str]
    prefix: str
    # None if each name comes from itself, after the prefix.
    origins: dict[str, Origin] | None
    cast: bool


class _Window(NamedTuple):
    """A box of a leaf, inside the plain tensor at `position` among those of the target."""

    box: Box
    position: int
    # Its strides, and its offset from that tensor's. None if it is that tensor.
    inside: tuple[Shape, int] | None

    def open(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        tensor = tensors[self.position]
        if self.inside is None:
            return tensor
        strides, offset = self.inside
        return tensor.detach().as_strided(
            self.box.length, strides, tensor.storage_offset() + offset
        )


class _LocalLeaf(NamedTuple):
    """What this process holds of one leaf."""

    shape: Shape
    dtype: torch.dtype
    windows: list[tuple[_Window, TargetLayout]]


class _PlanKey(tuple[Any, ...]):
    """Hashing thousands of views would take as long as copying them, so it is done once."""

    _hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = super().__hash__()
        return self._hash


class PullTarget:
    """What this process holds of a target, and the source that each name asks for."""

    def __init__(
        self, spec: PullSpec, leaves: Mapping[str, Leaf], pointers: TensorPointers
    ) -> None:
        self.spec, self.fingerprint = spec, Fingerprint(pointers)
        self.devices = devices_of(pointers.tensors)
        names = [*spec.leaves, *spec.values]
        self.origins = spec.origins or {name: spec.prefix + name for name in names}
        self.held: dict[str, _LocalLeaf] = {}
        # The names of each piece of memory. Tied weights have several.
        ties: dict[Hashable, list[str]] = {}
        position = 0
        for name, leaf in leaves.items():
            held = self.held[name] = _local_leaf(name, leaf, position)
            position += len(split(leaf)[0])
            ties.setdefault(memory_key(leaf) if held.windows else id(leaf), []).append(name)
        self._ties = [*ties.values(), *([name] for name in spec.values)]

    def await_choice(self, client: Client, op: Operation) -> dict[str, Origin]:
        """`choose`, once every piece of tied memory has a source."""
        directory = client.directory
        for origin in self.origins.values():
            if isinstance(origin, str):
                check_name(origin)
        ties = [names for names in self._ties if len(names) > 1]

        def decided() -> bool:
            if all(self._pick(names, directory) for names in ties):
                return True
            client.locator.raise_refusal()
            return False

        directory.wait_for(decided, op, watching=directory.peers)
        return self.choose(directory)

    def choose(self, directory: Directory) -> dict[str, Origin]:
        """One name for each piece of memory, with its origin."""
        picked = (len(tie) > 1 and self._pick(tie, directory) for tie in self._ties)
        names = (name or tie[0] for name, tie in zip(picked, self._ties))
        return {name: self.origins[name] for name in names}

    def _pick(self, names: list[str], directory: Directory) -> str | None:
        """Of tied names, the last whose source exists: many sources leave out all but one."""
        for name in reversed(names):
            origin = self.origins[name]
            if not isinstance(origin, str) or directory.holders(origin).claims:
                return name
        return None

    def check(self, sources: Mapping[str, View]) -> None:
        """Raise for all the names that do not fit their sources."""
        advice = None if self.spec.cast else "Pass cast=True to convert the values."
        problems: list[LayoutError] = []
        for name, source in sources.items():
            held, label = self.held.get(name), f"The target {name!r}"
            if (held is None) != (source.dtype == VALUE):
                ours, theirs = (
                    ("a tensor", "a plain value") if held else ("a plain value", "a tensor")
                )
                message = f"{label} is {ours}, but its source is {theirs}."
                problems.append(DtypeError(f"{message} Make them agree, or map it to None."))
            elif held is not None:
                try:
                    targets.check_match(held.shape, held.dtype, source, label, advice)
                except LayoutError as problem:
                    problems.append(type(problem)(str(problem)))
        if problems:
            kind = DtypeError if all(isinstance(p, DtypeError) for p in problems) else LayoutError
            listed, more = " ".join(map(str, problems[:LISTED])), len(problems) - LISTED
            raise kind(f"{listed} And {more} more." if more > 0 else listed)


class PullBinding:
    """A target together with sources that fit it.

    Threads may share one: `_current` and `_unused` change in one step, and the rest never does.
    """

    def __init__(
        self, target: PullTarget, chosen: dict[str, Origin], infos: list[TensorInfo]
    ) -> None:
        fault_point("pull.bind")
        self.target, self._chosen, self._infos = target, chosen, infos
        known = {info.name: View.whole(info) for info in infos}
        sources = {n: known[o] if isinstance(o, str) else o for n, o in chosen.items()}
        target.check(sources)
        self._windows: list[_Window] = []
        self._values: dict[str, int] = {}
        views, layouts = [], []
        for name, source in sources.items():
            if (held := target.held.get(name)) is None:
                self._values[name] = source.numel
                views.append(source)
                layouts.append(TargetLayout((1,), 1, True))
                continue
            same = held.dtype is torch_dtype(source.dtype)
            for window, layout in held.windows:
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

    def is_current(self, directory: Directory) -> bool:
        """Whether the sources are, as far as is known, those that it was made for."""
        layout = directory.layout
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
        packed = {name: allocate((n,), torch.uint8) for name, n in self._values.items()}
        batch = Batch((), (), new=False)
        batch.key, batch.tensors = self._key, [*opened, *packed.values()]
        batch.devices = self.target.devices
        return batch, packed

    def unused(self, directory: Directory) -> list[str]:
        (seen, names), layout = self._unused, directory.layout
        if seen != layout:
            others = directory.known_names() - self._used
            names = sorted(name for name in others if name.startswith(self.target.spec.prefix))
            self._unused = layout, names
        return list(names)


def _names_in(origin: Origin) -> list[str]:
    return [origin] if isinstance(origin, str) else [part.info.name for part in origin.parts]


def _local_leaf(name: str, leaf: Leaf, first: int) -> _LocalLeaf:
    """`first` is the position of the leaf's first plain tensor among those of the target."""
    label = f"The target {name!r}"
    local, inner, windows = localize(leaf, label), split(leaf)[0], []
    for box, part in local.boxes:
        targets.check_writable(part, label)
        index = next((i for i, tensor in enumerate(inner) if tensor is part), 0)
        base = inner[index]
        offset = int(part.storage_offset() - base.storage_offset())
        whole = (part.shape, part.stride(), offset) == (base.shape, base.stride(), 0)
        window = _Window(box, first + index, None if whole else (part.stride(), offset))
        windows.append((window, targets.layout_of(part, View((), dtype_name(part.dtype), ()))))
    return _LocalLeaf(local.shape, local.dtype, windows)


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

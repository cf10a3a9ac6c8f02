"""What this process holds of a pull's target, and the sources that its names ask for.

It refers to the target's memory by position and layout only, so it keeps none of it alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers
from spaces.adapters.leaves import Leaf, localize, memory_key, split
from spaces.adapters.overlap import overlapping
from spaces_client.client import Client
from spaces_client.locate.directory import Directory
from spaces_client.locate.records import source_key
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_client.runtime.operation import Operation
from spaces_core.boxes import Box, Shape
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import DtypeError, LayoutError
from spaces_core.limits import check_name
from spaces_core.system.tensors import devices_of

# A whole tensor by its name, or a view.
Origin = str | View

LISTED = 8


class PullSpec(NamedTuple):
    """All that a binding depends on in a call, apart from the tensors."""

    leaves: list[str]
    values: list[str]
    prefix: str
    # None if each name comes from itself, after the prefix.
    origins: dict[str, Origin] | None
    cast: bool


class Window(NamedTuple):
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
    windows: list[tuple[Window, TargetLayout]]


class PullTarget:
    """What this process holds of a target, and the source that each name asks for."""

    def __init__(
        self,
        spec: PullSpec,
        leaves: Mapping[str, Leaf],
        pointers: TensorPointers,
        step: Callable[[], None],
    ) -> None:
        """`step` is called for each leaf, and may raise."""
        self.spec, self.fingerprint = spec, Fingerprint(pointers)
        self.devices = devices_of(pointers.tensors)
        names = [*spec.leaves, *spec.values]
        self.origins = spec.origins or {name: spec.prefix + name for name in names}
        self.held: dict[str, _LocalLeaf] = {}
        # The names of each piece of memory. Tied weights have several.
        ties: dict[Hashable, list[str]] = {}
        position = 0
        for name, leaf in leaves.items():
            step()
            held = self.held[name] = _local_leaf(name, leaf, position)
            position += len(split(leaf)[0])
            ties.setdefault(memory_key(leaf) if held.windows else id(leaf), []).append(name)
        self._ties = [*ties.values(), *([name] for name in spec.values)]
        self._tied = [tie for tie in self._ties if len(tie) > 1]
        windows = [(name, w) for name, held in self.held.items() for w, _ in held.windows]
        groups = overlapping([window.open(pointers.tensors) for _, window in windows])
        # The windows that have memory in common, each with the name of its leaf.
        self.overlaps = [[windows[index] for index in group] for group in groups]

    def await_choice(self, client: Client, op: Operation) -> dict[str, Origin]:
        """`choose`, once every piece of tied memory has a source."""
        directory = client.directory
        for origin in self.origins.values():
            if isinstance(origin, str):
                check_name(origin)

        def decided() -> bool:
            if all(self._pick(names, directory) for names in self._tied):
                return True
            client.locator.raise_refusal()
            return False

        directory.wait_for(decided, op, watching=directory.peers)
        return self.choose(directory)

    def choose(self, directory: Directory) -> dict[str, Origin]:
        """The names to read, with their origins: one for each piece of memory and each source."""
        picked = (self._pick(tie, directory) or tie[:1] if tie[1:] else tie for tie in self._ties)
        return {name: self.origins[name] for names in picked for name in names}

    def _pick(self, names: list[str], directory: Directory) -> list[str]:
        """Of tied names, one for each source that exists: many sources leave out all but one."""
        by_source: dict[Hashable, str] = {}
        for name in names:
            origin = self.origins[name]
            if not isinstance(origin, str) or directory.holders(origin).claims:
                by_source[source_key(origin, directory)] = name
        return list(by_source.values())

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
        window = Window(box, first + index, None if whole else (part.stride(), offset))
        windows.append((window, targets.layout_of(part, View((), dtype_name(part.dtype), ()))))
    return _LocalLeaf(local.shape, local.dtype, windows)

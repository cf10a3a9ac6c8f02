"""What this process holds of a pull's target, and the sources that its names ask for.

It refers to the target's memory by position and layout only, so it keeps none of it alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from spaces.adapters.buffers import BufferWatch
from spaces.adapters.fingerprint import Fingerprint, TensorPointers
from spaces.adapters.leaves import Leaf, localize, split
from spaces.adapters.overlap import overlapping
from spaces_client.client import Client
from spaces_client.directory.directory import Directory
from spaces_client.directory.records import source_key
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.read import targets
from spaces_core.device.devices import devices_of
from spaces_core.dtypes import VALUE, dtype_name
from spaces_core.errors import DtypeError, LayoutError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.tensors import has_memory
from spaces_core.limits import check_name
from spaces_core.manifest import TensorInfo
from spaces_core.threads.operation import Operation

# A whole tensor by its name, or a view.
Origin = str | View

Item = TypeVar("Item")

LISTED = 8
# So many leaves of known kinds take as long as one of the locator's steps.
_LEAVES_PER_STEP = 16


def paced(items: Iterable[Item], step: Callable[[], None]) -> Iterator[Item]:
    for count, item in enumerate(items):
        if not count % _LEAVES_PER_STEP:
            step()
        yield item


class PullSpec(NamedTuple):
    """All that a binding depends on in a call, apart from the tensors."""

    leaves: list[str]
    values: list[str]
    prefix: str
    # None if each name comes from itself, after the prefix.
    origins: dict[str, Origin] | None
    cast: bool


class Window(NamedTuple):
    """A box of a leaf, inside one of the leaf's plain tensors."""

    box: Box
    layout: TargetLayout
    # Which of those tensors.
    inner: int
    # Its strides, and its offset from that tensor's. None if it is that tensor.
    inside: tuple[Shape, int] | None

    def open(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.inside is None:
            return tensor
        strides, offset = self.inside
        return tensor.detach().as_strided(
            self.box.length, strides, tensor.storage_offset() + offset
        )


class _LocalLeaf(NamedTuple):
    """What this process holds of a leaf. Leaves that are laid out alike share one."""

    shape: Shape
    dtype: torch.dtype
    windows: list[Window]


class PullTarget:
    """What this process holds of a target, and the source that each name asks for."""

    def __init__(
        self,
        spec: PullSpec,
        leaves: Mapping[str, Leaf],
        pointers: TensorPointers,
        step: Callable[[], None],
    ) -> None:
        """`step` is called now and then, and may raise."""
        self.spec, self.fingerprint = spec, Fingerprint(pointers)
        self.devices = devices_of(pointers.tensors)
        # For a module's buffers that no source holds.
        self.buffers = BufferWatch()
        names = [*spec.leaves, *spec.values]
        self.origins = spec.origins or {name: spec.prefix + name for name in names}
        self.held: dict[str, _LocalLeaf] = {}
        # The windows of all leaves, with the name of each and the position of its plain tensor.
        self.windows: list[Window] = []
        self.names: list[str] = []
        self.positions: list[int] = []
        kinds: dict[Hashable, _LocalLeaf] = {}
        firsts: dict[Hashable, str] = {}
        ties: dict[str, list[str]] = {}
        layouts, position = self.fingerprint.layouts, 0
        for name, leaf in paced(leaves.items(), step):
            inner, place = split(leaf)
            kind = place, *layouts[position : position + len(inner)]
            if (held := kinds.get(kind)) is None or not all(map(has_memory, inner)):
                step()
                held = kinds[kind] = _local_leaf(name, leaf)
            self.held[name] = held
            for window in held.windows:
                self.windows.append(window)
                self.names.append(name)
                self.positions.append(position + window.inner)
            position += len(inner)
            memory = (id(held), *map(torch.Tensor.data_ptr, inner)) if held.windows else id(leaf)
            if (first := firsts.setdefault(memory, name)) is not name:
                ties.setdefault(first, [first]).append(name)
        # The names of each piece of memory that has several, as tied weights do.
        self._ties = list(ties.values())
        # Groups of the windows that have memory in common, by their places in `windows`.
        self.overlaps = overlapping(self.open(range(len(self.windows)), pointers.tensors))

    def open(self, windows: Iterable[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self.windows[at].open(tensors[self.positions[at]]) for at in windows]

    def await_choice(self, client: Client, op: Operation) -> dict[str, Origin]:
        """`choose`, once every piece of tied memory has a source."""
        directory = client.directory
        for origin in self.origins.values():
            if isinstance(origin, str):
                check_name(origin)

        tied = {name for names in self._ties for name in names}
        alone = [o for name, o in self.origins.items() if isinstance(o, str) and name not in tied]

        def missing() -> list[str]:
            names = [name for name in alone if not directory.holders(name).sharding.claims]
            firsts = (tie[0] for tie in self._ties if not self._pick(tie, directory))
            return list(dict.fromkeys(names + [str(self.origins[name]) for name in firsts]))

        client.locator.await_names(missing, op)
        return self.choose(directory)

    def choose(self, directory: Directory) -> dict[str, Origin]:
        """The names to read, with their origins: one for each piece of memory and each source."""
        skipped = self.skipped(directory)
        return {name: origin for name, origin in self.origins.items() if name not in skipped}

    def skipped(self, directory: Directory) -> set[str]:
        """The tied names that have no source of their own."""
        return {
            name
            for tie in self._ties
            for name in set(tie).difference(self._pick(tie, directory) or tie[:1])
        }

    def _pick(self, names: list[str], directory: Directory) -> list[str]:
        """Of tied names, one for each source that exists: many sources leave out all but one."""
        by_source: dict[Hashable, str] = {}
        for name in names:
            origin = self.origins[name]
            if not isinstance(origin, str) or directory.holders(origin).claims:
                by_source[source_key(origin, directory)] = name
        return list(by_source.values())

    def check(self, sources: Mapping[str, View | TensorInfo]) -> None:
        """Raise for all the names that do not fit their sources."""
        advice = None if self.spec.cast else "Pass cast=True to convert the values."
        problems: list[LayoutError] = []
        for name, source in sources.items():
            held = self.held.get(name)
            if held and held.shape == source.shape and dtype_name(held.dtype) == source.dtype:
                continue
            label = f"The target {name!r}"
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


def _local_leaf(name: str, leaf: Leaf) -> _LocalLeaf:
    label = f"The target {name!r}"
    local, inner, windows = localize(leaf, label), split(leaf)[0], []
    for box, part in local.boxes:
        targets.check_writable(part, label)
        index = next((i for i, tensor in enumerate(inner) if tensor is part), 0)
        base = inner[index]
        offset = int(part.storage_offset() - base.storage_offset())
        whole = (part.shape, part.stride(), offset) == (base.shape, base.stride(), 0)
        layout = targets.layout_of(part, View((), dtype_name(part.dtype), ()))
        windows.append(Window(box, layout, index, None if whole else (part.stride(), offset)))
    return _LocalLeaf(local.shape, local.dtype, windows)

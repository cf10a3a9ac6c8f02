"""What this process holds of the tensors that a pull or a load fills.

It refers to the target's memory by position and layout only, so it keeps none of it alive.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from spaces.adapters.fingerprint import Fingerprint, TensorPointers
from spaces.adapters.leaves import Leaf, localize, split
from spaces.adapters.overlap import overlapping, placement
from spaces_client.plan.copies import TargetLayout
from spaces_client.plan.views import View
from spaces_client.readable import targets
from spaces_core.device.devices import devices_of
from spaces_core.dtypes import dtype_name
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.host.tensors import has_memory

Item = TypeVar("Item")
# Called now and then during long work. It raises if the call was cancelled or is out of time.
Step = Callable[[], object]

# This many leaves of known kinds take as long as one of the locator's steps.
_LEAVES_PER_STEP = 16


def paced(items: Iterable[Item], step: Step) -> Iterator[Item]:
    for count, item in enumerate(items):
        if not count % _LEAVES_PER_STEP:
            step()
        yield item


class Window(NamedTuple):
    """A box of a leaf's global shape, and where it lies in one of the leaf's plain tensors."""

    box: Box
    layout: TargetLayout
    # The index of that tensor among the leaf's plain tensors.
    inner: int
    # The window's strides and its offset within that tensor, or None if it is the whole tensor.
    inside: tuple[Shape, int] | None

    def open(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.inside is None:
            return tensor
        strides, offset = self.inside
        return tensor.detach().as_strided(
            self.box.length, strides, tensor.storage_offset() + offset
        )


class LocalLeaf(NamedTuple):
    """What this process holds of a leaf. Leaves that are laid out alike share one."""

    shape: Shape
    dtype: torch.dtype
    windows: list[Window]


class LocalTarget:
    """The leaves of a target, cut into windows, and which of those share memory."""

    def __init__(
        self, leaves: Mapping[str, Leaf], pointers: TensorPointers, step: Step = int
    ) -> None:
        """`pointers` are those of the same leaves. It raises for one that cannot be written."""
        self.fingerprint = Fingerprint(pointers)
        self.devices = devices_of(pointers.tensors)
        self.leaves: dict[str, LocalLeaf] = {}
        # The windows of all leaves. The next two lists have an item for each window.
        self.windows: list[Window] = []
        self.names: list[str] = []
        # The index of the window's plain tensor in `pointers.tensors`.
        self.positions: list[int] = []
        kinds: dict[Hashable, LocalLeaf] = {}
        first_names: dict[Hashable, str] = {}
        ties: dict[str, list[str]] = {}
        layouts, position = self.fingerprint.layouts, 0
        for name, leaf in paced(leaves.items(), step):
            inner, place = split(leaf)
            kind = place, *layouts[position : position + len(inner)]
            local = kinds.get(kind)
            if local is None or not all(map(has_memory, inner)):
                step()
                local = kinds[kind] = _local_leaf(name, leaf)
            self.leaves[name] = local
            for window in local.windows:
                self.windows.append(window)
                self.names.append(name)
                self.positions.append(position + window.inner)
            position += len(inner)
            memory = (id(local), *map(torch.Tensor.data_ptr, inner)) if local.windows else id(leaf)
            first = first_names.setdefault(memory, name)
            if first is not name:
                ties.setdefault(first, [first]).append(name)
        # Groups of names that are the same values in the same memory, as tied weights are.
        self.ties = list(ties.values())
        # Groups of windows that have any memory in common, by their indices.
        self.overlaps = overlapping(self.open(range(len(self.windows)), pointers.tensors))

    def open(self, windows: Iterable[int], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The memory of these windows, given the target's plain tensors."""
        return [self.windows[at].open(tensors[self.positions[at]]) for at in windows]


def _local_leaf(name: str, leaf: Leaf) -> LocalLeaf:
    label = f"The target {name!r}"
    local, inner, windows = localize(leaf, label), split(leaf)[0], []
    # A leaf with several tensors may give new views of them at each call.
    indices = {placement(tensor): at for at, tensor in enumerate(inner)} if inner[1:] else {}
    for box, part in local.boxes:
        targets.check_writable(part, label)
        index = indices[placement(part)] if indices else 0
        base = inner[index]
        offset = int(part.storage_offset() - base.storage_offset())
        whole = (part.shape, part.stride(), offset) == (base.shape, base.stride(), 0)
        layout = targets.layout_of(part, View((), dtype_name(part.dtype), ()))
        windows.append(Window(box, layout, index, None if whole else (part.stride(), offset)))
    return LocalLeaf(local.shape, local.dtype, windows)

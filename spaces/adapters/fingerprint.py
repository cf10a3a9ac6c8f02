"""Tells quickly whether many leaves still have the memory and the layout that they had.

This runs at every update and every pull, so each step is one loop in C, through `map`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from spaces.adapters.leaves import PLAIN, Leaf, split, tensor_of
from spaces.adapters.overlap import placement

_PROBES = (Tensor.size, Tensor.stride, Tensor.is_conj, Tensor.is_neg, attrgetter("dtype", "device"))
# What torch raises for a tensor with no strided memory. `localize` later explains the problem.
_NOT_STRIDED = (RuntimeError, TypeError, ValueError)
# From this many tensors on, `quick_check` is worth making.
_GUARDED_FROM = 32


class TensorPointers:
    """The plain tensors behind some leaves, and where their memory is now."""

    def __init__(self, leaves: Collection[Any]) -> None:
        places: list[object] = []
        if PLAIN.issuperset(map(type, leaves)):
            self.tensors: list[Tensor] = list(leaves)
        else:
            self.tensors = []
            for leaf in leaves:
                inner, place = split(leaf)
                self.tensors += inner
                places.append(place)
        self.storage_ids: list[int] = []
        try:
            # An address alone proves nothing, as another storage may have been given freed memory.
            storages = list(map(Tensor.untyped_storage, self.tensors))
            sizes = list(map(UntypedStorage.nbytes, storages))
            addresses = list(map(Tensor.data_ptr, self.tensors))
            self.storage_ids = list(map(id, storages))
            self.memory: object = addresses, self.storage_ids, sizes, places
        except _NOT_STRIDED:
            self.memory = object()


class Fingerprint:
    """The memory and layouts that some tensors had.

    It keeps none alive, and threads may share it.
    """

    def __init__(self, pointers: TensorPointers) -> None:
        self._memory = pointers.memory
        # For each tensor, a key that is equal for those that are laid out alike.
        self.layouts = _layouts(pointers.tensors)
        self._guard: Callable[[list[Tensor]], bool] | None = None

    def fits(self, pointers: TensorPointers) -> bool:
        if pointers.memory != self._memory:
            return False
        if self._guard is not None and self._guard(pointers.tensors):
            return True
        # torch's guard also fails for harmless changes, such as one of requires_grad.
        if _layouts(pointers.tensors) != self.layouts:
            return False
        if len(pointers.tensors) >= _GUARDED_FROM:
            self._guard = quick_check(pointers.tensors)
        return True


def storage_key(leaf: Leaf) -> Hashable:
    """What a fingerprint compares, for a single leaf."""
    tensor = tensor_of(leaf)
    tensors, place = ([tensor], None) if type(tensor) in PLAIN else split(tensor)
    key: list[Hashable] = [place]
    try:
        for tensor in tensors:
            storage = tensor.untyped_storage()
            key += id(storage), storage.nbytes(), *placement(tensor)
    except _NOT_STRIDED:
        return object()
    return tuple(key)


def _layouts(tensors: list[Tensor]) -> list[Hashable]:
    shared: dict[Hashable, Hashable] = {}
    try:
        found = zip(*(map(probe, tensors) for probe in _PROBES))
        return [shared.setdefault(layout, layout) for layout in found]
    except _NOT_STRIDED:
        return [object() for _ in tensors]


def quick_check(tensors: list[Tensor]) -> Callable[[list[Tensor]], bool] | None:
    """A test that passes only for as many tensors as these, with the same layouts.

    It uses torch.compile's guards, which are several times faster than the probes. They are
    private, so the result is None if this torch does not have them.
    """
    # A guard fails if it meets one object twice, so it is shown each object only once.
    first: dict[int, int] = {}
    origins = [first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]
    distinct = list(first.values())
    try:
        guards = torch._C._dynamo.guards.TensorGuards(
            *(tensors[i] for i in distinct), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
    except (AttributeError, *_NOT_STRIDED):
        return None

    def check(now: list[Tensor]) -> bool:
        if len(distinct) < len(origins):
            if not all(map(is_, now, map(now.__getitem__, origins))):
                return False
            now = list(map(now.__getitem__, distinct))
        return guards.check(*now)

    return check

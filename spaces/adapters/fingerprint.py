"""Tells quickly whether many leaves still have the memory and the layout that they had."""

from __future__ import annotations

from collections.abc import Collection
from operator import attrgetter
from typing import Any

from torch import Tensor, UntypedStorage

from spaces.adapters.leaves import PLAIN, split

_PROBES = (
    Tensor.data_ptr,
    Tensor.size,
    Tensor.stride,
    Tensor.is_conj,
    Tensor.is_neg,
    attrgetter("dtype"),
)


def fingerprint(leaves: Collection[Any]) -> tuple[list[Tensor], object]:
    """The plain tensors behind the leaves, and a value that is equal while nothing has changed.

    The value keeps no memory alive. Each step is one loop in C, because this runs at every update
    and every pull.
    """
    layouts: list[object] = []
    if PLAIN.issuperset(map(type, leaves)):
        tensors = list(leaves)
    else:
        tensors = []
        for leaf in leaves:
            inner, layout = split(leaf)
            tensors += inner
            layouts.append(layout)
    try:
        # An address alone may be that of freed memory which another storage has been given.
        storages = list(map(Tensor.untyped_storage, tensors))
        sizes = list(map(UntypedStorage.nbytes, storages))
        probed = [list(map(probe, tensors)) for probe in _PROBES]
    except (RuntimeError, TypeError, ValueError):
        # Something has no strided memory, which `localize` will explain.
        return tensors, object()
    return tensors, (probed, list(map(id, storages)), sizes, layouts)

"""Finds targets that share memory, as tied weights do, and checks that their values agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np
import torch

from spaces_core.errors import LayoutError
from spaces_core.geometry.arrays import addresses_of, ints, stretches
from spaces_core.host.tensors import allocate, copy_bits, extent_of, same_bits


def placement(tensor: torch.Tensor) -> tuple[object, ...]:
    """A key that is equal for tensors that are the same values in the same memory."""
    place = tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()
    return *place, tensor.is_conj(), tensor.is_neg()


def _are_tied(tensors: Sequence[torch.Tensor]) -> bool:
    return len(set(map(placement, tensors))) == 1


def _neighbours(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """Groups of the positions of tensors on one device whose ranges of addresses overlap."""
    starts = addresses_of(list(map(torch.Tensor.data_ptr, tensors)))
    extents = ints(list(map(extent_of, tensors)))
    order = starts.argsort()
    order = order[extents[order] > 0]
    apart = starts[order][1:] >= np.maximum.accumulate((starts + extents)[order])[:-1]
    if apart.all():
        return
    for run in stretches(np.append(0, apart.cumsum())):
        if run.stop - run.start > 1:
            by_device: dict[torch.device, list[int]] = {}
            for index in sorted(order[run].tolist()):
                by_device.setdefault(tensors[index].device, []).append(index)
            yield from (group for group in by_device.values() if len(group) > 1)


def _model(tensors: Sequence[torch.Tensor], unit: int) -> list[torch.Tensor]:
    """Tensors of zeros that overlap as these tensors do, with one byte for each `unit` bytes."""
    low = min(tensor.data_ptr() for tensor in tensors)
    high = max(tensor.data_ptr() + extent_of(tensor) for tensor in tensors)
    memory = torch.zeros((high - low) // unit, dtype=torch.uint8, device="cpu")
    models = []
    for tensor in tensors:
        width = tensor.itemsize // unit
        strides = (*(stride * width for stride in tensor.stride()), 1)
        offset = (tensor.data_ptr() - low) // unit
        models.append(memory.as_strided((*tensor.shape, width), strides, offset))
    return models


def overlapping(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Groups of the positions of tensors that have elements in common with others."""
    groups = []
    for group in _neighbours(tensors):
        members = [tensors[index] for index in group]
        if not _are_tied(members):
            # Overlapping ranges are not enough: the columns of one matrix interleave, but share
            # nothing.
            counts = _model(members, gcd(*(n for t in members for n in (t.itemsize, t.data_ptr()))))
            for count in counts:
                count.add_(1).clamp_(max=2)
            group = [index for index, count in zip(group, counts) if count.max() > 1]
        if group:
            groups.append(group)
    return groups


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    if same_bits(one, other):
        return True
    # 0.0 equals -0.0, and one NaN another. torch cannot compare the narrowest floats.
    if one.itemsize < 2 or not (one.is_floating_point() or one.is_complex()):
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


def _conflict(
    targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> tuple[int, int] | None:
    """The positions of two targets that cannot both hold their values, or None."""
    if _are_tied(targets):
        return next(((0, i) for i, v in enumerate(values) if i and not _equal(values[0], v)), None)
    places = _model(targets, 1)
    data = [_bytes_in(target, value) for target, value in zip(targets, values)]

    def holds(i: int) -> bool:
        found, wanted = (
            part.reshape(-1).clone().view(values[i].dtype) for part in (places[i], data[i])
        )
        return _equal(found, wanted)

    for place, own in zip(places, data):
        place.copy_(own)
    for first in reversed(range(len(places))):
        if not holds(first):
            # All later targets were intact. So one that this write spoils had overwritten this one.
            places[first].copy_(data[first])
            return first, next((i for i in range(first + 1, len(places)) if not holds(i)), -1)
    return None


def _bytes_in(target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """The bytes that the target would hold for `value`, with a last dimension for an element's."""
    value = value.conj() if target.is_conj() else value
    stored = allocate(tuple(value.shape), value.dtype)
    copy_bits(stored, -value if target.is_neg() else value)
    return stored.view(-1).view(torch.uint8).view(*value.shape, value.itemsize)


def check_agree(
    names: Sequence[str], targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> None:
    """Raise unless overlapping targets can all hold their values, which are on the CPU."""
    pair = _conflict(targets, values)
    if pair is not None:
        raise LayoutError(
            f"{names[pair[0]]!r} and {names[pair[1]]!r} share memory here, as tied weights do, but "
            "their sources differ, so one would overwrite the other. Untie them, or leave one out."
        )

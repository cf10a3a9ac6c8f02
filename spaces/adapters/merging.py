"""Adds LoRA's updates to any box of a weight, a block at a time and on the weight's own device.

The arithmetic is PEFT's, with the same roundings in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import torch

from spaces.adapters.conversions import padding, windows
from spaces_client.plan.views import View
from spaces_core.device.copy_threads import Pipeline
from spaces_core.device.copying import Copier
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import part_of

# A block stays in the processor's cache. On a GPU it is larger, as each costs several launches.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 19, 1 << 22
# The weights whose factors are kept. A file may alternate between a layer's fused weights.
_FACTORS_KEPT = 4


class Update(NamedTuple):
    """What one adapter does to one tensor."""

    # "product" adds B @ A, "experts" adds one for each index of the first dimension, "bias" adds a
    # vector, and "rows" replaces some rows.
    kind: Literal["product", "experts", "bias", "rows"]
    # The keys of the factors A and B, or of the vector or the rows.
    keys: Sequence[str]
    scale: float = 1.0
    transposed: bool = False
    # Whether the update is rounded to the tensor's dtype before it is added.
    rounded: bool = False
    rows: Sequence[int] = ()


def fits(update: Update, shape: Sequence[int], factors: Sequence[Sequence[int]]) -> bool:
    """Whether an update whose factors have these shapes gives a tensor of `shape`."""
    shape, (a, *others) = tuple(shape), map(tuple, factors)
    if not isinstance(update.scale, float):
        return False
    if update.kind == "bias":
        return a == shape
    if update.kind == "rows":
        is_inside = all(type(row) is int and 0 <= row < shape[0] for row in update.rows)
        return is_inside and len(shape) == 2 and a == (len(update.rows), shape[1])
    (b,) = others
    product = (b[0], *a[1:])[:: -1 if update.transposed else 1]
    if math.prod(b[1:]) != a[0] or (len(a) != 2 and update.transposed):
        return False
    if update.kind == "experts":
        return len(shape) == 3 and product == shape[1:] and math.gcd(a[0], shape[0]) == shape[0]
    return update.kind == "product" and product == shape and len(shape) > 1


class Merge(NamedTuple):
    """A tensor of the merged model: the key of its base, and the updates to it in their order."""

    base: str
    updates: Sequence[Update] = ()

    @property
    def factors(self) -> list[str]:
        return [key for update in self.updates for key in update.keys]


class MergeJob(NamedTuple):
    """`base` holds a `box` of a tensor of `shape`, and `out` gets the merged values of that box."""

    out: torch.Tensor
    base: torch.Tensor
    box: Box
    shape: Shape
    updates: Sequence[Update]
    # The whole factors, by their keys.
    factors: Mapping[str, torch.Tensor]


def merge_all(jobs: Iterable[MergeJob]) -> None:
    """Carry out the jobs and wait for them. The kernels that use their tensors must have ended."""
    pipeline = Pipeline()

    def add_all() -> None:
        for job in jobs:
            pipeline.add(job.base.device, partial(merge_one, job))

    pipeline.run(add_all)


class MergingReader:
    """Reads boxes of a merged model, given a way to read boxes of the model with its adapters."""

    def __init__(
        self,
        merges: Mapping[str, Merge],
        shapes: Mapping[str, Shape],
        read: Callable[[Sequence[tuple[str, Box]]], Sequence[torch.Tensor]],
    ) -> None:
        self._merges, self._shapes, self._read = merges, shapes, read

        def factors_of(name: str) -> dict[str, torch.Tensor]:
            keys = merges[name].factors
            return dict(zip(keys, read([(key, Box.whole(shapes[key])) for key in keys])))

        self._factors_of = lru_cache(_FACTORS_KEPT)(factors_of)

    def fill_views(self, views: Sequence[tuple[View, torch.Tensor]]) -> None:
        """Fill each host tensor with that view of the merged model."""
        for view, out in views:
            if padding(view):
                out.zero_()
        wanted = [window for view, out in views for window in windows(view, out)]
        merges = [self._merges[name] for name, _, _ in wanted]
        bases = self._read([(merge.base, box) for merge, (_, box, _) in zip(merges, wanted)])
        merge_all(
            MergeJob(out, base, box, self._shapes[key], updates, self._factors_of(name))
            for (name, box, out), base, (key, updates) in zip(wanted, bases, merges)
        )


class _Term:
    """An update, ready to be applied to the blocks of one box."""

    def __init__(self, update: Update, job: MergeJob, dtype: torch.dtype) -> None:
        self._update, self._scale, self._box = update, update.scale, job.box
        given = [job.factors[key] for key in update.keys]
        roundings = [given[-1].dtype, job.base.dtype] if update.rounded else [given[-1].dtype]
        self._roundings = [one for one in roundings if one.itemsize < dtype.itemsize]
        spans = _slices(job.box)
        if update.kind == "rows":
            given = [given[0][:, spans[1]].to(job.base.dtype)]
        elif update.kind == "bias":
            given = [given[0][spans]]
        elif update.kind == "product":
            a, b = given[0], given[1].flatten(1)
            left, right = (a.T, b.T) if update.transposed else (b, a)
            given = [left[spans[0]], right[(slice(None), *spans[1:])]]
        else:
            a = given[0].unflatten(0, (job.shape[0], -1))
            b = given[1].unflatten(1, (-1, job.shape[0])).permute(2, 0, 1)
            left, right = (a.mT, b.mT) if update.transposed else (b, a)
            given = [left[spans[0], spans[1]], right[spans[0], :, spans[2]]]
        self._parts = [part.to(job.base.device, dtype).contiguous() for part in given]
        # A power of two can scale the small factor instead, with no change to the result.
        if update.kind != "rows" and abs(math.frexp(update.scale)[0]) == 0.5:
            self._parts[0], self._scale = self._parts[0] * update.scale, 1.0

    def apply(self, total: torch.Tensor, block: Box, delta: torch.Tensor) -> None:
        """Change `total`, which holds a `block` of the box. `delta` is scratch of that shape."""
        kind, spans, (left, *others) = self._update.kind, _slices(block), self._parts
        if kind == "rows":
            first = self._box.offset[0] + block.offset[0]
            for index, row in enumerate(self._update.rows):
                if first <= row < first + len(total):
                    total[row - first] = left[index, spans[1]]
            return
        if kind == "bias":
            delta.copy_(left[spans])
        elif kind == "product":
            right = others[0][(slice(None), *spans[1:])].flatten(1)
            torch.mm(left[spans[0]], right, out=delta.flatten(1))
        else:
            torch.bmm(left[spans[0], spans[1]], others[0][spans[0], :, spans[2]], out=delta)
        if self._scale != 1:
            delta.mul_(self._scale)
        for dtype in self._roundings:
            delta.copy_(delta.to(dtype))
        total.add_(delta)


def _slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + length) for start, length in zip(*box))


def merge_one(job: MergeJob) -> None:
    """Carry out a job on this thread and its stream. `out` may be `base`."""
    out, base = job.out, job.base
    if not job.updates or not job.box.volume:
        Copier([(out, base)])()
        return
    dtype, whole = torch.promote_types(base.dtype, torch.float32), Box.whole(job.box.length)
    limit = min(whole.volume, _HOST_ELEMENTS if base.is_cpu else _DEVICE_ELEMENTS)
    # Unlike `torch.inference_mode`, this guard cannot be left on by a Ctrl-C.
    with torch._C._InferenceMode(True):
        terms = [_Term(update, job, dtype) for update in job.updates]
        scratch = torch.empty((2, limit), dtype=dtype, device=base.device)
        for block in blocks(whole.length, lambda box: box.volume <= limit):
            total, delta = (half[: block.volume].view(block.length) for half in scratch)
            total.copy_(part_of(base, whole, block))
            for term in terms:
                term.apply(total, block, delta)
                # The last rounding comes with the copy, if that is to the same dtype.
                if base.dtype is not dtype and (term is not terms[-1] or out.dtype != base.dtype):
                    total.copy_(total.to(base.dtype))
            Copier([(part_of(out, whole, block), total)])()

"""Compares two tensors or views block by block, in bounded memory."""

from __future__ import annotations

import math
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from spaces.sources.source import Source
from spaces.sources.space import source_of
from spaces_client.client import batch_of
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, view_of
from spaces_core.dtypes import CARRIERS, dtype_name
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import check_dense, part_of, torch_dtype

BLOCK_ELEMENTS = 1 << 19
# A 64-bit integer that is a multiple of this number fits the 53 bits of a float64 exactly.
_EXACT_STEP = 1 << 11


@dataclass(frozen=True)
class Comparison:
    """How `a` differs from `b`.

    The errors are a - b, or its modulus for complex numbers. NaN counts as equal to NaN, and a NaN
    on one side alone makes the errors and the norm NaN.
    """

    # Whether all values are equal, whatever the two dtypes.
    equal: bool = True
    # Whether dtype and bytes are the same too, which tells 0.0 from -0.0 and one NaN from another.
    identical: bool = True
    numel: int = 0
    # How many elements differ, and the first of them in row-major order.
    differing: int = 0
    first_index: tuple[int, ...] | None = None
    min_error: float = 0.0
    max_error: float = 0.0
    # The Euclidean norm of the errors.
    norm: float = 0.0

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        if self.first_index is None:
            return "identical" if self.identical else "equal in value"
        return (
            f"{self.differing} of {self.numel} elements differ, first at {list(self.first_index)}; "
            f"errors from {self.min_error:.3g} to {self.max_error:.3g}, norm {self.norm:.3g}"
        )


def compare(
    a: torch.Tensor | RemoteTensor, b: torch.Tensor | RemoteTensor, timeout: float | None = None
) -> Comparison:
    """Compare two tensors or views of one shape, holding only a small block of each at a time.

    Any process may call it alone. The views may be of spaces or of open checkpoints. Each view is
    read at one version, and two live views of one space at the same one. `timeout` bounds each
    wait, and not the whole comparison.
    """
    first, second = _operand(a, "first", timeout), _operand(b, "second", timeout)
    shape, other = (
        tuple(one.views[0].shape if isinstance(one, _Remote) else one.shape)
        for one in (first, second)
    )
    if shape != other:
        raise LayoutError(
            f"compare got the shapes {list(shape)} and {list(other)}. Slice or permute one side so "
            "that they match."
        )
    operands = _grouped(first, second)
    # Most comparisons end before the next update, and need not delay it with a pin.
    with suppress(_OvertakenError):
        return _scan(operands, shape, timeout)
    try:
        return _scan_pinned(operands, shape, timeout)
    except BaseException as error:
        # An interrupt can skip an `__exit__`, and then the pin lasts as long as these frames do.
        traceback.clear_frames(error.__traceback__)
        raise


class _OvertakenError(Exception):
    """A holder published a new version between two blocks."""


class _Remote(NamedTuple):
    """Views that have to be read at one version."""

    source: Source
    views: list[View]
    is_live: bool


_Operand = torch.Tensor | _Remote


def _operand(given: torch.Tensor | RemoteTensor, position: str, timeout: float | None) -> _Operand:
    if not isinstance(given, RemoteTensor):
        check_dense(given, f"The {position} argument of compare")
        return given.detach()
    source = source_of(given)
    op = source.begin(timeout)
    views, catalog = [view_of(given, op)], source.catalog(op, fresh=False)
    catalog.await_whole(views, op)
    return _Remote(source, views, catalog.is_live(views))


def _grouped(first: _Operand, second: _Operand) -> list[_Operand]:
    """Two live views of one space change together, so they become one operand."""
    if isinstance(first, _Remote) and isinstance(second, _Remote):
        is_one_space = first.source.readable is second.source.readable
        if is_one_space and first.is_live and second.is_live:
            return [first._replace(views=first.views + second.views)]
    return [first, second]


def _scan_pinned(operands: list[_Operand], shape: Shape, timeout: float | None) -> Comparison:
    def pinned(operand: _Operand) -> _Operand:
        if isinstance(operand, torch.Tensor):
            return operand
        pin = operand.source.pin(operand.views, operand.source.begin(timeout))
        return operand._replace(source=pins.enter_context(pin))

    with ExitStack() as pins:
        return _scan(list(map(pinned, operands)), shape, timeout)


def _scan(operands: list[_Operand], shape: Shape, timeout: float | None) -> Comparison:
    whole, total = Box.whole(shape), Comparison()
    # The version of each remote operand's first block.
    versions: dict[int, int] = {}

    def read(index: int, box: Box) -> Sequence[torch.Tensor]:
        operand = operands[index]
        if isinstance(operand, torch.Tensor):
            return [part_of(operand, whole, box)]
        batch = batch_of([view.crop(box) for view in operand.views])
        version, _ = operand.source.fill(batch, operand.source.begin(timeout), once=True)
        if versions.setdefault(index, version) != version:
            raise _OvertakenError
        return batch.tensors

    for box in blocks(shape, lambda box: box.volume <= BLOCK_ELEMENTS) if all(shape) else [whole]:
        a, b = (_flat(block) for index in range(len(operands)) for block in read(index, box))
        found = _compare_block(a, b, box)
        total = _merge(total, found) if total.numel else found
    return total


def _flat(block: torch.Tensor) -> torch.Tensor:
    flat = block.cpu().resolve_conj().resolve_neg().contiguous()
    # A contiguous tensor of one element may still have any stride.
    return flat.as_strided((flat.numel(),), (1,))


def _compare_block(a: torch.Tensor, b: torch.Tensor, box: Box) -> Comparison:
    same = Comparison(numel=a.numel())
    carrier = torch_dtype(CARRIERS[min(a.itemsize, 8)])
    if a.dtype == b.dtype and (not a.numel() or torch.equal(a.view(carrier), b.view(carrier))):
        return same
    (a, a_rest), (b, b_rest) = _widen(a), _widen(b)
    if a.is_complex() or b.is_complex():
        a, b = a.to(torch.complex128), b.to(torch.complex128)
        real = _errors(a.real, b.real, a_rest - b_rest)
        errors = real.hypot(_errors(a.imag, b.imag, torch.zeros_like(real)))
    else:
        errors = _errors(a, b, a_rest - b_rest)
    differs = errors.numpy() != 0
    count = int(np.count_nonzero(differs))
    if not count:
        return replace(same, identical=False)
    first = np.unravel_index(int(differs.argmax()), box.length)
    low, high = map(float, errors.aminmax())
    # The errors are scaled first, so that their squares neither overflow nor vanish.
    norm = max(-low, high)
    if math.isfinite(norm):
        norm *= float(torch.linalg.vector_norm(errors.div_(norm)))
    index = tuple(int(i) + corner for i, corner in zip(first, box.offset))
    return Comparison(False, False, same.numel, count, index, low, high, norm)


def _errors(a: torch.Tensor, b: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    errors = (a - b).add_(rest)
    if errors.sum().isnan():
        # Two NaNs are alike, and so are two infinities of one sign, but their difference is NaN.
        errors.masked_fill_(((a == b) & (rest == 0)) | (a.isnan() & b.isnan()), 0)
    return errors


def _widen(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values in double precision, and the remainders of the integers that are too wide."""
    if values.dtype == torch.int64:
        rest = values.fmod(_EXACT_STEP)
        return (values - rest).double(), rest
    if values.dtype == torch.uint64:
        rest = values.view(torch.int64) & (_EXACT_STEP - 1)
        return (values.view(torch.int64) - rest).view(torch.uint64).double(), rest
    if dtype_name(values.dtype) == "float4_e2m1fn_x2":
        # torch cannot convert these pairs, so their bytes stand in for them.
        values = values.view(torch.uint8)
    wide = torch.complex128 if values.is_complex() else torch.float64
    return values.to(wide), torch.zeros((), dtype=torch.int64, device="cpu")


def _merge(before: Comparison, after: Comparison) -> Comparison:
    """Combine the results of two blocks. NumPy's minimum keeps a NaN, which `min` may drop."""
    norms = before.norm, after.norm
    return Comparison(
        before.equal and after.equal,
        before.identical and after.identical,
        before.numel + after.numel,
        before.differing + after.differing,
        after.first_index if before.equal else before.first_index,
        float(np.minimum(before.min_error, after.min_error)),
        float(np.maximum(before.max_error, after.max_error)),
        math.nan if any(map(math.isnan, norms)) else math.hypot(*norms),
    )

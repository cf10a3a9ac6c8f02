"""Compares two tensors or views block by block, in bounded memory."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from spaces_client.client import Client, Fetched
from spaces_client.directory.coverage import is_live
from spaces_client.plan.views import View
from spaces_client.tensor import RemoteTensor, client_of, view_of
from spaces_core.dtypes import CARRIERS, dtype_name
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.geometry.strided import blocks
from spaces_core.host.tensors import check_dense, part_of, torch_dtype

BLOCK_ELEMENTS = 1 << 19
# A multiple of this that fits 64 bits also fits the 53 bits of a float64.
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

    Each view is read at one version, and two live views of one space at the same one. `timeout`
    bounds each wait, not the whole comparison.
    """
    tensors: dict[int, torch.Tensor] = {}
    sources: dict[object, _ViewReader] = {}
    shapes = []
    for side, operand in enumerate((a, b)):
        if isinstance(operand, RemoteTensor):
            client = client_of(operand)
            view = view_of(operand, op := client.begin(timeout))
            client.locator.cover([view], op)
            live = is_live(client.directory.holders(part.info.name) for part in view.parts)
            key = client if live else side
            sources.setdefault(key, _ViewReader(client, timeout)).views[side] = view
            shapes.append(view.shape)
        else:
            check_dense(operand, f"The {('first', 'second')[side]} argument of compare")
            tensors[side] = operand.detach()
            shapes.append(tuple(operand.shape))
    if shapes[0] != shapes[1]:
        raise LayoutError(
            f"compare got the shapes {list(shapes[0])} and {list(shapes[1])}. Slice or permute one "
            "side so that they match."
        )
    with suppress(_OvertakenError):
        return _scan(shapes[0], tensors, list(sources.values()))
    try:
        return _scan_pinned(shapes[0], tensors, list(sources.values()))
    except BaseException as error:
        # An interrupt can skip an `__exit__`, and then the pin lasts as long as these frames do.
        traceback.clear_frames(error.__traceback__)
        raise


class _OvertakenError(Exception):
    """An owner published a new version between two blocks."""


class _ViewReader:
    """The views, by side, that are read together at one version."""

    def __init__(self, client: Client, timeout: float | None) -> None:
        self.views: dict[int, View] = {}
        self._client, self._timeout = client, timeout
        self._version: int | None = None
        self._read: Callable[[list[View]], Fetched] = lambda views: client.read(
            views, op=client.begin(timeout)
        )

    def pin(self, pins: ExitStack) -> None:
        pinned = self._client.pin(list(self.views.values()), self._timeout)
        self._version, self._read = pins.enter_context(pinned)

    def fetch(self, box: Box) -> dict[int, torch.Tensor]:
        version, tensors = self._read([view.crop(box) for view in self.views.values()])
        if self._version not in (None, version):
            raise _OvertakenError
        self._version = version
        return dict(zip(self.views, tensors))


def _scan_pinned(
    shape: Shape, tensors: dict[int, torch.Tensor], sources: Sequence[_ViewReader]
) -> Comparison:
    with ExitStack() as pins:
        for source in sources:
            source.pin(pins)
        return _scan(shape, tensors, sources)


def _scan(
    shape: Shape, tensors: dict[int, torch.Tensor], sources: Sequence[_ViewReader]
) -> Comparison:
    total = Comparison()
    whole = Box.whole(shape)
    for box in blocks(shape, lambda box: box.volume <= BLOCK_ELEMENTS) if all(shape) else [whole]:
        pair = {side: part_of(tensor, whole, box) for side, tensor in tensors.items()}
        for source in sources:
            pair |= source.fetch(box)
        found = _compare_block(_flat(pair[0]), _flat(pair[1]), box)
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
    differs = errors != 0
    if not (count := int(differs.count_nonzero())):
        return replace(same, identical=False)
    first = np.unravel_index(int(differs.numpy().argmax()), box.length)
    low, high = map(float, errors.aminmax())
    # Scaled, so that the squares neither overflow nor vanish.
    norm = max(-low, high)
    if math.isfinite(norm):
        norm *= float(torch.linalg.vector_norm(errors.div_(norm)))
    index = tuple(int(i) + corner for i, corner in zip(first, box.offset))
    return Comparison(False, False, same.numel, count, index, low, high, norm)


def _errors(a: torch.Tensor, b: torch.Tensor, rest: torch.Tensor) -> torch.Tensor:
    alike = ((a == b) & (rest == 0)) | (a.isnan() & b.isnan())
    return (a - b).add_(rest).masked_fill_(alike, 0)


def _widen(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The values in double precision, and the rest of those integers that do not fit it."""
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
    """NumPy's extremes keep a NaN, where Python's depend on the order."""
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

"""Notices ranks that have different weights under one key, of which a save keeps only one.

A few elements of each box that several ranks hold are compared. Replicas may drift apart a little,
so only a gross difference counts: that of two pipeline stages whose layers have the same names,
or of experts that each rank numbers from 0, however small their weights are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from spaces.adapters.shards import LocalShards
from spaces_core.device.devices import beside_captures
from spaces_core.errors import LayoutError
from spaces_core.geometry.boxes import Box
from spaces_core.wording import abbreviate

_ELEMENTS = 16
_RELATIVE, _ABSOLUTE = 0.25, 0.005
# Two separate draws of 16 elements correlate better than this once in 60,000 times.
_RELATED = 0.85

# The box that was sampled, and the elements.
Sample = tuple[Box, Sequence[float]]


def sample(local: LocalShards) -> Sample | None:
    if not local.boxes or local.dtype.is_complex:
        return None
    box, tensor = local.boxes[0]
    elements = beside_captures(tensor.device, partial(_spread_elements, tensor))
    return None if elements is None else (box, elements)


def _spread_elements(tensor: torch.Tensor) -> Sequence[float] | None:
    tensor, step = tensor.detach(), -(-tensor.numel() // _ELEMENTS)
    try:
        if tensor.is_contiguous():
            return tensor.view(-1)[::step].tolist()
        places = torch.unravel_index(torch.arange(0, tensor.numel(), step), tensor.shape)
        return tensor[places].tolist()
    except RuntimeError:
        # Packed dtypes have no Python numbers.
        return None


def _differ(box: Box, ones: Sequence[float], others: Sequence[float]) -> bool:
    if not isinstance(ones[0], float):
        return ones != others
    gaps = [abs(one - other) for one, other in zip(ones, others)]
    tolerance = _RELATIVE * max(map(abs, ones))
    if not any(gap > tolerance for gap in gaps):
        return False
    if any(gap > max(tolerance, _ABSOLUTE) for gap in gaps):
        return True
    import statistics

    # Small values that are far apart are separate draws, or zeros that have drifted. A matrix
    # starts as a draw. A bias starts as zeros, and may be nothing but each rank's noise.
    try:
        return len(box.length) > 1 and statistics.correlation(ones, others) < _RELATED
    except ValueError:
        # One side is constant, so it is not a random draw.
        return False


def compare(ranks: Sequence[Mapping[str, Sample]]) -> None:
    first: dict[tuple[str, Box], tuple[int, Sequence[float]]] = {}
    conflicts: dict[str, tuple[int, int]] = {}
    for rank, samples in enumerate(ranks):
        for key, (box, elements) in samples.items():
            other, known = first.setdefault((key, box), (rank, elements))
            if known != elements and _differ(Box(*box), known, elements):
                conflicts.setdefault(key, (other, rank))
    refuse(conflicts)


def refuse(conflicts: Mapping[str, tuple[int, int]]) -> None:
    """Raise if there is any key for which two ranks have different values."""
    if conflicts:
        listed = [f"{key!r} (ranks {one} and {other})" for key, (one, other) in conflicts.items()]
        raise LayoutError(
            f"The ranks hold different values for {abbreviate(listed)}, and a checkpoint keeps "
            "one. Wrap state that differs by rank in spaces.PerRank, and give each pipeline stage "
            "its own keys. If these are a module's buffers, save the module and not its state "
            "dict."
        )

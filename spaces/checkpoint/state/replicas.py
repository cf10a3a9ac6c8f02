"""Notices ranks that have different tensors under one key, of which a save keeps only one.

A few elements of each box that several ranks hold are compared. Replicas may drift apart a little,
so only a gross difference counts: that of two pipeline stages whose layers have the same names,
or of experts that each rank numbers from 0, however small their weights are.
"""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import torch

from spaces.adapters.shards import LocalShards
from spaces_core.boxes import Box
from spaces_core.errors import LayoutError
from spaces_core.system.devices import beside_captures
from spaces_core.wording import some, warn

_ELEMENTS = 16
_RELATIVE, _ABSOLUTE = 0.25, 0.005
# Two separate draws of 16 elements correlate better than this once in 60,000 times.
_RELATED = 0.85

_Verdict = Literal["alike", "doubtful", "different"]
# Whether a difference is an error, the box that was sampled, and the elements.
Sample = tuple[bool, Box, Sequence[float]]


def sample(local: LocalShards, must_agree: bool) -> Sample | None:
    if not local.boxes or local.dtype.is_complex:
        return None
    box, tensor = local.boxes[0]
    elements = beside_captures(tensor.device, partial(_some_elements, tensor))
    return None if elements is None else (must_agree, box, elements)


def _some_elements(tensor: torch.Tensor) -> Sequence[float] | None:
    tensor, step = tensor.detach(), -(-tensor.numel() // _ELEMENTS)
    try:
        if tensor.is_contiguous():
            return tensor.view(-1)[::step].tolist()
        places = torch.unravel_index(torch.arange(0, tensor.numel(), step), tensor.shape)
        return tensor[places].tolist()
    except RuntimeError:
        # Packed dtypes have no Python numbers.
        return None


def _verdict(box: Box, ones: Sequence[float], others: Sequence[float]) -> _Verdict:
    if not isinstance(ones[0], float):
        return "alike" if ones == others else "different"
    gaps = [abs(one - other) for one, other in zip(ones, others)]
    tolerance = _RELATIVE * max(map(abs, ones))
    if not any(gap > tolerance for gap in gaps):
        return "alike"
    if any(gap > max(tolerance, _ABSOLUTE) for gap in gaps):
        return "different"
    # Small values that are far apart are separate draws, or zeros that have drifted.
    try:
        if not statistics.correlation(ones, others) < _RELATED:
            return "alike"
    except ValueError:
        # One side is constant, as no draw is.
        return "alike"
    # A matrix starts as a draw. A bias starts as zeros, and may be nothing but each rank's noise.
    return "different" if len(box.length) > 1 else "doubtful"


def compare(ranks: Sequence[Mapping[str, Sample]]) -> None:
    """Raise for parameters. Warn for other tensors, which may be a rank's own statistics."""
    first: dict[tuple[str, Box], tuple[int, Sequence[float]]] = {}
    found: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for rank, samples in enumerate(ranks):
        for key, (must_agree, box, elements) in samples.items():
            other, known = first.setdefault((key, box), (rank, elements))
            if other != rank and (verdict := _verdict(Box(*box), known, elements)) != "alike":
                is_error = must_agree and verdict == "different"
                found[is_error].setdefault(key, f"{key!r} (ranks {other} and {rank})")
    for is_error, keys in found.items():
        message = (
            f"The ranks hold different values for {some(list(keys.values()))}, and a checkpoint "
            "keeps one. State that differs by rank or by pipeline stage needs a key of its own on "
            "each."
        )
        if keys and is_error:
            raise LayoutError(message)
        if keys:
            warn(message)

"""Notices ranks that have different tensors under one key, of which a save keeps only one.

A few elements of each box that several ranks hold are compared. Replicas may drift apart a little,
so only a gross difference counts: that of two pipeline stages whose layers have the same names.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import torch

from spaces.adapters.shards import LocalShards
from spaces_core.boxes import Box
from spaces_core.errors import LayoutError
from spaces_core.wording import some

_ELEMENTS = 16
_RELATIVE, _ABSOLUTE = 0.25, 0.005

# Whether a difference is an error, the box that was sampled, and the elements.
Sample = tuple[bool, Box, Sequence[float]]


def sample(local: LocalShards, must_agree: bool) -> Sample | None:
    if not local.boxes or local.dtype.is_complex:
        return None
    box, tensor = local.boxes[0]
    tensor, step = tensor.detach(), -(-box.volume // _ELEMENTS)
    try:
        if tensor.is_contiguous():
            return must_agree, box, tensor.view(-1)[::step].tolist()
        places = torch.unravel_index(torch.arange(0, box.volume, step), box.length)
        return must_agree, box, tensor[places].tolist()
    except RuntimeError:
        # Packed dtypes have no Python numbers.
        return None


def _differ(ones: Sequence[float], others: Sequence[float]) -> bool:
    if not isinstance(ones[0], float):
        return ones != others
    tolerance = max(_ABSOLUTE, _RELATIVE * max(map(abs, ones)))
    return any(abs(one - other) > tolerance for one, other in zip(ones, others))


def compare(ranks: Sequence[Mapping[str, Sample]]) -> None:
    """Raise for parameters. Warn for other tensors, which may be a rank's own statistics."""
    first: dict[tuple[str, Box], tuple[int, Sequence[float]]] = {}
    found: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for rank, samples in enumerate(ranks):
        for key, (must_agree, box, elements) in samples.items():
            other, known = first.setdefault((key, box), (rank, elements))
            if other != rank and _differ(known, elements):
                found[must_agree].setdefault(key, f"{key!r} (ranks {other} and {rank})")
    for must_agree, keys in found.items():
        message = (
            f"The ranks hold different values for {some(list(keys.values()))}, and a checkpoint "
            "keeps one. State that differs by rank or by pipeline stage needs a key of its own on "
            "each."
        )
        if keys and must_agree:
            raise LayoutError(message)
        if keys:
            warnings.warn(message, stacklevel=2)

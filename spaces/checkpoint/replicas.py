"""Notices ranks that have different tensors under one key, of which a save keeps only one.

A few elements of each are compared. Replicas may drift apart a little, so only a gross difference
counts: that of two pipeline stages whose layers have the same names.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

from spaces.adapters.local import Local
from spaces.checkpoint.errors import some
from spaces_protos.errors import LayoutError

_ELEMENTS = 16
_RELATIVE, _ABSOLUTE = 0.25, 0.005

# Whether a difference is an error, and the elements.
Sample = tuple[bool, Sequence[float]]


def sample(local: Local, must_agree: bool) -> Sample | None:
    if not local.boxes or local.dtype.is_complex or not local.boxes[0][1].is_contiguous():
        return None
    flat = local.boxes[0][1].detach().view(-1)
    try:
        return must_agree, flat[:: -(-len(flat) // _ELEMENTS)].tolist()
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
    first: dict[str, tuple[int, Sequence[float]]] = {}
    found: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for rank, samples in enumerate(ranks):
        for key, (must_agree, elements) in samples.items():
            other, known = first.setdefault(key, (rank, elements))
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

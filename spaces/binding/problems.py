"""What can keep a target from being filled, and the one error that names all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from spaces_core.errors import (
    DtypeError,
    IncompleteTensorError,
    LayoutError,
    SpacesError,
    TensorNotFoundError,
)
from spaces_core.wording import abbreviate

# The first of these kinds that occurs gives the error its class.
_KINDS = (TensorNotFoundError, LayoutError, DtypeError, IncompleteTensorError)


class Problem(NamedTuple):
    kind: type[SpacesError]
    # A clause that names the entry.
    text: str
    # A sentence that is shown once, however many problems have it.
    advice: str = ""


def raise_if_any(problems: Sequence[Problem], opening: str, closing: str = "") -> None:
    """Raise one error that lists the first few problems of each kind, and then their advice."""
    texts = {kind: [one.text for one in problems if one.kind is kind] for kind in _KINDS}
    kinds = [kind for kind in _KINDS if texts[kind]]
    if kinds:
        listed = "; ".join(abbreviate(texts[kind], "; ") for kind in kinds)
        advice = dict.fromkeys([*(one.advice for one in problems), closing])
        raise kinds[0](" ".join([f"{opening}: {listed}.", *filter(None, advice)]))

"""Parallel layouts, the ways to write them, and the order of their ranks."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from spaces.cost.inputs import whole_number
from spaces_core.errors import LayoutError

MAX_RANKS = 1 << 16

_FACTORS = ("pp", "tp", "dp")
_EXAMPLE = "Write a layout like pp=4,tp=8,dp=2."


class RankSet(NamedTuple):
    """The ranks that hold one shard: all data-parallel replicas of some stages and a column.

    A column is a tensor-parallel index. None stands for all columns.
    """

    stages: tuple[int, ...]
    column: int | None


@dataclass(frozen=True)
class Layout:
    """How a job divides a model: `pp` splits its layers, `tp` its tensors, and `dp` replicates.

    Ranks are numbered as in Megatron: tp varies fastest, then dp, then pp.
    """

    pp: int = 1
    tp: int = 1
    dp: int = 1

    def __post_init__(self) -> None:
        for factor in _FACTORS:
            object.__setattr__(self, factor, whole_number(getattr(self, factor), factor))
        whole_number(self.size, "pp * tp * dp", most=MAX_RANKS)

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self.pp * self.tp * self.dp

    def __str__(self) -> str:
        return f"pp={self.pp},tp={self.tp},dp={self.dp}"


Spelling = Layout | str | Mapping[str, int] | Sequence[int]


def as_layout(value: Spelling) -> Layout:
    """A layout from text such as "TP=8, dp=2", from a mapping, or from (pp, tp, dp)."""
    if isinstance(value, Layout):
        return value
    if isinstance(value, str):
        return _from_pairs(_parse(value), value)
    if isinstance(value, Mapping):
        return _from_pairs(list(value.items()), value)
    if isinstance(value, Sequence) and len(value) == len(_FACTORS):
        return Layout(*value)
    raise LayoutError(f"{value!r} is not a layout. Pass text, a mapping or (pp, tp, dp).")


def _parse(text: str) -> list[tuple[str, int]]:
    plain = re.sub(r"\s*[=:]\s*", "=", unicodedata.normalize("NFKC", text)).strip()
    pairs = []
    for item in filter(None, re.split(r"[\s,;]+", plain.strip("(){}"))):
        match = re.fullmatch(r"([A-Za-z_]+)=?(-?[0-9]{1,18})", item)
        if not match:
            name, _, number = item.partition("=")
            if name.lower() in _FACTORS:
                raise LayoutError(f"{name} is {number!r} in {text!r}, and must be a whole number.")
            raise LayoutError(f"{item!r} in the layout {text!r} is not a factor. {_EXAMPLE}")
        pairs.append((match[1], int(match[2])))
    if not pairs:
        raise LayoutError(f"The layout {text!r} is empty. {_EXAMPLE}")
    return pairs


def _from_pairs(pairs: list[tuple[str, int]], given: object) -> Layout:
    factors: dict[str, int] = {}
    for name, number in pairs:
        factor = str(name).strip().lower()
        if factor not in _FACTORS:
            raise LayoutError(f"The layout {given!r} has {name!r}. The factors are pp, tp and dp.")
        if factor in factors:
            raise LayoutError(f"The layout {given!r} gives {factor} twice. Keep one.")
        factors[factor] = number
    return Layout(**factors)

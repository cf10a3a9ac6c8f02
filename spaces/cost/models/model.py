"""A model as shapes alone, and the boxes of it that each rank of a layout holds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from spaces.cost.layout import Layout, RankSet
from spaces_core.dtypes import ITEMSIZE
from spaces_core.geometry.boxes import Box, Shape
from spaces_core.manifest import TensorInfo


class Split(NamedTuple):
    """How tensor parallelism cuts a tensor."""

    dim: int
    # A fused tensor is this many tensors side by side, and each of them is cut on its own.
    sections: int = 1
    # A vocabulary is padded until tp divides it. Padding does not move, so the last shard is short.
    padded: bool = False


class Weight(NamedTuple):
    """A tensor and its layer.

    An embedding that is also the head has the first and the last layer.
    """

    info: TensorInfo
    split: Split | None
    layers: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    weights: tuple[Weight, ...]
    layers: int
    # The sizes that pp and tp must divide, by the names under which the user gave them.
    pp_divides: dict[str, int]
    tp_divides: dict[str, int]

    @property
    def nbytes(self) -> int:
        return sum(prod(w.info.shape) * ITEMSIZE[w.info.dtype] for w in self.weights)

    @property
    def dtypes(self) -> list[str]:
        return sorted({weight.info.dtype for weight in self.weights})

    def misfit(self, layout: Layout) -> str | None:
        """Why the layout does not divide the model, or None if it does."""
        for factor, by, fields in (
            ("pp", layout.pp, self.pp_divides),
            ("tp", layout.tp, self.tp_divides),
        ):
            wrong = [f"{field} ({size})" for field, size in fields.items() if size % by]
            if wrong:
                return f"{factor}={by} does not divide {' or '.join(wrong[:3])}"
        return None

    def stages(self, weight: Weight, pp: int) -> tuple[int, ...]:
        return tuple(sorted({layer * pp // self.layers for layer in weight.layers}))

    def pieces(self, layout: Layout) -> Iterator[tuple[TensorInfo, Box, RankSet]]:
        """Every box with the ranks that hold it, in the order of the state dict."""
        for weight in self.weights:
            stages = self.stages(weight, layout.pp)
            for column, box in shards(weight.info.shape, weight.split, layout.tp):
                yield weight.info, box, RankSet(stages, column)


def shards(shape: Shape, split: Split | None, tp: int) -> Iterator[tuple[int | None, Box]]:
    """The non-empty boxes of a tensor, each with its tensor-parallel index, or None for all."""
    if not all(shape):
        return
    if split is None or tp == 1:
        yield None, Box.whole(shape)
        return
    whole, section = Box.whole(shape), shape[split.dim] // split.sections
    each = -(-section // tp)
    for base in range(0, shape[split.dim], section):
        for column, start in enumerate(range(0, section, each)):
            yield column, whole.with_range(split.dim, base + start, min(each, section - start))
